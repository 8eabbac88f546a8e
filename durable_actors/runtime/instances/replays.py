"""A replay that may take several turns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created, Entry, Input, Output, Recalled
from durable_actors.model.payloads import encoding
from durable_actors.runtime.hosting.sizes import Scale
from durable_actors.runtime.instances.transfers import Transfers
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.turn.watchdog import Subject
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Step, Steps

#: To fetch several blobs at once, a replay reads ahead: so many steps, bytes and steps with blobs.
AHEAD, _BYTES_AHEAD, MOST_FETCHED = 200, 64 * 1024, 4
_ENDED = object()


class _Fetched:
    """Steps as workflow code is to see them. Only those that are next are in memory."""

    def __init__(self, steps: Steps, transfers: Transfers) -> None:
        self._source, self._transfers = iter(steps), transfers
        self._next: deque[Step] = deque()
        self._unfetched: list[Step] = []

    def __iter__(self) -> Iterator[Step]:
        while self._next:
            yield self._next.popleft()

    def prepare(self) -> None:
        """Call this before each step is taken. It raises `NotYet` while blobs are on their way."""
        size = 0
        for step in () if self._next else islice(self._source, AHEAD):
            self._next.append(step)
            if encoding.encoded_fields(parts := (step.event, step.events)):
                self._unfetched.append(step)
            if not 0 < len(self._unfetched) < MOST_FETCHED:
                break
            if (size := size + len(msgspec.msgpack.encode(parts))) > _BYTES_AHEAD:
                break
        if self._unfetched:
            plain = self._transfers.fetched([(s.event, s.events) for s in self._unfetched])
            for step, parts in zip(self._unfetched, plain, strict=True):
                step.event, step.events = parts
            self._unfetched = []


class Replay:
    """A machine that is part of the way through its history.

    With `transfers`, making one and each slice may raise `NotYet`. Ask again when that has ended.
    """

    def __init__(
        self,
        services: Services,
        record: Record,
        created: Created,
        past: Iterable[Entry],
        transfers: Transfers | None,
        recalled: Sequence[Recalled] = (),
    ) -> None:
        self._services = services
        if transfers is not None:
            created, recalled = transfers.fetched((created, recalled))
        self.machine = services.new_machine(record, created)
        if recalled:
            self.machine.recall(recalled)
        self.scale = Scale(services.ratios, created.workflow)
        self._steps: Iterator[object] | None = None
        if past and transfers is not None:
            self._fetched = _Fetched(Steps(past), transfers)
            self._replaying = replaying(self.machine, self._fetched, self._step)
            self._steps = iter(self._next_fetched, _ENDED)
        elif past:
            self._steps = replaying(self.machine, Steps(past), self._step)

    def take_slice(self, subject: Subject) -> bool:
        """Returns whether the replay has ended. `subject` hears if a step gets stuck."""
        if self._steps is None:
            return True
        self._subject = subject
        return self._services.pacing.replay_slice(self._steps)

    def _next_fetched(self) -> object:
        self._fetched.prepare()
        return next(self._replaying, _ENDED)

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
