"""Shapes for pydantic's models and types. If one exists, the application has imported pydantic."""
