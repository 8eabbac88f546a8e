"""Messages from one instance to another."""

from __future__ import annotations

import msgspec

from durable_actors.model.events import ChildScheduled, Settlement, SignalReceived
from durable_actors.runtime.tables.rows import CallRef


class _Message(msgspec.Struct, array_like=True):
    pass


class StartChild(_Message, tag=0):
    parent: CallRef
    parent_id: str
    command: ChildScheduled
    #: For the child. Format 1 has none.
    run_id: str = ""
    salt: bytes = b""


class StopChild(_Message, tag=1):
    parent: CallRef
    id: str
    terminate: bool


class Deliver(_Message, tag=2):
    sender: CallRef
    target: str
    signal: SignalReceived


class Settle(_Message, tag=3):
    """How a call ended. A run that is over, or no longer waits for it, ignores it."""

    number: int
    run: int
    event: Settlement


class Rejoin(_Message, tag=4):
    """From a parent that was redriven, to a child that its new run waits for."""

    parent: CallRef
    parent_id: str
    command: ChildScheduled
    is_redriven: bool


class StopScheduled(_Message, tag=5):
    number: int


class ScheduledRunEnded(_Message, tag=6):
    schedule: int
    number: int


Message = StartChild | StopChild | Deliver | Settle | Rejoin | StopScheduled | ScheduledRunEnded
