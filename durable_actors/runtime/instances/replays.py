"""A replay that may take several turns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created, Entry
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.turn.watchdog import Subject
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Steps

_NO_STEPS: Iterator[None] = iter(())


class Replay(NamedTuple):
    """A machine that is part of the way through its history, and the steps that are left."""

    machine: Machine
    steps: Iterator[None]

    @classmethod
    def begin(
        cls,
        services: Services,
        subject: Subject,
        name: str,
        created: Created,
        past: Iterable[Entry],
    ) -> Replay:
        machine = Machine(services.registry, name, created, services.max_plain_size)
        if not past:
            return cls(machine, _NO_STEPS)
        step = partial(services.watchdog.run, subject, machine.step)
        return cls(machine, replaying(machine, Steps(past), step))

    def take_slice(self, services: Services) -> bool:
        """Returns whether the replay has ended."""
        return self.steps is _NO_STEPS or services.pacing.replay_slice(self.steps)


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
