"""Answers our clients' requests with calls of Temporal's client."""
