"""What the loop needs of an actor of any kind.

An actor has a number, which no actor of any kind shares, and no thread. Its life is:

    load    its `Kind` reads it from the store, when something arrives for it
    handle  `run` works through its inbox. It may write to the tables, post and add effects
    flush   before the commit, it writes whatever it has only in memory
    evict   after a commit the cache may let go of it, if its `Kind` allows, and after a failed one
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request
from durable_actors.pykka_hooks import ThreadlessActor
from durable_actors.runtime.turn.services import Services

#: By the type of a message, the function that takes the actor and that message.
Handlers = Mapping[type, Callable[[Any, Any], object]]

#: An actor that is "pinned" is never evicted, and one that is "done" at once. A "busy" one will
#: soon be told something, so evicting it would only cause a replay. An "idle" one waits, and
#: so does one that is "cheap", which is also quick to load again.
Residency = Literal["pinned", "busy", "idle", "cheap", "done"]

#: About what an actor with little state takes in memory.
BASE_BYTES = 7_000


class Ask(msgspec.Struct):
    """A client's request, and where its answer goes."""

    request: Request[Any]
    reply: Reply


class Wake(msgspec.Struct):
    """Asks for nothing. An actor that is told it does whatever is due."""


class Hosted(ThreadlessActor):
    def __init__(self, services: Services, handlers: Handlers, number: int) -> None:
        super().__init__()
        self.services, self.tables, self.batch = services, services.tables, services.batch
        self.number = number
        self._handlers = handlers
        #: As `actor_ref.tell`, without making the reference.
        self.tell: Callable[[object], None] = self.inbox.append
        #: It is in the cache's line of actors to run.
        self.is_ready = False
        #: When it was last touched, on the engine clock. Loading sets it, if the store can tell.
        self.last_active = -math.inf
        #: The bytes that the cache counts for it, now and when it was last measured.
        self.weight = self.measured = 0

    def on_receive(self, message: Any) -> None:
        self._handlers[type(message)](self, message)

    def run(self) -> None:
        """If workflow code gets this stuck, another thread calls it again."""
        while self.inbox:
            self.on_receive(self.inbox.popleft())

    def flush(self) -> None:
        raise NotImplementedError

    def weigh(self) -> int:
        """A quick guess at its bytes."""
        return BASE_BYTES

    def measure(self) -> None:
        """Take the time to make the next guesses better."""

    def load_cost(self) -> int:
        """How many events or rows it takes to load."""
        return 1

    def evict(self) -> None:
        """Give up what is in memory. The store has all that was committed."""
