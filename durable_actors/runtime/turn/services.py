"""The parts of an engine that its actors use. They are the same for as long as it runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

from durable_actors.model import ids
from durable_actors.model.actors.changes import Address
from durable_actors.model.events import Created
from durable_actors.model.ports import Reply, Transport
from durable_actors.model.settings import Settings
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.runtime.turn.alarms import Alarms, SweepAlarm
from durable_actors.runtime.turn.batch import Batch
from durable_actors.runtime.turn.effects import WakeRequests
from durable_actors.runtime.turn.loading import Loading
from durable_actors.runtime.turn.outbox import Outbox
from durable_actors.runtime.turn.overflow import Overflow
from durable_actors.runtime.turn.pacing import Pacing
from durable_actors.runtime.turn.pending import Asked, PendingRequests
from durable_actors.runtime.turn.room import StoreRoom
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.store.store import Store
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.registry import Registry


@dataclass(frozen=True, slots=True)
class Services:
    registry: Registry
    settings: Settings
    #: No engine runs. Instances hold what they are told, and messages are stored.
    is_offline: bool
    #: The limit on a value as workflow code makes it, before it is offloaded.
    max_plain_size: int
    #: The uptime until which workers of the previous engine may come back with their tasks.
    claims_until: float
    #: When this engine opened, on the engine clock.
    opened_at: float
    random: Random
    watchdog: Watchdog
    pacing: Pacing
    loading: Loading
    room: StoreRoom

    # Where the work of a turn goes: writes, messages to other actors, and everything else.
    tables: WritableTables
    actors: ActorRecords[Store]
    outbox: Outbox
    batch: Batch

    # Actors only look at these. They change them through the batch's effects.
    transport: Transport
    pending: PendingRequests
    #: By clock.
    alarms: Mapping[bytes, Alarms]

    sweep: SweepAlarm
    #: None without a codec.
    blob_io: BlobIO | None
    #: Any thread may append to this, and then wakes the transport.
    requests: deque[Asked]
    #: Machines that are finished with. The loop unwinds them, as that runs workflow code.
    spent: list[Machine]
    overflow: Overflow
    #: By workflow, how many bytes of memory a packed byte has been measured to take.
    ratios: dict[str, float]
    #: The numbers of the live actors that are called by id.
    numbers: dict[Address, int]
    #: By the name of a class with an `idle_ttl`, the uptime from which its actors' idleness counts.
    idle_since: dict[str, float] = field(default_factory=dict)
    #: Each is given the number of an async method's instance as that closes. It is the last moment
    #: at which the method can be replayed, since its actor's rows are about to change.
    method_auditors: list[Callable[[int], None]] = field(default_factory=list)

    def new_machine(self, record: Record, created: Created) -> Machine:
        method, size = record.method, self.settings.max_value_size
        rows = None if method is None else TableRows(self.tables, method.number, size)
        return Machine(self.registry, record.id, created, self.max_plain_size, rows)

    def ask_self(self, request: Any, reply: Reply = lambda answer: None) -> None:
        """Queue a request of the engine's own. Like a client's, it can use its `traits.urgency`."""
        self.requests.append((request, reply, None))

    def wake_requests(self, number: int, topic: object) -> None:
        """Have those that wait ask again. Their actor should stay in memory until they have."""
        if self.pending.has(number, topic):
            self.batch.asked_again.add(number)
        self.batch.add(WakeRequests(number, topic))

    def new_id(self) -> str:
        return ids.new_id(self.batch.now.wall, self.random.getrandbits(80))
