"""A replay that may take several turns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created, Entry, Input, Output
from durable_actors.runtime.hosting.sizes import Scale
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.turn.watchdog import Subject
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Steps


class Replay:
    """A machine that is part of the way through its history."""

    def __init__(
        self, services: Services, record: Record, created: Created, past: Iterable[Entry]
    ) -> None:
        self._services = services
        self.machine = services.new_machine(record, created)
        self.scale = Scale(services.ratios, created.workflow)
        self._steps = replaying(self.machine, Steps(past), self._step) if past else None

    def take_slice(self, subject: Subject) -> bool:
        """Returns whether the replay has ended. `subject` hears if a step gets stuck."""
        if self._steps is None:
            return True
        self._subject = subject
        return self._services.pacing.replay_slice(self._steps)

    def _step(self, event: Input, wall: float) -> list[Output]:
        return self._services.watchdog.run(self._subject, self.machine.step, event, wall)


def stored_entries(services: Services, number: int, run: int, count: int) -> Iterator[Entry]:
    """The first `count` entries of a history. A commit ends a read, so each turn has its own.

    Whatever is added to the history meanwhile is held, and so has no step to replay.
    """
    index = 0
    while index < count:
        turn = services.batch.now
        for entry in services.tables.history(number, run, index):
            yield entry
            index += 1
            if index == count or services.batch.now is not turn:
                break
        else:
            raise StoreDamaged("an entry of a history is missing from the store")
