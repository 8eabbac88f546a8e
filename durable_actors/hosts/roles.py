"""The roles of keys. Each request says which may make it; a `caller` is also confined.

A caller's ids are stored as `NAME/ID`, so that no id which it can spell is another's. What it
starts is also tagged with its name, as an operator may choose any id. An instance without both
marks is answered for exactly as one that does not exist.

Actors are shared by all who may use their class. Only the keys of messages are a caller's own.
"""

from __future__ import annotations

import hmac
from collections.abc import Iterable
from hashlib import blake2b
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from durable_actors.model import actor_requests, labels, requests, wire
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.errors import STORE_CONTENTS, AlreadyExists, NotFound, Refused
from durable_actors.model.info import Info
from durable_actors.model.limits import check_name
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.actors.classes import check_class_name
from durable_actors.workflow.registry import Registry

ROLES = ("worker", "operator", "reader", "caller")
TAG = labels.CALLER_TAG
#: No name or key of a user holds a control character, so this keeps theirs apart from ours.
_SEPARATOR = "\t"
_CLASS = f"actor{_SEPARATOR}"


class Grants(NamedTuple):
    """What a caller may use. Its key keeps both kinds of names in one list, as its scope."""

    workflows: tuple[str, ...]
    actors: tuple[str, ...]

    @classmethod
    def of(cls, scope: tuple[str, ...]) -> Grants:
        actors = tuple(name.removeprefix(_CLASS) for name in scope if name.startswith(_CLASS))
        return cls(tuple(name for name in scope if not name.startswith(_CLASS)), actors)

    def scope(self) -> list[str]:
        workflows = [check_name(name, "the workflow's name") for name in self.workflows]
        return workflows + [_CLASS + check_class_name(name) for name in self.actors]


def as_read(
    request: requests.Request[Any], registry: Registry, role: str | None, ticket: bytes
) -> requests.Request[Any]:
    """A client that lacks a class cannot know that a method is read-only, so the engine looks."""
    if type(request) is not actor_requests.AskActor or request.is_atomic:
        return request
    call = request.calls[0]
    method = registry.method(call) if role == "reader" else registry.methods.get(call.name)
    if method is not None and method.is_readonly:
        return actor_requests.ReadActor(NOBODY, ticket, call, request.headers, request.homes)
    if role == "reader":
        raise Refused(f"a key with the role 'reader' may not ask {method}, as it is not read-only")
    return request


def not_granted(role: str | None, request: requests.Request[Any]) -> Refused:
    return Refused(f"a key with the role {role!r} may not do this ({type(request).__name__})")


def without_contents(answer: object) -> object:
    """A caller hears that the store is full, but not whose instances fill it."""
    if isinstance(answer, requests.Rejection) and answer.error == "StoreFull":
        cause, found, _ = answer.message.partition(STORE_CONTENTS)
        return replace(answer, message=f"{cause}Its operator must make room.") if found else answer
    return answer


class Caller:
    def __init__(
        self, name: str, scope: tuple[str, ...], tables: Tables[Any], secret: bytes
    ) -> None:
        self._name, self._prefix = name, f"{name}/"
        self._workflows, self._classes = Grants.of(scope)
        self._tables, self._secret = tables, secret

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
                request.key = None if request.key is None else self._own(request.key)
            case actor_requests.AwaitAnswer():
                self._check_classes(actor for actor, _ in request.actors)
                request.key = (self._own if request.is_kept else self._unsigned)(request.key)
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
        if isinstance(answer, actor_requests.MethodResult) and answer.key is not None:
            return replace(answer, key=self._signed(answer.key))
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
        for name in set(names).difference(self._classes):
            raise Refused(
                f"the key {self._name!r} may not use actor class {name!r}; "
                f"it may use {', '.join(map(repr, self._classes)) or 'none'}"
            )

    def _own(self, key: str) -> str:
        """Not even an operator can spell this, and so use it up or leave an outcome under it."""
        return f"{self._name}{_SEPARATOR}{key}"

    def _signed(self, key: str) -> str:
        """The engine makes up keys for all clients alike, and they are no secrets."""
        return f"{key}.{hmac.new(self._secret, self._own(key).encode(), 'sha256').hexdigest()[:32]}"

    def _unsigned(self, signed: str) -> str:
        key = signed.rpartition(".")[0]
        if not hmac.compare_digest(self._signed(key).encode(), signed.encode()):
            raise NotFound(f"the key {self._name!r} has sent no such message")
        return key

    def _owns(self, number: int) -> bool:
        record = self._tables.record(number)
        return record is not None and self._is_marked(record)

    def _is_marked(self, instance: Record | Info) -> bool:
        return instance.id.startswith(self._prefix) and instance.tags.get(TAG) == self._name

    def _local(self, info: Info) -> Info:
        return replace(info, id=info.id.removeprefix(self._prefix))
