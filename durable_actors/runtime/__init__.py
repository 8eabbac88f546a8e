"""Instance actors and the loop that drives them. Clock, store and transport are handed in."""
