"""The operations on actors, which engines and clients have in common, and the handle of one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from durable_actors.client.arguments import ticket
from durable_actors.client.channels import BaseChannel, Exchange
from durable_actors.client.faces import (
    AsyncFace,
    Exchanges,
    Paging,
    R,
    SyncFace,
    ask,
    operation,
    paged_operation,
)
from durable_actors.client.handles import follow_stream
from durable_actors.model import actor_requests as asked
from durable_actors.model.actor_requests import NOBODY, MethodResult
from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.actors.info import ActorInfo, MessageInfo
from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.failures.failure import ActorFailed
from durable_actors.model.labels import ACTOR_TAG
from durable_actors.model.limits import (
    MAX_NAME_BYTES,
    Duration,
    check_count,
    check_name,
    optional_seconds,
    storable,
)
from durable_actors.model.options import choice
from durable_actors.model.payloads import encoding
from durable_actors.model.requests import MAX_REASON, ListInstances, PurgeMatching
from durable_actors.model.values import ANY
from durable_actors.workflow.actors import row_keys
from durable_actors.workflow.actors.classes import (
    Actor,
    ActorType,
    NamedActor,
    address_of,
    check_class_name,
    type_of,
)
from durable_actors.workflow.actors.methods import method_of
from durable_actors.workflow.actors.tables import exactly
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine import check_atomic, discard, method_call
from durable_actors.workflow.namesakes import home_of
from durable_actors.workflow.registry import Registry

T = TypeVar("T")

_decode_results = msgspec.msgpack.Decoder(list[bytes]).decode


def _homes(calls: Sequence[Call[Any]], registry: Registry, owner: str) -> dict[str, str] | None:
    """Checks the calls, and says where each method is from, unless that is this very registry."""
    homes = {}
    for method in {method_of(call, owner): None for call in calls}:
        if (known := registry.methods.get(method.name)) is not method:
            if clash := registry.clash(method, known):
                raise Refused(clash)
            homes[method.name] = home_of(method)
    return homes or None


def _key(key: str | None) -> str | None:
    return None if key is None else check_name(key, "the message's key")


def _result_of(call: Call[Any], registry: Registry, data: bytes) -> Any:
    method: Definition = call.definition
    if method.is_named:
        method = registry.methods.get(method.name, method)
    return method.result.unpack(data, "the result")


def _shown(info: ActorInfo, known: ActorType | None) -> ActorInfo:
    readable = {
        name: data for name, data in info.packed_state.items() if not encoding.is_encoded(data)
    }
    if known is None or (readable and info.version != known.version):
        return replace(info, state={name: ANY.unpack(data) for name, data in readable.items()})
    return replace(info, state=known.shown(readable if info.packed_state else known.defaults))


class ActorOperations:
    _channel: Any

    @operation
    def ask(
        self, call: Call[R], key: str | None = None, timeout: Duration | None = None
    ) -> Exchanges[R]:
        """Have an actor run a method, and return its result once that is durable.

        A repeated `key` gives the first outcome. Raises `ActorFailed` or `Blocked`, or
        `TimeoutError` if this wait runs out, which does not take the message back.
        """
        registry, method = self._channel.registry, method_of(call, "ask")
        is_own = registry.methods.get(method.name) is method
        homes = None if is_own else _homes([call], registry, "ask")
        limit = optional_seconds(timeout, "the timeout")
        request: asked.ReadActor | asked.AskActor
        if method.is_readonly:
            request = asked.ReadActor(NOBODY, ticket(), method_call(call), None, homes)
        else:
            request = asked.AskActor([method_call(call)], _key(key), None, homes)
        data = yield from _outcome(request, limit, self._channel.ticks)
        try:
            result: R = _result_of(call, registry, data)
        except BadValue as error:
            if key is None:
                raise
            raise BadValue(f"{error} Or the key {key!r} was first used for another call.") from None
        return result

    @operation
    def atomic(
        self, *calls: Call[R], key: str | None = None, timeout: Duration | None = None
    ) -> Exchanges[list[R]]:
        """Run `def` methods of any actors in one commit, and return all their results.

        If one raises, this raises `ActorFailed` and nothing has changed.
        """
        discard(calls)
        if not calls:
            raise BadValue("atomic got no calls")
        registry = self._channel.registry
        homes, limit = _homes(calls, registry, "atomic"), optional_seconds(timeout, "the timeout")
        for call in calls:
            check_atomic(method_of(call, "atomic"))
        request = asked.AskActor([*map(method_call, calls)], _key(key), None, homes, True)
        results = _decode_results((yield from _outcome(request, limit, self._channel.ticks)))
        if len(results) != len(calls):
            raise BadValue(f"the key {key!r} was used for an atomic of {len(results)} calls")
        return [_result_of(call, registry, data) for call, data in zip(calls, results, strict=True)]

    @operation
    def tell(
        self, call: Call[Any], key: str | None = None, delay: Duration | None = None
    ) -> Exchanges[None]:
        """Send an actor a message, and return once that is durable. A repeated `key` is ignored."""
        homes = _homes([call], self._channel.registry, "tell")
        length = optional_seconds(delay, "the delay") or 0.0
        yield from ask(asked.TellActors([method_call(call)], _key(key), None, homes, length))

    @operation
    def tell_many(self, calls: Iterable[Call[Any]]) -> Exchanges[None]:
        """Send all of these messages in one commit, in order, or none."""
        if isinstance(calls, Call):
            calls.used = True
            raise TypeError("tell_many takes a list of calls; use tell for one")
        if listed := list(calls):
            try:
                homes = _homes(listed, self._channel.registry, "tell_many")
            except (TypeError, Refused):
                discard(listed)
                raise
            yield from ask(asked.TellActors([*map(method_call, listed)], None, None, homes))

    @paged_operation
    def actors(self, actor: type[Actor] | NamedActor | str, prefix: str = "") -> Paging[ActorInfo]:
        """The actors of a class whose ids begin with `prefix`, in the order of their ids."""
        if isinstance(actor, str | NamedActor):
            name = check_class_name(actor if isinstance(actor, str) else actor.name)
            known = self._channel.registry.actors.get(name)
        else:
            known = type_of(actor)
            name = known.name
        request = asked.ListActors(name, prefix and check_name(prefix, "the prefix"))
        while True:
            page = yield from ask(request)
            yield [_shown(info, known) for info in page.infos]
            if page.next is None:
                return
            request = replace(request, start=page.next)


def _outcome(
    request: asked.AskActor | asked.ReadActor, limit: float | None, ticks: Callable[[], float]
) -> Exchanges[bytes]:
    ends = None if limit is None else ticks() + limit
    result: MethodResult | None = yield Exchange(request, limit)
    key = None
    while result is not None and result.wait is not None and isinstance(request, asked.AskActor):
        key = key or request.key or result.key
        assert key is not None
        actors = list(dict.fromkeys((call.actor, call.id) for call in request.calls))
        is_kept = request.key is not None
        wait = asked.AwaitAnswer(result.wait, ticket(), actors, key, is_kept, request.is_atomic)
        result = yield Exchange(wait, ends and max(ends - ticks(), 0))
    if result is not None and result.failure is None:
        return result.value
    call = request.call if isinstance(request, asked.ReadActor) else request.calls[0]
    subject = f"method {call.method!r} of {actor_label((call.actor, call.id))}"
    if isinstance(request, asked.AskActor) and request.is_atomic:
        subject = f"the atomic of {len(request.calls):,} calls"
    if result is None or result.failure is None:
        raise TimeoutError(f"{subject} has not ended yet, and may still take effect")
    raise ActorFailed(subject, result.failure)


def each_failed(request: asked.AboutFailed) -> Exchanges[int]:
    """Redrive or discard failed messages a page at a time, and count them."""
    count, refusal = 0, ""
    while True:
        progress = yield from ask(request)
        count, refusal = count + progress.count, refusal or progress.refusal
        if progress.next is None:
            break
        request = replace(request, first=progress.next, last=progress.last)
    if refusal and not count:
        raise Refused(refusal)
    return count


def deletion(request: asked.DeleteActor) -> Exchanges[None]:
    deleted = yield from ask(request)
    if last := deleted.last_failed:
        yield from each_failed(
            asked.DiscardMessages(request.actor, request.id, last=last, seen=request.seen)
        )
    tag = f"{request.actor}/{request.id}"
    if not deleted.cannot_purge and len(tag.encode()) <= MAX_NAME_BYTES:
        matching = ListInstances(tags={ACTOR_TAG: tag})
        while (start := (yield from ask(PurgeMatching(matching))).next) is not None:
            matching = replace(matching, start=start)


class ActorHandleOperations:
    def __init__(self, channel: BaseChannel, actor: Actor) -> None:
        self._channel: Any = channel
        self._address: Address = address_of(actor, "actor")
        self._type: ActorType | None = actor._type or channel.registry.actors.get(self._address[0])
        #: When each failed message that it has shown had failed. A restore gives numbers out again.
        self._failed_at: dict[int | None, datetime | None] = {}

    def _note(self, messages: list[MessageInfo]) -> None:
        self._failed_at.update((each.number, each.time) for each in messages)

    @property
    def id(self) -> str:
        """The actor's id."""
        return self._address[1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._address[0]} {self.id!r}>"

    @operation
    def info(self) -> Exchanges[ActorInfo]:
        """Its status, its state, and what it keeps. Raises `NotFound` if it does not exist."""
        info = yield from ask(asked.DescribeActor(*self._address))
        self._note(info.failed)
        return _shown(info, self._type)

    @paged_operation
    def messages(self, kind: str = "inbox") -> Paging[MessageInfo]:
        """Its messages of one `kind`: `"inbox"`, `"delayed"` (alarms too) or `"failed"`."""
        word: Any = choice(kind, "the kind of messages", ("inbox", "delayed", "failed"))
        request = asked.ListMessages(*self._address, word)
        while True:
            page = yield from ask(request)
            self._note(page.messages)
            yield page.messages
            if page.next is None:
                return
            request = replace(request, start=page.next)

    @paged_operation
    def rows(self, table: str, start: object = None) -> Paging[tuple[Any, Any]]:
        """The pairs in one of its tables, in the order of their keys, from `start` on."""
        first = None if start is None else row_keys.encode(start)
        request = asked.ListRows(*self._address, check_name(table, "the table's name"), first)
        declared = self._type.tables.get(table) if self._type else None

        def value_of(data: bytes) -> Any:
            try:
                return exactly(declared.values, data, "a row") if declared else ANY.unpack(data)
            except BadValue:
                return ANY.unpack(data)

        while (page := (yield from ask(request))).next is not None:
            yield zip(map(row_keys.decode, page.keys), map(value_of, page.values), strict=True)
            request = replace(request, start=page.next)

    @paged_operation
    def stream(self, name: str, start: int = 0) -> Paging[Any]:
        """What its methods publish, from the offset `start` on. It waits for more, without end."""
        request = asked.ReadActorStream(NOBODY, b"", *self._address, name, start)
        yield from follow_stream(request, actor_label(self._address))

    @operation
    def redrive(self, number: int | None = None) -> Exchanges[int]:
        """Put its failed messages, or the one with this number, back in its inbox, and count them.

        Those that cannot be redriven stay. If that is all of them, it raises `Refused`.
        """
        return (yield from self._each_failed(asked.RedriveMessages(*self._address), number))

    @operation
    def discard(self, number: int | None = None) -> Exchanges[int]:
        """Delete its failed messages, or the one with this number, and count them.

        One whose method still owes undos goes only by its number.
        """
        return (yield from self._each_failed(asked.DiscardMessages(*self._address), number))

    def _each_failed(self, request: asked.AboutFailed, number: int | None) -> Exchanges[int]:
        if number is not None:
            request.first = request.last = check_count(number, "the message's number", 1)
            request.is_by_number, request.failed_at = True, self._failed_at.get(number)
        return (yield from each_failed(request))

    @operation
    def terminate(self, reason: str = "") -> Exchanges[None]:
        """End its running method at once, if it has one. That method's changes are dropped."""
        yield from ask(asked.TerminateMethod(*self._address, storable(str(reason))[:MAX_REASON]))

    @operation
    def resume(self) -> Exchanges[None]:
        """Try a blocked actor again."""
        yield from ask(asked.ResumeActor(*self._address))

    @operation
    def delete(self) -> Exchanges[None]:
        """Delete its state, rows, alarms, streams and failed messages. Others meet fresh state.

        The closed instances of its async methods are purged, since they have its state too.
        It is `Refused` while the actor runs a method or is locked.
        """
        yield from deletion(asked.DeleteActor(*self._address))


class ActorHandle(SyncFace, ActorHandleOperations):
    """One actor, by its class and id, whether or not it exists."""


class AsyncActorHandle(AsyncFace, ActorHandleOperations):
    """An `ActorHandle` whose methods are awaited."""
