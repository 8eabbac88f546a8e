"""What methods see and change of an actor: its state, rows and alarms.

It is small enough to go whole into each turn, and into the run of an async method.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Any

import msgspec

from durable_actors.model import ids
from durable_actors.model.actors.changes import ActorSnapshot, Address, Changes, actor_label
from durable_actors.model.errors import Refused
from durable_actors.model.values import Walk
from durable_actors.temporal import mail
from durable_actors.temporal.mail import Message
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.machine import validated
from durable_actors.workflow.registry import Registry

MAX_CONTENTS_BYTES = 1_000_000
#: All that a method has done travels in one of Temporal's payloads.
MAX_EFFECT_BYTES = 1_900_000

PackedFields = dict[str, bytes]


class Timed(msgspec.Struct, order=True, array_like=True):
    due: float
    #: It keeps the order of those that are due together.
    number: int
    message: Message


class Contents(msgspec.Struct, omit_defaults=True):
    #: None until a message changes it.
    state: PackedFields | None = None
    version: int = 0
    tables: dict[str, dict[bytes, bytes]] = {}
    #: Those that its last migration has left behind.
    retired: tuple[str, ...] = ()
    #: One that is due stays here until its turn, so that it can still be taken back.
    alarms: dict[str, Timed] = {}

    @property
    def lengths(self) -> dict[str, int]:
        return {name: len(rows) for name, rows in self.tables.items()}

    def snapshot(self, address: Address, state: PackedFields, version: int) -> ActorSnapshot:
        """`version` is that of the class which `state` fits."""
        return ActorSnapshot(*address, state, self.lengths, version)

    def apply(self, changes: Changes, base: PackedFields, cause: str, now: float) -> None:
        """`base` is the state to which they add, and `cause` the id of the method's message."""
        if changes.is_deleted:
            self.state, self.tables, self.alarms = None, {}, {}
            return
        if changes.state or changes.tables:
            self.state = base | changes.state
        for name, changed in (changes.tables or {}).items():
            rows = self.tables.pop(name, {})
            if changed.is_cleared:
                rows = {}
            for key, data in changed.rows.items():
                if data is None:
                    rows.pop(key, None)
                else:
                    rows[key] = data
            if rows:
                self.tables[name] = rows
        for number, (name, alarm) in enumerate((changes.alarms or {}).items()):
            self.alarms.pop(name, None)
            if alarm is not None:
                message = Message(alarm.call, ids.derive(cause, "alarm", number).hex(), alarm=name)
                self.alarms[name] = Timed(now + alarm.delay, number, message)
                self.state = base if self.state is None else self.state

    def check_room(self, address: Address, changes: Changes, base: PackedFields) -> None:
        """Raise if the changes would take them beyond a limit."""
        for alarm in filter(None, (changes.alarms or {}).values()):
            mail.check_value(alarm.call.arguments, f"the call of {alarm.call.name!r}")
        before = msgspec.msgpack.encode(self)
        after = msgspec.msgpack.decode(before, type=Contents)
        after.apply(changes, base, "", 0.0)
        if (size := mail.size_of(after)) > max(MAX_CONTENTS_BYTES, len(before)):
            raise Refused(
                f"the state, rows and alarms of {actor_label(address)} would take {size:,} bytes, "
                f"and on Temporal an actor has at most {MAX_CONTENTS_BYTES:,}; keep the data "
                "elsewhere, or spread it over several actors"
            )


class CarriedRows:
    """The `Rows` that a method reads."""

    def __init__(self, contents: Contents, max_value_size: int) -> None:
        self._tables = contents.tables
        self._keys: dict[str, list[bytes]] = {}
        self.max_value_size = max_value_size

    def get(self, table: str, key: bytes) -> bytes | None:
        return self._tables.get(table, {}).get(key)

    def page(
        self, table: str, start: bytes | None, reverse: bool, most: int
    ) -> list[tuple[bytes, bytes]]:
        rows = self._tables.get(table, {})
        if (keys := self._keys.get(table)) is None:
            keys = self._keys[table] = sorted(rows)
        if reverse:
            end = len(keys) if start is None else bisect_right(keys, start)
            found = keys[max(end - most, 0) : end][::-1]
        else:
            first = 0 if start is None else bisect_left(keys, start)
            found = keys[first : first + most]
        return [(key, rows[key]) for key in found]


class HeldActor(msgspec.Struct):
    """The actor as the run of an async method finds it. The state fits the class."""

    address: Address
    state: PackedFields
    contents: Contents


def check_effects(effects: object, what: str) -> None:
    if (size := mail.size_of(effects)) > MAX_EFFECT_BYTES:
        raise Refused(
            f"the changes, tells, stream items and result of {what} take {size:,} bytes together, "
            f"and on Temporal a method has at most {MAX_EFFECT_BYTES:,}"
        )


def checked(registry: Registry, message: Message) -> tuple[Method[..., Any], bytes]:
    """Raise unless this code can run a message. Returns its arguments in their validated form."""
    method, given = registry.method(message.call), message.call.arguments
    if message.home and (clash := registry.clash_with_home(method, message.home)):
        raise Refused(clash)
    walk = Walk(is_first=True)
    arguments = method.parameters.unpack(given, walk=walk)
    if not walk.has_validated:
        return method, given
    return method, validated(method.parameters, given, arguments, mail.MAX_MESSAGE_BYTES) or given
