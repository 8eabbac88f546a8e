"""Fetches and offloads one instance's blobs, so that its workflow sees only plain values.

A thread does the I/O, and meanwhile the instance is in the state `PAYLOAD_IO`. When the transfer
has ended, the instance is woken and asks for the same thing again.

A step is recorded only once its large values are offloaded. Until then the machine is ahead of the
history, so it answers no query, and dropping it loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from durable_actors.model.events import Input, Output, ProgressSet
from durable_actors.model.payloads import encoding
from durable_actors.runtime.instances.internal import NEXT_RUN
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.turn.effects import WakeRequests
from durable_actors.runtime.turn.services import Services

T = TypeVar("T")
Fields = dict[bytes | str, bytes | str]


class NotYet(Exception):
    """A transfer is under way."""


class Transfers:
    def __init__(self, services: Services, blob_io: BlobIO, number: int) -> None:
        self._services, self._io, self._number = services, blob_io, number
        self._transfer: Future[Any] | None = None
        self._offloading: encoding.Offloading[Any] | None = None
        #: When the step ran whose commands are being offloaded.
        self.stepped_at: float | None = None
        #: What has been fetched so far for the next replay or step.
        self._fetched: Fields = {}

    @property
    def is_under_way(self) -> bool:
        """A transfer has begun, and its outcome has not been taken."""
        return self._transfer is not None

    @property
    def has_ended(self) -> bool:
        return self._transfer is not None and self._transfer.done()

    def is_awaited(self, state: State) -> bool:
        """Whether evicting the instance would waste a transfer, perhaps again and again."""
        # A closed instance's is for a query, and a postponed one's for its next turn.
        is_unused = self._transfer is not None and state in (State.CLOSED, State.POSTPONED)
        return state is State.PAYLOAD_IO or is_unused

    def is_in_vain(self, record: Record) -> bool:
        """A paused step would keep queries waiting, and a closed instance's caller may be gone."""
        if record.status.is_open:
            return record.is_paused and self.stepped_at is not None
        return self.has_ended and not self._is_asked_again()

    def fetched(self, item: T) -> T:
        """`item` as workflow code is to see it."""
        known = self._fetched
        while True:
            if self._transfer is not None:
                known |= self._outcome(self._transfer)
            if not (missing := set(encoding.encoded_fields(item)) - known.keys()):
                break
            self._transfer = self._io.start(self._number, partial(self._fetch, missing, {}))
        self._fetched = {}
        return encoding.rewrite(item, lambda field: known.get(field, field)) if known else item

    def step(
        self, step: Callable[[Input, float], list[Output]], event: Input
    ) -> tuple[list[Output], float | None]:
        """The step's commands, and if they had to be offloaded, the time at which it ran."""
        if self.stepped_at is None:
            wall = self._services.batch.now.wall
            outputs = step(self.fetched(event), wall)
            if not encoding.has_large(self._io.codec, outputs):
                return outputs, None
            self.stepped_at = wall
            self._offloading = encoding.Offloading(self._io.codec, _without_progress(outputs))
            work = partial(_offload, self._offloading, outputs)
            self._transfer = self._io.start(self._number, work)
        assert self._transfer is not None
        taken = self._outcome(self._transfer), self.stepped_at
        self.stepped_at = None
        return taken

    def cancel(self) -> None:
        if self._transfer is not None:
            self._transfer.cancel()
            self._give_blobs(self._io.delete)  # their step is never recorded
            self._services.batch.add(WakeRequests(self._number, NEXT_RUN))
        self._transfer, self.stepped_at, self._fetched = None, None, {}

    def _is_asked_again(self) -> bool:
        return self._number in self._services.batch.asked_again

    def _outcome(self, transfer: Future[Any]) -> Any:
        if not transfer.done():
            raise NotYet
        self._services.wake_requests(self._number, NEXT_RUN)
        self._transfer = None
        self._give_blobs(self._io.release)  # they go unless this turn's commit takes them
        return transfer.result()

    def _give_blobs(self, taker: Callable[[set[str]], None]) -> None:
        if self._offloading is not None:
            self._offloading.hand_over(taker)
            self._offloading = None

    def _fetch(self, fields: set[bytes | str], done: Fields) -> Fields:
        """After an outage, it goes on from where it was."""
        for field in fields - done.keys():
            done[field] = encoding.plain(self._io.codec, field)
        return done


def _without_progress(outputs: list[Output]) -> list[Output | None]:
    return [None if type(output) is ProgressSet else output for output in outputs]


def _offload(offloading: encoding.Offloading[Any], outputs: list[Output]) -> list[Output]:
    pairs = zip(offloading.run(), outputs, strict=True)
    return [output if offloaded is None else offloaded for offloaded, output in pairs]
