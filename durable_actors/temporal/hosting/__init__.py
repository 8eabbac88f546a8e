"""Runs the replay machine inside a Temporal workflow."""
