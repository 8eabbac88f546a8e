"""Checks that nobody waits for, which get a small share of the loop's time."""
