"""Actors, as entity workflows."""
