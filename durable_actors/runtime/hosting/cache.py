"""The instance actors that are in memory: loading, creating and evicting them."""

from __future__ import annotations

from collections import OrderedDict, deque

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created
from durable_actors.runtime.instances import activities, calls, lifecycle
from durable_actors.runtime.instances.damage import DamagedInstance
from durable_actors.runtime.instances.instance import Instance, Rules
from durable_actors.runtime.instances.payloads import CodedInstance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.turn.services import Turn
from durable_actors.runtime.visibility import describe

#: Busy instances are told something soon, so evicting them only causes replays.
BUSY_FACTOR = 100
#: A parent with this many open children counts as busy.
MANY_CHILDREN = 16


class Cache:
    def __init__(self, turn: Turn, rules: Rules, last_number: int) -> None:
        self.turn = turn
        self.last_number = self._last_noted = last_number
        self.live: dict[int, Instance] = {}
        #: Actors with something to do, and all that were touched in this turn.
        self.ready: deque[Instance] = deque()
        self.touched: dict[int, Instance] = {}
        self._rules = rules
        self._actor = Instance if turn.blob_io is None else CodedInstance
        self._idle: OrderedDict[int, None] = OrderedDict()

    def get(self, number: int) -> Instance | None:
        """The actor of an instance, which will be run in this turn."""
        instance = self.live.get(number) or self._load(number)
        if instance is None or instance.is_purged:
            return None
        if not instance.is_ready:
            instance.is_ready = True
            self.ready.append(instance)
            self.touched[number] = instance
        return instance

    def find(self, instance_id: str) -> Instance | None:
        number = self.turn.tables.number_of(instance_id)
        return None if number is None else self.get(number)

    def new_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def create(self, record: Record, created: Created) -> Instance:
        number = self.new_number()
        instance = self.live[number] = self._actor(self.turn, self._rules, number, record)
        self.turn.tables.put_id(record.id, number)
        lifecycle.open_run(instance, created)
        self.get(number)
        return instance

    def _load(self, number: int) -> Instance | None:
        tables = self.turn.tables
        record = tables.record(number)
        if record is None:
            return None
        instance = self._actor(self.turn, self._rules, number, record)
        instance.terms = record.terms()
        if record.status.is_open:
            try:
                run_state = instance.run_state = RunState.of(tables.history(number, record.run))
            except StoreDamaged as damage:
                self.live[number] = damaged = DamagedInstance(
                    self.turn, self._rules, number, record
                )
                damaged.terms = instance.terms
                damaged.quarantine(damage)
                return damaged
            lifecycle.arm(instance, run_state)
            calls.restore(instance, run_state)
        if record.busy:
            activities.restore(
                instance, describe.pending_activities_of(tables, number, record, instance.run_state)
            )
        self.live[number] = instance
        return instance

    def flush(self) -> None:
        """Before a commit: turn all that has happened into writes."""
        for instance in self.touched.values():
            instance.flush()
        if self.last_number > self._last_noted:
            first, self._last_noted = self._last_noted + 1, self.last_number
            self.turn.tables.note_created(first, self.last_number, self.turn.now.wall)

    def tidy(self) -> None:
        """After a commit: let go of what is closed, and of what exceeds the cache."""
        live, idle, size = self.live, self._idle, self.turn.settings.cache_size
        for number, instance in self.touched.items():
            if idle:
                idle.pop(number, None)
            if instance.must_stay:
                continue
            run_state = instance.run_state
            if instance.pending_activities or (
                run_state is not None and run_state.children >= MANY_CHILDREN
            ):
                # The newest go first: in a cycle over too many, the oldest are needed next.
                if len(live) - len(idle) > size * BUSY_FACTOR:
                    live.pop(number).drop_machine()
            elif run_state is None:
                del live[number]
            else:
                idle[number] = None
        self.touched = {}
        while len(idle) > size:
            live.pop(idle.popitem(last=False)[0]).drop_machine()

    def evict(self, numbers: list[int]) -> None:
        """Forget actors whatever their state. The store has all that was committed."""
        for number in numbers:
            self._idle.pop(number, None)
            self.live.pop(number).drop_machine()
        self.touched = {}
        self.ready.clear()
