"""Actors as their users write them: classes, methods and tables. It has no I/O."""
