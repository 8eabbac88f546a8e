"""A query or update, and what its verdict means to the caller."""

from __future__ import annotations

from typing import Any

from durable_actors.client.operations import Target, ticket
from durable_actors.model import requests
from durable_actors.model.errors import InstanceClosed
from durable_actors.model.failures.failure import QueryFailed, UpdateFailed, UpdateRejected
from durable_actors.model.limits import check_name
from durable_actors.model.requests import HandlerResult
from durable_actors.workflow.names import Query, QueryOrUpdate, Update


class Asking:
    def __init__(
        self, target: Target, name: QueryOrUpdate[Any], request: requests.Waiting[HandlerResult]
    ) -> None:
        self._subject = f"{name} of instance {target.id!r}"
        self._name = name
        self.request = request

    @classmethod
    def query(cls, target: Target, query: Query[Any] | str, args: tuple[object, ...]) -> Asking:
        name = Query.of(query)
        return cls(
            target, name, requests.AskQuery(target.ref, ticket(), name.name, name.pack(args))
        )

    @classmethod
    def update(
        cls, target: Target, update: Update[Any] | str, args: tuple[object, ...], key: str | None
    ) -> Asking:
        name = Update.of(update)
        checked = ticket().hex() if key is None else check_name(key, "the update's key")
        request = requests.AskUpdate(
            target.ref, ticket(), name.name, name.pack(args), checked, key is not None
        )
        return cls(target, name, request)

    @classmethod
    def update_result(cls, target: Target, key: str, update: Update[Any] | None) -> Asking:
        request = requests.AwaitUpdate(target.ref, ticket(), check_name(key, "the update's key"))
        return cls(target, update or Update(key), request)

    def result(self, verdict: HandlerResult | None) -> Any:
        if verdict is None:
            raise TimeoutError(f"{self._subject} has not ended yet, and may still take effect")
        if verdict.ending == "cut off":
            raise InstanceClosed(f"{self._subject} was cut off, because its run closed")
        if verdict.failure is None:
            return self._name.shape.unpack(verdict.value, "the result")
        if verdict.ending == "rejected":
            raise UpdateRejected(f"the validation of {self._subject}", verdict.failure)
        kind = QueryFailed if isinstance(self._name, Query) else UpdateFailed
        raise kind(self._subject, verdict.failure)
