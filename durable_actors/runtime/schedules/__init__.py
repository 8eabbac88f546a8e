"""The actor of a schedule, which starts instances by the wall clock."""
