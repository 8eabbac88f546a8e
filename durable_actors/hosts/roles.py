"""The roles of keys. Each request says which may make it; a `caller` is also confined.

A caller's ids are stored as `NAME/ID`, so that no id which it can spell is another's. What it
starts is also tagged with its name, as an operator may choose any id. An instance without both
marks is answered for exactly as one that does not exist.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from durable_actors.model import actor_requests, labels, requests, wire
from durable_actors.model.errors import STORE_CONTENTS, AlreadyExists, NotFound, Refused
from durable_actors.model.info import Info
from durable_actors.model.limits import check_name
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import describe

ROLES = ("worker", "operator", "reader", "caller")
TAG = labels.CALLER_TAG


def not_granted(role: str | None, request: requests.Request[Any]) -> Refused:
    return Refused(f"a key with the role {role!r} may not do this ({type(request).__name__})")


def without_contents(answer: object) -> object:
    """A caller hears that the store is full, but not whose instances fill it."""
    if isinstance(answer, requests.Rejection) and answer.error == "StoreFull":
        cause, found, _ = answer.message.partition(STORE_CONTENTS)
        return replace(answer, message=f"{cause}Its operator must make room.") if found else answer
    return answer


class Caller:
    def __init__(self, name: str, workflows: tuple[str, ...], tables: Tables[Any]) -> None:
        self._name, self._prefix = name, f"{name}/"
        self._workflows = workflows
        self._tables = tables

    def confine(self, request: requests.Request[Any]) -> None:
        """Narrow the request to this caller's instances, or raise."""
        match request:
            case requests.Start():
                self._confine_start(request)
            case requests.Lookup():
                number = self._tables.number_of(self._prefix + request.id)
                if number is None or not self._owns(number):
                    raise NotFound(f"there is no instance {request.id!r}")
                request.id = self._prefix + request.id
            case requests.ListInstances():
                if request.tags.get(TAG, self._name) != self._name:
                    request.statuses = []  # it asks for another's, so none matches
                request.tags = {**request.tags, TAG: self._name}
            case requests.ReadResults():
                request.refs = list(takewhile(lambda ref: self._owns(ref.number), request.refs))
            case actor_requests.Messaging():
                self._check_classes(call.actor for call in request.calls)
                request.key = request.key and self._prefix + request.key
            case actor_requests.AwaitAnswer():
                self._check_classes(actor for actor, _ in request.actors)
                request.key = self._prefix + request.key if request.is_kept else request.key
            case actor_requests.ReadActor():
                self._check_classes([request.call.actor])
            case actor_requests.ReadActorStream():
                self._check_classes([request.actor])
            case requests.PeekOutcome() if self._tables.record(request.number) is None:
                pass  # it ends a wait for an actor, and only one of its own connection
            case requests.Addressed():
                if not self._owns(request.number):
                    raise describe.purged()
            case _:
                raise not_granted("caller", request)

    def receipt(self, given: bytes) -> bytes:
        """Its own kind of receipt, so that it cannot be given an answer stored for another."""
        return blake2b(self._prefix.encode() + given, digest_size=wire.RECEIPT_BYTES).digest()

    def shown(self, answer: object) -> object:
        """The answer, with ids as the caller knows them."""
        if isinstance(answer, requests.InfoPage):
            infos = [self._local(info) for info in answer.infos if self._is_marked(info)]
            return replace(answer, infos=infos)
        return self._local(answer) if isinstance(answer, Info) else answer

    def _confine_start(self, request: requests.Start) -> None:
        for new in request.instances:
            if new.workflow not in self._workflows:
                raise Refused(
                    f"the key {self._name!r} may not start workflow {new.workflow!r}; "
                    f"it may start {', '.join(map(repr, self._workflows)) or 'none'}"
                )
            new.id = check_name(self._prefix + new.id, "the id, with the key's name before it,")
            number = self._tables.number_of(new.id)
            if number is not None and not self._owns(number):
                raise AlreadyExists(f"the id {new.id!r} is reserved; choose another")
        request.tags = labels.check_tags({**request.tags, TAG: self._name})

    def _check_classes(self, names: Iterable[str]) -> None:
        """All who may use a class share its actors. Only the keys of messages are their own."""
        for name in set(names).difference(self._workflows):
            raise Refused(
                f"the key {self._name!r} may not use actor class {name!r}; "
                f"it may use {', '.join(map(repr, self._workflows)) or 'none'}"
            )

    def _owns(self, number: int) -> bool:
        record = self._tables.record(number)
        return record is not None and self._is_marked(record)

    def _is_marked(self, instance: Record | Info) -> bool:
        return instance.id.startswith(self._prefix) and instance.tags.get(TAG) == self._name

    def _local(self, info: Info) -> Info:
        return replace(info, id=info.id.removeprefix(self._prefix))
