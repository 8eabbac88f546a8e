"""What goes into a method of an actor, and what comes out of it."""

from __future__ import annotations

import msgspec

from durable_actors.model.payloads.fields import EngineBytes

#: The name of an actor's class, and its id.
Address = tuple[str, str]

#: With an id, the name of a class must fit in a key of the store. With a method, it must leave
#: room for a run's id in the id of an instance.
MAX_CLASS_BYTES, MAX_METHOD_BYTES = 100, 100
MAX_ROW_KEY_BYTES = 400


class _Part(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class MethodCall(_Part):
    """Its arguments are never offloaded, since a `def` method cannot wait for a blob."""

    actor: str
    id: str
    #: A lock names only the actor.
    method: str = ""
    arguments: bytes = b""

    @property
    def name(self) -> str:
        return f"{self.actor}.{self.method}"


class ActorSnapshot(_Part):
    """An actor as a method finds it."""

    actor: str
    id: str
    #: Each field, packed.
    state: dict[str, bytes]
    #: How many rows each table has, if it has any.
    lengths: dict[str, int]
    #: That of the class which the state fits.
    version: int


class Alarm(_Part):
    call: MethodCall
    delay: float


class RowChanges(_Part):
    length: int
    #: None is a deletion. The keys are in the clear, since the store keeps rows in their order.
    rows: dict[EngineBytes, bytes | None]
    #: All earlier rows go first.
    is_cleared: bool = False


class Changes(_Part):
    """All that methods which have returned have done to their own actor."""

    #: Only the fields that have changed.
    state: dict[str, bytes]
    tables: dict[str, RowChanges] | None = None
    #: None clears one.
    alarms: dict[str, Alarm | None] | None = None
    #: The state, rows and alarms go first. Only a later call of an `atomic` adds to that.
    is_deleted: bool = False
    #: That of an async method.
    result: bytes = b""


def actor_label(address: Address) -> str:
    return f"actor {address[0]} {address[1]!r}"
