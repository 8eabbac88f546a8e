"""Reads a history as the steps that the workflow took, whenever their inputs had arrived."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from durable_actors.model import events
from durable_actors.model.events import Entry, Input


class Step:
    """An input, and the events that the history has for it."""

    __slots__ = ("elapsed", "event", "events", "version", "wall")

    def __init__(self, event: Input, entry: Entry) -> None:
        self.event = event
        self.wall, self.elapsed, self.version = entry.wall, entry.elapsed, entry.version
        self.events: list[Any] = []


class Steps:
    def __init__(self, history: Iterable[Entry]) -> None:
        self._history = history
        #: Once all steps are read: the inputs that are still held.
        self.held: deque[Input] = deque()

    def __iter__(self) -> Iterator[Step]:
        step: Step | None = None
        event: Any
        for entry in self._history:
            for event in entry.events:
                kind = type(event)
                if kind in events.INPUTS or kind is events.Released:
                    if step is not None:
                        yield step
                    step = Step(self.held.popleft() if kind is events.Released else event, entry)
                elif step is None:
                    continue
                elif kind is events.Held:
                    self.held.insert(0 if event.is_first else len(self.held), step.event)
                    step = None
                else:
                    step.events.append(event)
        if step is not None:
            yield step
