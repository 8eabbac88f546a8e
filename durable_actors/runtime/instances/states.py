"""The states of an instance's actor, and the transitions between them.

An actor is in exactly one `State`. In any but `RUNNING` an open instance *holds* its inputs: they
go into its history, and its workflow gets them later. The state's name is the reason.

A state is not stored. What is stored is the record's status, reason and pause, and only a
transition's `write` changes those. `state_of` says where an actor with a given record begins, so a
block is tried again by every engine, and after every eviction.

A pause does not end a block, nor a block a pause. The record keeps the pause meanwhile, and a
transition `ONWARD` leads to whichever state the record then calls for.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Literal, TypedDict

import msgspec
from msgspec.structs import replace

from durable_actors.model.events import Closed, Created
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG, Tag
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.rows import CallRef, MethodRef, Record


class State(StrEnum):
    RUNNING = auto()
    #: Its workflow still replays, to answer queries.
    PAUSED = auto()
    #: It is stored as blocked, and this engine's code has yet to fail or to catch up.
    RETRYING = auto()
    #: The same, at a user's request.
    RESUMING = auto()
    #: The code does not fit the history.
    DRIFT = auto()
    BUG = auto()
    #: It has met a limit, or its codec has failed.
    OBSTACLE = auto()
    #: A thread fetches or offloads blobs for it.
    PAYLOAD_IO = auto()
    #: Its workflow waits for a later turn, so that the others get theirs.
    POSTPONED = auto()
    NO_ENGINE = auto()
    #: Its history cannot be read, so it cannot even hold an input.
    DAMAGE = auto()
    CLOSED = auto()
    PURGED = auto()


#: The states in which the workflow's code may be run.
WITH_CODE = frozenset({State.RUNNING, State.PAUSED, State.RETRYING, State.RESUMING})
#: The states that an instance soon leaves by itself. A query or update waits until it has.
PASSING = frozenset({State.PAYLOAD_IO, State.POSTPONED})


class Bookkeeping(TypedDict, total=False):
    """The fields of a record that have no bearing on its state."""

    run: int
    oldest_run: int
    busy: bool
    done_at: float | None
    due: float | None
    due_wall: float | None
    cleanup_until: float | None
    parent: CallRef | None
    legacy: None
    backlog: int | None
    notes: list[str]
    tags: dict[str, Tag]
    memo: dict[str, bytes]
    sends_in_transit: dict[int, int]
    sends_refused: list[int]
    is_unreleased: bool
    method: MethodRef
    awaited: dict[int, list[int]] | None
    is_stopping: bool


class Transition(msgspec.Struct, gc=False):
    def write(self, record: Record) -> Record:
        return record


class CatchUp(Transition):
    """The workflow has replayed, and has taken all that it could, in one turn, of what was held."""

    def write(self, record: Record) -> Record:
        status = Status.PAUSED if record.is_paused else Status.RUNNING
        return replace(record, status=status, reason="", slow_code=None, is_blocked_by_check=False)


class BeginRun(Transition):
    created: Created

    def write(self, record: Record) -> Record:
        if record.status is Status.BLOCKED:
            record = CatchUp().write(record)
        run = self.created
        return replace(
            record,
            workflow=run.workflow,
            run_id=run.run_id,
            version=run.version,
            awaited=None,
            cleanup_until=None,
            is_stopping=False,
        )


class SetPause(Transition):
    is_paused: bool

    def write(self, record: Record) -> Record:
        record = replace(record, is_paused=self.is_paused)
        return record if record.status is Status.BLOCKED else CatchUp().write(record)


class Block(Transition):
    state: State
    reason: str
    #: The fingerprint of code that was too slow, so that the same is not tried again.
    slow_code: bytes | None = None
    is_by_check: bool = False

    def write(self, record: Record) -> Record:
        blocked = replace(
            record, status=Status.BLOCKED, reason=self.reason, slow_code=self.slow_code
        )
        return (
            record if blocked == record else replace(blocked, is_blocked_by_check=self.is_by_check)
        )


class TryAgain(Transition):
    def write(self, record: Record) -> Record:
        return replace(record, slow_code=None)


class Recover(Transition):
    """What blocked it may have passed. It stays stored as blocked until it has caught up."""


class AwaitPayloads(Transition):
    pass


class EndPayloadIO(Transition):
    pass


class Postpone(Transition):
    pass


class Proceed(Transition):
    pass


class End(Transition):
    """The last run has closed. The record keeps what is to be known of it without its history."""

    closed: Closed
    run: RunState
    wall: float

    def write(self, record: Record) -> Record:
        closed, run = self.closed, self.run
        if run.unread or run.set_aside or run.returned:
            unread, aside = run.unread_counts(), run.set_aside_counts()
            notes = [*record.notes, *run.set_aside_notes()]
            record = replace(record, unread=unread, set_aside=aside, notes=notes)
        if closed.has_undos_left or run.is_reopened:
            record = _with_undo_tag(record, closed.has_undos_left)
        return replace(
            record,
            status=Status(closed.ending),
            reason="; ".join([str(part) for part in (closed.failure, closed.reason) if part]),
            closed=self.wall,
            calls_done=run.calls_done,
            attempts=run.created.attempt,
            is_paused=False,
            awaited=None,
            is_blocked_by_check=False,
            slow_code=None,
            cleanup_until=None,
            is_stopping=False,
        )


class Reopen(Transition):
    """A redrive. Unless it is for the undos, it goes back to before any undo was due."""

    is_for_undos: bool

    def write(self, record: Record) -> Record:
        record = record if self.is_for_undos else _with_undo_tag(record, False)
        return replace(
            record, status=Status.RUNNING, closed=None, reason="", unread={}, set_aside={}
        )


class Delete(Transition):
    pass


def _with_undo_tag(record: Record, is_owed: bool) -> Record:
    tags = {name: value for name, value in record.tags.items() if name != UNDO_TAG}
    return replace(record, tags={**tags, UNDO_TAG: "failed"} if is_owed else tags)


#: Besides a state: the one that the record calls for, the same as before, or that of a `Block`.
NextState = State | Literal["onward", "same", "blocked"]
ONWARD: NextState = "onward"
SAME: NextState = "same"
BLOCKED: NextState = "blocked"

_OPEN: dict[type, NextState] = {BeginRun: ONWARD, End: State.CLOSED, SetPause: SAME}
_WITH_CODE = _OPEN | {Block: BLOCKED, AwaitPayloads: State.PAYLOAD_IO, Postpone: State.POSTPONED}
_TRYING = _WITH_CODE | {CatchUp: ONWARD, TryAgain: State.RESUMING}
_BLOCKED = _OPEN | {Block: BLOCKED, TryAgain: State.RESUMING}

TRANSITIONS: Mapping[State, Mapping[type, NextState]] = {
    State.RUNNING: _WITH_CODE | {SetPause: ONWARD},
    State.PAUSED: _WITH_CODE | {SetPause: ONWARD},
    State.RETRYING: _TRYING,
    State.RESUMING: _TRYING,
    State.DRIFT: _BLOCKED,
    State.BUG: _BLOCKED,
    State.OBSTACLE: _BLOCKED | {Recover: ONWARD},
    State.PAYLOAD_IO: _OPEN | {EndPayloadIO: ONWARD, TryAgain: State.RESUMING},
    State.POSTPONED: _OPEN | {Proceed: ONWARD, TryAgain: SAME},
    State.NO_ENGINE: _OPEN | {Block: BLOCKED, TryAgain: SAME},
    State.DAMAGE: {BeginRun: ONWARD},
    State.CLOSED: {Reopen: ONWARD, Delete: State.PURGED},
    State.PURGED: {},
}


def state_of(record: Record, is_offline: bool) -> State:
    if not record.status.is_open:
        return State.CLOSED
    if is_offline:
        return State.NO_ENGINE
    if record.status is Status.BLOCKED:
        return State.RETRYING
    return State.PAUSED if record.is_paused else State.RUNNING


def after(
    state: State, record: Record, transition: Transition, is_offline: bool
) -> tuple[State, Record]:
    if (target := TRANSITIONS[state].get(type(transition))) is None:
        raise AssertionError(f"{type(transition).__name__} cannot happen in the state {state}")
    record = transition.write(record)
    if target is ONWARD:
        return state_of(record, is_offline), record
    if isinstance(transition, Block):
        return transition.state, record
    return state if target is SAME else State(target), record
