"""A consumer's side of the protocol. It has no I/O: a `Link` carries its items.

It keeps each result until the broker acknowledges it, and says what it holds on every new
connection, so that neither a break nor a restart of the broker repeats or loses work.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from durable_broker import protocol
from durable_broker.greetings import Offer
from durable_broker.protocol import Item


class Handler(Protocol):
    """What a consumer calls, on the link's thread. No call may block."""

    def on_welcome(self, about: dict[str, Any]) -> None: ...

    def on_task(self, task_id: bytes, name: str, payload: bytes) -> None: ...

    def on_cancel(self, task_id: bytes) -> None:
        """Stop the task if that is possible, and finish it as usual."""

    def on_revoke(self, task_id: bytes) -> None:
        """The task is no longer ours. Once this returns, do not finish it."""

    def on_drain(self) -> None: ...

    def on_idle(self) -> float | None:
        """Called after each batch. Returns how soon to be called again at the latest."""


class Consumer:
    """`offer`, `finish`, `note` and `give_back` are safe from any thread, and are batched."""

    def __init__(
        self,
        handler: Handler,
        wake: Callable[[], None],
        id: str,
        about: dict[str, str] | None = None,
        is_local: bool = False,
        on_safe: Callable[[bytes], None] = lambda task_id: None,
    ) -> None:
        """A local consumer is in the broker's process, so it need not remember anything.

        `on_safe` is called once the broker has done with a result of over `SMALL_BYTES`.
        """
        self._on_safe = on_safe
        #: Whether a small result goes to the broker even if its task was revoked, as it should if
        #: it stands for something that the owner has to clear away.
        self.sends_revoked_results = False
        self._handler = handler
        self._wake = wake
        self._hello = {"id": id, "consumer": True, "about": about or {}}
        self._is_local = is_local
        self._is_connected = False
        self._epoch = b""
        self._outbox: deque[Item] = deque()
        self._offer: list[Item] = []
        #: The name and token of each task that we run or have a result for.
        self._held: dict[bytes, tuple[str, bytes]] = {}
        #: Each task's latest note and its result, which are sent again on a new connection.
        self._notes: dict[bytes, Item] = {}
        self._results: dict[bytes, Item] = {}
        self._again: list[Item] = []
        self._claimed: set[bytes] = set()
        self.on_idle = handler.on_idle

    def offer(self, offer: Offer) -> None:
        copy = offer._replace(lanes=dict(offer.lanes), credits=dict(offer.credits))
        self._post((protocol.OFFER, copy._asdict()))

    def finish(self, task_id: bytes, payload: bytes | None) -> None:
        """Queue a task's result, or with None give it up as lost. Wake the link afterwards."""
        self._outbox.append((protocol.DONE, task_id, payload))

    def note(self, task_id: bytes, payload: bytes) -> None:
        self._post((protocol.NOTE, task_id, payload))

    def give_back(self, task_id: bytes) -> None:
        """Return a task that was not started."""
        self._post((protocol.RETURN, task_id))

    @property
    def has_unsafe_results(self) -> bool:
        """Whether the broker has yet to acknowledge a result. For the link's thread."""
        return not self._is_local and bool(
            self._results or any(item[0] == protocol.DONE for item in list(self._outbox))
        )

    def _post(self, item: Item) -> None:
        self._outbox.append(item)
        self._wake()

    # The session.

    def hello(self) -> dict[str, Any]:
        holding = [(task_id, *rest) for task_id, rest in self._held.items()]
        self._claimed = set(self._held)
        return {**self._hello, "epoch": self._epoch, "holding": holding}

    def on_welcome(self, welcome: dict[str, Any]) -> None:
        self._epoch = welcome["epoch"]
        for task_id in welcome["revoked"]:
            self._handler.on_revoke(task_id)
        late = self._small_results(set(welcome["revoked"])) if self.sends_revoked_results else []
        for task_id in welcome["revoked"]:
            self._forget(task_id)
        self._handler.on_welcome(welcome["about"])
        if not self._is_local:
            self.take_outbox()  # drops what is about revoked tasks, before their ids can return
        given_up = self._claimed - self._held.keys() - set(welcome["revoked"])
        self._again = [
            *((protocol.RETURN, task_id) for task_id in sorted(given_up)),
            *late,
            *self._notes.values(),
            *self._results.values(),
            *self._offer,  # last, so that no task comes before all is said of an earlier one
        ]
        self._is_connected = True

    def _small_results(self, task_ids: set[bytes]) -> list[Item]:
        items = *self._results.values(), *list(self._outbox)
        done = (item for item in items if item[0] == protocol.DONE and item[1] in task_ids)
        return [item for item in done if 0 < protocol.payload_size(item) <= protocol.SMALL_BYTES]

    def on_items(self, items: Sequence[Item]) -> None:
        handler = self._handler
        for item in items:
            kind = item[0]
            if kind == protocol.TASK:
                if not self._is_local:
                    if self._results.pop(item[1], None):
                        self._on_safe(item[1])
                    self._held[item[1]] = item[2:4]
                handler.on_task(item[1], item[2], item[4])
            elif kind == protocol.ACK:
                if result := self._results.get(item[1]):
                    self._forget(item[1])
                if self._is_local or (result and len(result[2]) > protocol.SMALL_BYTES):
                    self._on_safe(item[1])
            elif kind == protocol.CANCEL:
                handler.on_cancel(item[1])
            elif kind == protocol.DRAIN:
                handler.on_drain()

    def on_break(self) -> None:
        self._is_connected = False

    def take_outbox(self) -> list[Item]:
        outbox = self._outbox
        items = [outbox.popleft() for _ in range(len(outbox))]
        if self._is_local:
            return items
        items = self._again + [item for item in items if self._remember(item)]
        self._again = []
        return items if self._is_connected else []

    def _remember(self, item: Item) -> bool:
        """Returns whether the item is still worth sending."""
        kind = item[0]
        if kind == protocol.OFFER:
            self._offer = [item]
        elif item[1] not in self._held:
            return False
        elif kind == protocol.NOTE:
            self._notes[item[1]] = item
        elif kind == protocol.DONE and item[2] is not None:
            self._results[item[1]] = item
        else:
            self._forget(item[1])
        return True

    def _forget(self, task_id: bytes) -> None:
        self._held.pop(task_id, None)
        self._notes.pop(task_id, None)
        self._results.pop(task_id, None)
