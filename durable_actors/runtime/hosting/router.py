"""Takes each request and message to the kind of actor that it is for, or else to the store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from durable_actors.model import requests
from durable_actors.model.errors import DurableError
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request, rejection
from durable_actors.runtime.hosting.cache import Cache, Kind
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.visibility import reads


class Router:
    def __init__(
        self, cache: Cache, kinds: Sequence[Kind], others: Mapping[type, Callable[[Any], object]]
    ) -> None:
        """`others` answers the requests that are about neither actors nor the store."""
        self.cache, self._services, self._others = cache, cache.services, others
        self._requests = {key: route for kind in kinds for key, route in kind.requests.items()}
        self._messages = {key: route for kind in kinds for key, route in kind.messages.items()}

    def route_request(self, request: Request[Any], reply: Reply) -> None:
        try:
            if (pipeline := self._services.tables.pipeline).is_screening:
                pipeline.screen(None if request.traits.is_read else request)
            if (route := self._requests.get(type(request))) is not None:
                return route(self.cache, request, reply)
            answer = reads.or_deferred(request, self._answer(request))
        except DurableError as error:
            answer = rejection(error)
        self._services.batch.answer(request, reply, answer)

    def route_message(self, message: object) -> None:
        self._messages[type(message)](self.cache, message)

    def answer_without_commit(
        self, request: Request[Any], reply: Reply, error: DurableError
    ) -> None:
        """After a failed commit: refuse a write, and answer a read from what the store holds."""
        services, traits = self._services, request.traits
        if not (traits.is_read and (traits.is_offline or type(request) in self._others)):
            known = reads.stored_result(services.tables, request, services.batch.now)
            return reply(known or rejection(error))
        try:
            answer = self._answer(request)
        except DurableError as refusal:
            answer = rejection(refusal)
        if isinstance(request, requests.PeekOutcome):
            services.pending.end(request.number, request.ticket, answer)
        answer = reads.or_deferred(request, answer)
        if isinstance(answer, Deferred) and isinstance(request, requests.Waiting):
            services.pending.add(request, reply, answer.topic)
        else:
            reply(answer)

    def _answer(self, request: Request[Any]) -> object:
        if (other := self._others.get(type(request))) is not None:
            return other(request)
        services = self._services
        is_offered = services.transport.is_offered
        return reads.answer(services.tables, request, services.batch.now, is_offered)
