"""What instance actors share: the parts handed in, and the output of the current turn.

Nothing that happens in a turn is visible outside before its commit. Writes go to the catalog,
where they wait for the commit, and everything else is queued here as an *effect*.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from random import Random
from typing import Any

from durable_actors.model import ids
from durable_actors.model.payloads import encoding
from durable_actors.model.ports import Reply, Transport
from durable_actors.model.settings import Settings
from durable_actors.runtime.clock import Now
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.messages import Message
from durable_actors.runtime.tables.opening import CodedCatalog
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.runtime.turn.alarms import Alarms
from durable_actors.runtime.turn.pending import Asked, PendingRequests
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.registry import Registry
from durable_broker import Route

#: Letters handled in one turn. Two instances that signal each other for ever must not hold
#: the commit up, so the rest are stored, and handled in later turns.
MESSAGES_PER_TURN = 2_000
#: Retention looks no more often than this, unless it is behind.
SWEEP_INTERVAL = 0.2


class Turn:
    def __init__(
        self,
        tables: WritableTables,
        transport: Transport,
        registry: Registry,
        settings: Settings,
        watchdog: Watchdog,
        random: Random,
        now: Now,
    ) -> None:
        self.tables = tables
        self.transport = transport
        self.registry = registry
        self.settings = settings
        self.blob_io = BlobIO(tables, transport.wake) if isinstance(tables, CodedCatalog) else None
        #: The limit on a value as workflow code makes it, before it is offloaded.
        self.max_plain_size = encoding.size_limit(settings.codec, settings.max_value_size)
        self.watchdog = watchdog
        self.random = random
        #: Time stands still during a turn.
        self.now = now
        #: The uptime until which workers of the previous engine may come back with their tasks.
        self.claims_until = now.uptime + settings.lease
        self.alarms = {clock: Alarms(partial(tables.alarms, clock)) for clock in (ELAPSED, WALL)}
        #: Calls to make after the commit: the function, then its arguments.
        self.effects: list[tuple[Any, ...]] = []
        self.answers: list[tuple[Reply, object]] = []
        #: Any thread may append to this, and then wakes the transport.
        self.requests: deque[Asked] = deque()
        self.waits = PendingRequests(self.requests)
        #: Machines that are finished with. Unwinding one runs workflow code.
        self.spent: list[Machine] = []
        self.messages: deque[Message] = deque()
        self._message_budget = 0
        self._last_stored_message = 0
        #: Where calls go, by activity name and options. A new one is checked for a worker.
        self.routes: dict[object, Route] = {}
        #: Requests that whoever wires the engine answers, by type.
        self.services: dict[type, Callable[[Any], object]] = {}
        #: The uptime at which retention next has something to look at.
        self.next_sweep = math.inf
        #: No engine runs. Instances hold what they are told, and letters are stored.
        self.is_offline = False
        self.reset()

    def reset(self) -> None:
        """Forget all that was not committed."""
        self.effects, self.answers = [], []
        self.messages.clear()
        self.plan_sweep(self.now.uptime + SWEEP_INTERVAL)
        self._last_stored_message = self.tables.last_message()
        for alarms in self.alarms.values():
            alarms.forget()

    def begin(self, now: Now, take_messages: bool) -> None:
        self.now = now
        self._message_budget = (
            0 if self._last_stored_message or self.is_offline else MESSAGES_PER_TURN
        )
        if self._last_stored_message and take_messages:
            for position, message in list(islice(self.tables.messages(), MESSAGES_PER_TURN)):
                self.tables.put_message(position, None)
                self.messages.append(message)
                if position == self._last_stored_message:
                    self._last_stored_message = 0

    @property
    def has_stored_messages(self) -> bool:
        return self._last_stored_message > 0

    def post(self, message: Message) -> None:
        """Send a letter. Letters arrive exactly once, in the order in which they were posted."""
        if self._message_budget:
            self._message_budget -= 1
            self.messages.append(message)
        else:
            self._last_stored_message += 1
            self.tables.put_message(self._last_stored_message, message)

    def plan_sweep(self, uptime: float) -> None:
        if self.settings.retention is not None:
            self.next_sweep = min(self.next_sweep, uptime)

    def after_commit(self, effect: Callable[..., object], *arguments: object) -> None:
        self.effects.append((effect, *arguments))

    def new_id(self) -> str:
        return ids.new_id(self.now.wall, self.random.getrandbits(80))
