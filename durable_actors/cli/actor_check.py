"""Tries all that is stored of actors on new code: their state, their rows and their messages.

One thread goes through the store, and holds one actor or one page of rows at a time. Whatever may
run the user's code is a *trial* under the watchdog. If one hangs, another thread goes on.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from typing import Literal, NamedTuple

from durable_actors.hosts.stored_actors import StoredActors
from durable_actors.model.actors.changes import Address, MethodCall
from durable_actors.model.errors import BadValue, CodecFailed, NotFound, StoreDamaged
from durable_actors.model.values import Walk
from durable_actors.runtime.tables.actors.records import StoredActor
from durable_actors.runtime.turn.watchdog import Superseded, Watchdog
from durable_actors.workflow.actors import row_keys
from durable_actors.workflow.actors.classes import ActorType
from durable_actors.workflow.actors.tables import TableType, exactly
from durable_actors.workflow.machine import check_atomic
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import Halt

#: How many findings of one kind are kept for each class. The others are only counted.
MOST_NAMED = 20
_ROWS_PER_TRIAL = 256

#: What would go wrong: a whole class, an actor's state or rows, its running method, or a message.
Trouble = Literal["class", "actor", "method", "message"]


class Finding(NamedTuple):
    trouble: Trouble
    address: Address
    reason: str
    version: int = 0


class Findings:
    """It stays small, however many actors do not fit."""

    def __init__(self) -> None:
        self.named: list[Finding] = []
        #: By class: how many actors were "checked", and how many there are of each trouble.
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, finding: Finding) -> None:
        counts = self.counts[finding.address[0]]
        counts[finding.trouble] += 1
        if counts[finding.trouble] <= MOST_NAMED:
            self.named.append(finding)


class _Trial(NamedTuple):
    #: If it fails, its reason is added to this one's.
    finding: Finding
    run: Callable[[], object]


class ActorCheck:
    def __init__(
        self,
        stored: StoredActors,
        registry: Registry,
        findings: Findings,
        advance: Callable[[int], None],
    ) -> None:
        self._stored, self._registry = stored, registry
        self._findings, self._advance = findings, advance
        self._trials = self._all_trials()
        self._current: Finding | None = None
        self._has_failed = False
        #: The classes whose code has hung. It would most likely hang for each of their actors.
        self._stuck: set[str] = set()
        self._is_done = False
        self._error: BaseException | None = None
        self._paused = threading.Event()

    def __str__(self) -> str:
        assert self._current is not None
        return f"the code of actor class {self._current.address[0]!r}"

    def run(self, watchdog: Watchdog) -> None:
        while not self._is_done:
            self._paused.clear()
            serve = partial(self._serve, watchdog)
            threading.Thread(target=serve, name="durable-actors-check", daemon=True).start()
            self._paused.wait()
        if self._error is not None:
            raise self._error

    def give_up(self, line: str) -> None:
        assert self._current is not None
        self._stuck.add(self._current.address[0])
        self._fail(f"it ran for longer than step_limit at {line}, so no more of its class is tried")
        self._paused.set()

    def _fail(self, reason: str) -> None:
        assert self._current is not None
        self._has_failed = True
        self._findings.add(self._current._replace(reason=self._current.reason + reason))

    def _serve(self, watchdog: Watchdog) -> None:
        watchdog.watched = threading.get_ident()
        try:
            for finding, run in self._trials:
                self._current, self._has_failed = finding, False
                try:
                    if finding.address[0] not in self._stuck:
                        watchdog.run(self, Context().run, run)
                except (BadValue, NotFound, CodecFailed, StoreDamaged) as error:
                    self._fail(str(error))
        except (Superseded, Halt):
            return  # `give_up` has answered
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._paused.set()

    def _all_trials(self) -> Iterator[_Trial]:
        for name, count in self._stored.counts().items():
            counts = self._findings.counts[name]
            try:
                known = self._registry.actor(name)
            except NotFound as error:
                self._findings.add(Finding("class", (name, ""), str(error)))
                counts["checked"] = counts["actor"] = count
                self._advance(count)
                continue
            for address, stored in self._stored.of_class(name):
                counts["checked"] += 1
                yield from self._of_state(known, address, stored)
                yield from self._of_messages(address, stored)
                self._advance(1)
                if name in self._stuck:
                    break
        for call in self._stored.atomics():
            finding = Finding("message", (call.actor, call.id), f"{call.name} (in an atomic): ")
            yield _Trial(finding, partial(self._try_call, call, is_atomic=True))

    def _of_state(
        self, known: ActorType, address: Address, stored: StoredActor
    ) -> Iterator[_Trial]:
        """Each actor is reported once, for the first thing that would block it."""
        if stored.state is None:
            return
        record, finding = stored.record, Finding("actor", address, "", stored.record.version)
        yield _Trial(finding, partial(self._try_state, known, stored))
        for table in (known.tables[name] for name in record.lengths or () if name in known.tables):
            rows, start = self._stored.rows(record.number), None
            while not self._has_failed:
                try:
                    page = rows.page(table.name, start, False, _ROWS_PER_TRIAL)
                except CodecFailed as error:
                    return self._fail(f"the rows of {table.label} cannot be read: {error}")
                if not page:
                    break
                yield _Trial(finding, partial(_try_rows, table, page))
                start = page[-1][0] + b"\0"

    def _of_messages(self, address: Address, stored: StoredActor) -> Iterator[_Trial]:
        for kind, call in self._stored.messages(address, stored.record):
            finding = Finding("message", address, f"{call.name} ({kind}): ", stored.record.version)
            yield _Trial(finding, partial(self._try_call, call))

    def _try_state(self, known: ActorType, stored: StoredActor) -> None:
        assert stored.state is not None
        self._stored.check_whole(stored)
        self._stored.check_plain(stored.state)
        record = stored.record
        known.fit(stored.state, record.version, record.lengths or {}, record.retired)

    def _try_call(self, call: MethodCall, is_atomic: bool = False) -> None:
        method = self._registry.method(call)
        if is_atomic:
            check_atomic(method)
        self._stored.check_plain(call)
        method.parameters.unpack(call.arguments, walk=Walk(is_typed=True))


def _try_rows(table: TableType, page: list[tuple[bytes, bytes]]) -> None:
    for code, data in page:
        key = row_keys.decode(code)
        try:
            table.check_key(code)
            exactly(table.values, data, f"a row of {table.label}")
        except BadValue as error:
            raise BadValue(f"the row at {key!r} does not fit its annotation: {error}") from None
