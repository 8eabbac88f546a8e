"""The ways to open a store: to run it, to change it with no engine, and only to read it."""
