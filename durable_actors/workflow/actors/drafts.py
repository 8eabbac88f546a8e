"""A draft is the object that a method gets as `self`, with what it has done so far.

Its fields are unpacked from the stored state when they are first read, and packed again at the end.
So a change that was made in place is noticed, and one that is not wanted is simply not stored.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from durable_actors.model.actors.changes import ActorSnapshot, Alarm, Changes, RowChanges
from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_name, check_size
from durable_actors.workflow.actors.classes import ActorType
from durable_actors.workflow.actors.tables import Rows, Table, exactly
from durable_actors.workflow.run import BaseRun


class Draft:
    __slots__ = (
        "_is_deleted",
        "_run",
        "_snapshot",
        "_type",
        "actor",
        "alarms",
        "rows",
        "to_delete",
    )

    def __init__(self, known: ActorType, snapshot: ActorSnapshot, rows: Rows, run: BaseRun) -> None:
        self._type, self.rows, self._run = known, rows, run
        self._is_deleted = False
        self._begin(snapshot)

    def _begin(self, snapshot: ActorSnapshot) -> None:
        self._snapshot = snapshot
        self.alarms: dict[str, Alarm | None] | None = None
        #: The running method has called `ctx.delete_actor`.
        self.to_delete = False
        self.actor = actor = object.__new__(self._type.cls)
        attributes = actor.__dict__
        attributes["_address"], attributes["_draft"] = (snapshot.actor, snapshot.id), self

    def load(self, name: str) -> Any:
        known, snapshot = self._type, self._snapshot
        try:
            if (field := known.fields.get(name)) is None:
                return self._table(name)
            if name not in snapshot.state and self._needs_migration():
                raise BadValue(f"it has no {field.label}, and is migrated only after this method")
            value = exactly(field.shape, snapshot.state.get(name, field.default), field.label)
        except BadValue as error:
            self._run.halt(f"the state that it began with does not fit {known}: {error}")
        if snapshot.version != known.version:
            self._check_unmigrated(snapshot.state, [name])
        return value

    def _table(self, name: str) -> Table[Any, Any]:
        table, snapshot = self._type.tables[name], self._snapshot
        if name not in snapshot.lengths and (lost := self._undeclared()):
            raise BadValue(f"it has {lost[0]!r}, which may be what {table.label} was")
        return Table(table, self._run, self.rows, snapshot.lengths.get(name, 0))

    def _undeclared(self) -> list[str]:
        """The stored fields and tables that today's class lacks, or has as the other kind."""
        known, snapshot = self._type, self._snapshot
        return [
            *sorted(snapshot.state.keys() - known.fields.keys()),
            *known.lacks(snapshot.lengths),
        ]

    def _check_unmigrated(self, state: dict[str, bytes], names: Iterable[str]) -> None:
        """Today's code may use a field of another version only if that means the same in both."""
        known, version = self._type, self._snapshot.version
        try:
            if version > known.version:
                raise BadValue(f"that is of version {version}; deploy the later code again")
            migrated = known.migrated(state, version)
            for name in (name for name in names if migrated[name] != state[name]):
                raise BadValue(f"migrate changes {known.name}.{name}, but only after this method")
        except BadValue as error:
            self._run.halt(f"the state that it began with does not fit {known}: {error}")

    def _needs_migration(self) -> bool:
        """The class has changed under an async method, so a default might hide stored data."""
        return self._snapshot.version != self._type.version or bool(self._undeclared())

    def set_alarm(self, name: str, alarm: Alarm | None) -> None:
        if self.alarms is None:
            self.alarms = {}
        self.alarms[check_name(name, "the alarm's name")] = alarm

    def end_method(self) -> None:
        """A method has returned. The next call of an `atomic` sees what it has done."""
        if self.to_delete:
            self._is_deleted, old = True, self._snapshot
            known = self._type
            self._begin(ActorSnapshot(old.actor, old.id, known.defaults, {}, known.version))

    def changes(self) -> Changes:
        """Raises `BadValue` if they cannot be stored."""
        fields, stored = self._type.fields, self._snapshot.state
        state: dict[str, bytes] = {}
        tables: dict[str, RowChanges] | None = None
        for name, value in self.actor.__dict__.items():
            if (field := fields.get(name)) is not None:
                if (data := field.shape.pack(value, field.label)) != stored.get(name):
                    if name not in stored or self._snapshot.version != self._type.version:
                        self.load(name)  # or `migrate` would get a field in a form that is too new
                    state[name] = check_size(data, self.rows.max_value_size, field.label)
            elif type(value) is Table:
                if (rows := value._changes()) is not None:
                    tables = (tables or {}) | {name: rows}
            elif name not in ("_address", "_draft") and not self._is_cached(name):
                raise BadValue(f"{self._type} has no field {name!r}, so that would not be stored")
        if state and self._snapshot.version != self._type.version:
            self._check_unmigrated(stored | state, state)
        return Changes(state, tables, self.alarms, self._is_deleted)

    def _is_cached(self, name: str) -> bool:
        return isinstance(getattr(self._type.cls, name, None), cached_property)

    def close(self) -> None:
        """Let it be freed without the collector. An object that was smuggled out is of no use."""
        self.actor.__dict__.pop("_draft", None)
