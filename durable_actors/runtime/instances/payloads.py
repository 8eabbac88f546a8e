"""The instance actor of an engine that has a codec.

Workflow code sees only plain values, and the rest of the engine only pointers to the large ones.
While an errand fetches or offloads, the instance *waits*: it holds its inputs as a blocked one
does. A step is recorded, as `Released` and its commands, only once these are offloaded. Until
then the machine is ahead of the history, so it answers nobody, and dropping it loses nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from durable_actors.model.errors import CodecFailed
from durable_actors.model.events import Created, Entry, Held, Input, Output, ProgressSet
from durable_actors.model.info import Status
from durable_actors.model.payloads import encoding
from durable_actors.runtime.clock import Now
from durable_actors.runtime.instances.inbox import Unblocked
from durable_actors.runtime.instances.instance import Instance, NotYet
from durable_actors.runtime.instances.queries import NEXT_RUN
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.run_state import RunState
from durable_actors.workflow.machine import Machine

T = TypeVar("T")


class CodedInstance(Instance):
    _errand: Future[Any] | None = None
    #: When the step ran whose commands are being offloaded.
    _stepped_at: float | None = None
    #: The time that the entry being written has in place of the turn's.
    _entry_wall: float | None = None
    #: What the errands so far have fetched for the next replay or step.
    _fetched: dict[bytes | str, bytes | str] | None = None
    #: The latest turn in which an errand ended while a query or update waited for it.
    _stirred_in: Now | None = None
    _is_parked = _is_resumed = False

    @property
    def _blob_io(self) -> BlobIO:
        assert self.turn.blob_io is not None
        return self.turn.blob_io

    def run(self) -> None:
        if self._errand is not None and self._errand.done():
            self._unpark()
        super().run()
        if self._stepped_at is not None and self.record.is_paused:
            self.drop_machine()  # or queries would wait for as long as the pause
        # Those who waited ask again in the next turn.
        is_awaited = self._stirred_in is self.turn.now
        if self.run_state is None and self._errand and self._errand.done() and not is_awaited:
            self.drop_machine()  # the query that it was for has been given up
        self.must_stay = self.is_waiting or is_awaited

    def opened(self, item: T) -> T:
        known = self._fetched = self._fetched or {}
        while True:
            if self._errand is not None:
                known |= self._outcome()
            if not (missing := set(encoding.encoded_fields(item)) - known.keys()):
                break
            self._errand = self._blob_io.start(self.number, partial(self._fetch, missing))
        self._fetched = None
        if not known:
            return item
        return encoding.rewrite(
            item, lambda field: known[field] if encoding.is_encoded(field) else field
        )

    def _fetch(self, fields: set[bytes | str]) -> dict[bytes | str, bytes | str]:
        return {field: encoding.plain(self._blob_io.codec, field) for field in fields}

    def _offload(self, outputs: list[Output]) -> list[Output]:
        codec = self._blob_io.codec
        return [o if type(o) is ProgressSet else encoding.offloaded(codec, o) for o in outputs]

    def _outcome(self) -> Any:
        assert self._errand is not None
        self.is_waiting = not self._errand.done()
        if self.is_waiting:
            raise NotYet
        self._unpark()
        errand, self._errand = self._errand, None
        return errand.result()

    def _past(self, run_state: RunState) -> tuple[Created, Iterable[Entry]]:
        created, history = super()._past(run_state)
        return self.opened((created, list(history)))

    def _outputs(self, machine: Machine, event: Input) -> list[Output]:
        if self._stepped_at is None:
            outputs = super()._outputs(machine, self.opened(event))
            if not encoding.has_large(self._blob_io.codec, outputs):
                return outputs
            self._stepped_at = self.turn.now.wall
            self._errand = self._blob_io.start(self.number, partial(self._offload, outputs))
        offloaded: list[Output] = self._outcome()
        if self._fresh is None:
            # Replay takes a step's time from its entry, so the step gets one of its own.
            self.flush_history()
            self._entry_wall = self._stepped_at
        self._stepped_at = None
        return offloaded

    def _step(self, machine: Machine, run_state: RunState) -> None:
        super()._step(machine, run_state)
        if self._entry_wall is not None:
            self.flush_history()

    def _entry(self) -> Entry:
        entry = super()._entry()
        if self._entry_wall is not None:
            entry.wall, self._entry_wall = self._entry_wall, None
        return entry

    def _halt(self, error: Exception) -> None:
        if isinstance(error, NotYet):
            self._park()
        elif isinstance(error, CodecFailed):
            self.block(str(error))
        else:
            super()._halt(error)

    def _park(self) -> None:
        if self._fresh is not None:
            self._fresh = None
            self.write(Held())
        self.is_blocked = self._is_parked = True
        if self._is_resumed and self.record.status is Status.BLOCKED:
            self.mark_running()  # or `result()` after `resume()` would get the old reason
        self._is_resumed = False

    def _unpark(self) -> None:
        if self.turn.waits.has(self.number, NEXT_RUN):
            self._stirred_in = self.turn.now
        self.turn.after_commit(self.turn.waits.wake, self.number, NEXT_RUN)
        if self._is_parked:
            self.is_blocked = self._is_parked = self.is_waiting = False
            if self.record.cleanup_until is None:
                self.on_receive(Unblocked())

    def block(self, reason: str, is_slow: bool = False) -> None:
        self._is_resumed = False
        super().block(reason, is_slow)

    def unblock(self) -> None:
        super().unblock()
        self._is_resumed = True

    def drop_machine(self) -> None:
        super().drop_machine()
        if self._errand is not None:
            self._errand.cancel()
            if self._stepped_at is not None:
                self._blob_io.discard_outcome(self._errand)
            self.turn.after_commit(self.turn.waits.wake, self.number, NEXT_RUN)
        if self._is_parked:
            self.is_blocked = False
        self._errand = self._stepped_at = self._fetched = None
        self._is_parked = self.is_waiting = False
