"""After a deploy, replays open instances in the background, so that those it blocks show as such.

The store keeps a digest of each workflow's source. When an engine opens with another, a *pass* goes
through the open instances, newest first, and rehearses those of the workflows that changed. It
never loads an instance's actor, and writes only its place and the statuses that it changes. Each
engine tries again those that an earlier pass has blocked.

Instances that are in memory or busy are left out, because the engine replays those itself.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created, Entry, SignalSetAside
from durable_actors.model.info import Status
from durable_actors.model.limits import Urgency
from durable_actors.model.payloads import encoding
from durable_actors.model.requests import ListInstances
from durable_actors.runtime.background import sources
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.deadlines import MOMENT
from durable_actors.runtime.instances import states
from durable_actors.runtime.instances.instance import Instance, announce_block, code_fingerprint
from durable_actors.runtime.instances.replays import stored_entries
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.turn.room import LARGE
from durable_actors.runtime.turn.watchdog import too_slow
from durable_actors.runtime.visibility import describe, listing
from durable_actors.workflow.machine import Machine, block_reason
from durable_actors.workflow.rehearsal import rehearse

_CURSOR = "code"
#: The place is stored this often, in seconds. A restart repeats no more than that much.
_STORE_EVERY = 30.0
_LOOK_FOR_ROOM, _LOOK_AGAIN = 10.0, 0.1
_PAGE = 100
_OPEN = [status for status in Status if status.is_open]


class _Progress(msgspec.Struct, array_like=True):
    digests: dict[str, bytes]
    #: The workflows to check, or None for all.
    changed: list[str] | None
    #: The highest instance number that is still to be looked at. 0 when the pass is over.
    next: int


class _Trial:
    """The rehearsal of one instance, which may take many slices."""

    def __init__(self, number: int, record: Record, length: int) -> None:
        self.number, self.record, self.length = number, record, length
        self.machine: Machine | None = None
        self.has_set_aside = False
        self.steps: Iterator[None] = iter(())


class CodeCheck:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._services = cache, cache.services
        self._progress: _Progress | None = None
        self._trial: _Trial | None = None
        self._stored_at = self._not_before = 0.0
        self._has_warned, self._woken = False, 0
        #: The numbers that come next, last first. One stays until `next` has passed it.
        self._page: list[int] = []
        #: A pass that only tries blocked instances again keeps no place in the store.
        self._has_begun = self._is_retry = False
        self._digests: dict[str, bytes] | None = None

    def __str__(self) -> str:
        return f"instance {self._trial.record.id!r}" if self._trial else "a workflow"

    def due(self) -> float:
        return self._not_before if self._progress is None or self._progress.next else math.inf

    def note_code(self) -> None:
        """Each commit must follow this, so that the store knows of all code that has run on it."""
        if self._progress is None:
            self._progress = self._begin()

    def work(self, has_time: Callable[[], bool]) -> None:
        if self._progress is None:
            return self.note_code()
        progress = self._progress
        if self._trial is not None and not self._is_as_it_was(self._trial):
            self._drop_trial()  # and it is looked at afresh
        while progress.next:
            if self._trial is None:
                self._look_ahead(progress)
            else:
                self._go_on(self._trial, has_time)
            if not has_time() or self._not_before > self._services.batch.now.uptime:
                break
        is_due = self._services.batch.now.uptime > self._stored_at + _STORE_EVERY
        if (is_due or not progress.next) and not self._is_retry:
            self._store(progress)

    def roll_back(self) -> None:
        self._drop_trial()
        self._progress, self._page, self._woken = None, [], 0

    def give_up(self, line: str) -> None:
        trial, self._trial = self._trial, None
        if trial is not None and trial.machine is not None:
            trial.machine.disown_thread()
            self._services.watchdog.leave(trial.machine.dispose)
            self._conclude(
                trial, too_slow(self._services.settings.step_limit or 0, line), is_slow=True
            )

    def _begin(self) -> _Progress:
        digests = self._digests = self._digests or sources.digests(self._services.registry)
        tables = self._services.tables
        data = tables.cursor(_CURSOR)
        known = msgspec.msgpack.decode(data, type=_Progress) if data else _Progress({}, None, 1)
        self._stored_at = self._services.batch.now.uptime
        is_opening, self._has_begun, self._is_retry = not self._has_begun, True, False
        if data and known.digests == digests:
            # What has blocked one may lie outside the source, as a library that was missing does.
            if is_opening and not known.next and tables.count(Status.BLOCKED):
                self._is_retry = True
                return _Progress(digests, [], self._cache.last_number)
            return known
        changed = None
        if known.changed is not None or not known.next:
            differing = {name for name, _ in digests.items() ^ known.digests.items()}
            changed = sorted(differing.union(known.changed or () if known.next else ()))
        has_open = any(tables.count(status) for status in _OPEN)
        progress = _Progress(digests, changed, self._cache.last_number if has_open else 0)
        self._store(progress)
        return progress

    def _store(self, progress: _Progress) -> None:
        self._stored_at = self._services.batch.now.uptime
        self._services.tables.put_cursor(_CURSOR, msgspec.msgpack.encode(progress))

    def _look_ahead(self, progress: _Progress) -> None:
        """Move on by a page, or as far as the next instance that needs a trial."""
        tables, page = self._services.tables, self._page
        if not page:
            # Beginning a scan can cost as much as a page of it.
            statuses = [Status.BLOCKED] if self._is_retry else _OPEN
            found = listing.candidates(tables, ListInstances(statuses, start=progress.next))
            page += reversed([number for number, _ in islice(found, _PAGE)])
            if not page:
                progress.next = 0
        while page:
            number = page[-1]
            record = tables.record(number) if number <= progress.next else None
            progress.next = min(progress.next, number - 1)
            if record is None or not record.status.is_open:
                page.pop()
                continue
            is_changed = progress.changed is None or record.workflow in progress.changed
            if record.busy and record.is_blocked_by_check:
                self._cache.wake(number)  # it may have become busy since the engine looked at those
            if record.busy or not (is_changed or record.is_blocked_by_check):
                continue
            if (instance := self._cache.live.get(number)) is None:
                progress.next = number
                return self._begin_trial(number, record)
            if isinstance(instance, Instance) and self._awaits_replay(instance):
                progress.next = number  # or a restart could come before that replay
                return None

    def _awaits_replay(self, instance: Instance) -> bool:
        """One that is in memory without its workflow is woken, so that the engine replays it."""
        services, number = self._services, instance.number
        if instance.machine is not None:
            return False
        if not (is_woken := self._woken == number):
            self._woken = number
            self._cache.wake(number)
        elif instance.state is not states.State.POSTPONED or number in services.room.claims:
            return False
        self._not_before = services.batch.now.uptime + (_LOOK_AGAIN if is_woken else MOMENT)
        return True

    def _begin_trial(self, number: int, record: Record) -> None:
        length = self._services.tables.history_length(number, record.run)
        trial = self._trial = _Trial(number, record, length)
        trial.steps = self._rehearse(trial)

    def _is_as_it_was(self, trial: _Trial) -> bool:
        tables, number = self._services.tables, trial.number
        return (
            number not in self._cache.live
            and tables.record(number) == trial.record
            and tables.history_length(number, trial.record.run) == trial.length
        )

    def _rehearse(self, trial: _Trial) -> Iterator[None]:
        services = self._services
        created: Created = services.tables.creation(trial.number, trial.record.run)[0]
        if services.blob_io is None or not encoding.encoded_fields(created):
            machine = services.new_machine(trial.record, created)
            trial.machine = machine
            yield from rehearse(
                machine, self._history(trial), partial(services.watchdog.run, self), None
            )

    def _history(self, trial: _Trial) -> Iterator[Entry]:
        """Only as far as the first blob."""
        services = self._services
        for entry in stored_entries(services, trial.number, trial.record.run, trial.length):
            if services.blob_io is not None and encoding.encoded_fields(entry):
                return
            trial.has_set_aside |= any(type(each) is SignalSetAside for each in entry.events)
            yield entry

    def _go_on(self, trial: _Trial, has_time: Callable[[], bool]) -> None:
        record, reason = trial.record, ""
        if record.slow_code is not None and record.slow_code == code_fingerprint(
            self._services, record
        ):
            reason = record.reason
        else:
            try:
                for _ in trial.steps:
                    if not has_time():
                        return
            except StoreDamaged as damage:
                reason = describe.unreadable(damage)
            except Exception as error:
                reason = block_reason(error)
        self._drop_trial()
        self._conclude(trial, reason)
        if trial.has_set_aside and not reason:
            self._cache.wake(trial.number)  # the new code may take that signal

    def _drop_trial(self) -> None:
        trial, self._trial = self._trial, None
        if trial is not None and trial.machine is not None and trial.machine.retire():
            self._services.spent.append(trial.machine)

    def _has_room(self) -> bool:
        """Reasons must not take the last room from work that somebody waits for."""
        if self._services.tables.fits(2 * LARGE, Urgency.PROGRESS):
            return True
        if not self._has_warned:
            self._has_warned = True
            news = "the check of open instances against changed code waits for room in the store"
            self._services.batch.log(logging.WARNING, "%s, so more may be blocked than show", news)
        self._not_before = self._services.batch.now.uptime + _LOOK_FOR_ROOM
        return False

    def _conclude(self, trial: _Trial, reason: str, is_slow: bool = False) -> None:
        services, number, record = self._services, trial.number, trial.record
        assert self._progress is not None
        if reason and not record.reason and not is_slow and not self._has_room():
            self._progress.next = number
            return
        self._progress.next = number - 1
        if (reason := reason and services.tables.pipeline.screened_reason(reason)) == record.reason:
            return
        slow_code = code_fingerprint(services, record) if is_slow else None
        block = states.Block(states.State.DRIFT, reason, slow_code, is_by_check=True)
        state = states.state_of(record, is_offline=False)
        _, changed = states.after(state, record, block if reason else states.CatchUp(), False)
        services.tables.put_record(number, record, changed)
        if reason:
            announce_block(services, number, changed)
