"""The two kinds of Pykka actor that we need. No other file touches Pykka's internal hooks.

A minor release may change those, so Pykka's version is bounded. Neither kind is started with
`start()`, and so neither is in Pykka's registry: that is a list, which is slow to leave, and an
application's `stop_all` would reach whatever is in it.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from typing import Any, Self

import msgspec
import pykka


class Envelope(msgspec.Struct, gc=False):
    """It has the attributes of Pykka's own, which takes four times as long to make."""

    message: Any
    reply_to: None = None


class ControlQueue(deque[Any]):
    """It holds bare messages, since no sender waits for a reply."""

    __slots__ = ()

    def put(self, envelope: Envelope) -> None:
        self.append(envelope.message)


class ThreadlessActor(pykka.Actor):
    """Whoever hosts it works through its `inbox`."""

    actor_urn = "urn:durable-actors:hosted"
    actor_stopped = threading.Event()  # never set: its host just lets go of it

    def __init__(self) -> None:
        # Pykka's own `__init__` draws a UUID and makes an Event, which costs more than a step.
        self.inbox = self.actor_inbox = ControlQueue()  # type: ignore[assignment]

    @staticmethod
    def _create_actor_inbox() -> Any:
        return ControlQueue()

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        """There is nothing to start."""

    @property
    def actor_ref(self) -> pykka.ActorRef[Self]:
        return pykka.ActorRef(self)


class CompetingActor(pykka.ThreadingActor):
    """It has a thread, and shares its inbox with others. It stops once `actor_stopped` is set."""

    use_daemon_thread = True

    def __init__(self, inbox: queue.SimpleQueue[Any]) -> None:
        self._create_actor_inbox = lambda: inbox  # type: ignore[method-assign]
        super().__init__()
        self._handle_receive = self.on_receive  # type: ignore[method-assign]

    def begin(self) -> None:
        self._start_actor_loop()

    def _actor_loop_teardown(self) -> None:
        """Leave the inbox as it is: what is in it belongs to the other actors."""
