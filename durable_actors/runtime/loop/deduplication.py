"""Makes a repeated request harmless.

A client that lost its connection cannot know whether its request was carried out, so it sends
it again under the same id. The answer to each such request is stored in the request's own
commit, and a repeat gets that answer. Answers are kept in two generations of uptime, and the
older is dropped whole. That does not wait for a new answer, which a full store could not take.
"""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec

from durable_actors.model import wire
from durable_actors.model.limits import Urgency
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Rejection, Request, Traits
from durable_actors.runtime.tables.keys import generation_of
from durable_actors.runtime.turn.services import Services


class ExpireReceipts(msgspec.Struct):
    """The engine's own request. Like a purge, it may use the last room of a full store."""

    traits: ClassVar[Traits] = Traits(urgency=Urgency.PURGING)


class _Receipt:
    """Stands for the reply to a request, and to any repeats of it in the same turn."""

    def __init__(self, request_id: bytes, reply: Reply) -> None:
        self.request_id = request_id
        self.replies = [reply]

    def __call__(self, answer: object) -> None:
        for reply in self.replies:
            reply(answer)


class Deduplication:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._open: dict[bytes, _Receipt] = {}
        #: The generation in which it last looked for answers to drop.
        self._looked_in: int | None = None

    def expire(self) -> None:
        """Ask for a commit that drops old answers, if there are any."""
        services = self._services
        if (generation := generation_of(services.batch.now)) != self._looked_in:
            self._looked_in = generation
            if services.tables.old_receipts(services.batch.now):
                services.ask_self(ExpireReceipts(), self._on_expired)

    def on_expire(self, request: ExpireReceipts) -> None:
        self._services.tables.drop_old_receipts(self._services.batch.now)

    def _on_expired(self, answer: object) -> None:
        if isinstance(answer, Rejection):
            self._looked_in = None

    def recall(self, request_id: bytes, request: Request[Any], reply: Reply) -> bool:
        """Answer a request that an earlier commit carried out, whatever becomes of the next."""
        stored = self._services.tables.receipt(self._services.batch.now, request_id)
        if stored is not None:
            reply(wire.decode_answer(request, stored))
        return stored is not None

    def admit(self, request_id: bytes, reply: Reply) -> Reply | None:
        """The reply to carry a request out with, or None if this turn does so already."""
        if (receipt := self._open.get(request_id)) is not None:
            receipt.replies.append(reply)
            return None
        receipt = self._open[request_id] = _Receipt(request_id, reply)
        return receipt

    def write(self) -> None:
        """Add this turn's answers to its commit."""
        if self._open:
            self._open = {}
            for reply, answer in self._services.batch.answers:
                if isinstance(reply, _Receipt) and not isinstance(answer, Rejection):
                    stored = wire.encode_answer(self._services.tables.pipeline.write(answer, 0))
                    self._services.tables.put_receipt(
                        self._services.batch.now, reply.request_id, stored
                    )
