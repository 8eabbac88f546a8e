"""Messages from one instance to another."""

from __future__ import annotations

import msgspec

from durable_actors.model.events import ChildScheduled, Settlement, SignalReceived
from durable_actors.runtime.records import Link


class _Letter(msgspec.Struct, array_like=True):
    pass


class StartChild(_Letter, tag=0):
    parent: Link
    parent_id: str
    command: ChildScheduled
    #: For the child. Format 1 has none.
    run_id: str = ""


class StopChild(_Letter, tag=1):
    parent: Link
    id: str
    terminate: bool


class Deliver(_Letter, tag=2):
    sender: Link
    target: str
    signal: SignalReceived


class Settle(_Letter, tag=3):
    """How a call ended. A run that is over, or no longer waits for it, ignores it."""

    number: int
    run: int
    event: Settlement


class Rejoin(_Letter, tag=4):
    """From a parent that was redriven, to a child that its new run waits for."""

    parent: Link
    parent_id: str
    command: ChildScheduled
    is_redriven: bool


class StopScheduled(_Letter, tag=5):
    number: int


class ScheduledRunEnded(_Letter, tag=6):
    schedule: int
    number: int


Letter = StartChild | StopChild | Deliver | Settle | Rejoin | StopScheduled | ScheduledRunEnded
