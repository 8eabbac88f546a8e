"""The same workflows on a Temporal cluster. Needs the `temporal` extra."""

from durable_actors.temporal.engine import AsyncTemporalEngine, TemporalEngine

__all__ = ["AsyncTemporalEngine", "TemporalEngine"]
