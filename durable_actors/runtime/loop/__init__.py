"""The loop that drains, steps, commits and acts, and the thread that turns it."""
