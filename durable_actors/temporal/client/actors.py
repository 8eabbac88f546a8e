"""Asking, telling, showing and steering actors, as calls of Temporal's client.

A message is a signal, so it is durable with no worker, and Temporal's limits on updates do not
apply. Whoever waits for its outcome then queries for that.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from temporalio import client as sdk

from durable_actors.model import actor_requests as asked
from durable_actors.model import errors
from durable_actors.model.actor_requests import NOBODY, MethodResult
from durable_actors.model.actors.changes import Address, MethodCall, actor_label
from durable_actors.model.actors.info import ActorInfo, ActorStatus
from durable_actors.model.limits import check_size
from durable_actors.model.requests import StreamPage
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.client.chains import POLL, Chains, if_not_found
from durable_actors.temporal.client.entities import Entities, NoEntity, NoWorker
from durable_actors.temporal.client.listing import quoted
from durable_actors.temporal.contents import checked
from durable_actors.temporal.headroom import Addition, Headroom
from durable_actors.temporal.mail import Item, Message, MethodOutcome
from durable_actors.workflow.registry import Registry

T = TypeVar("T")

#: The seconds between queries grow from the first to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
_AT_ONCE = 20


class _Cursor(str):
    """Where the next page of actors starts. It never leaves this process, so it holds their ids."""

    ids: list[str]


class TemporalActors:
    def __init__(
        self, client: sdk.Client, task_queue: str, registry: Registry, size: int, headroom: Headroom
    ) -> None:
        self._client, self._task_queue, self._registry = client, task_queue, registry
        self._size, self._headroom, self._chains = size, headroom, Chains(client)
        self._entities = Entities(client, task_queue)
        #: The latest send to each actor that is under way. A caller that has stopped waiting for
        #: one still expects it to come before the next.
        self._sending: dict[Address, asyncio.Future[None]] = {}
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            asked.AskActor: self._ask,
            asked.AwaitAnswer: self._await_answer,
            asked.TellActors: self._tell,
            asked.ReadActor: self._read,
            asked.ReadActorStream: self._stream,
            asked.DescribeActor: lambda request: self._describe((request.actor, request.id)),
            asked.ListActors: self._list,
            asked.ListMessages: lambda r: self._show(r, mail.MESSAGES, asked.MessagePage),
            asked.ListRows: lambda r: self._show(r, mail.ROWS, asked.RowPage),
            asked.RedriveMessages: lambda request: self._each_failed(request, "redrive"),
            asked.DiscardMessages: lambda request: self._each_failed(request, "discard"),
            asked.ResumeActor: lambda request: self._steer(request, "resume"),
            asked.DeleteActor: self._delete,
            asked.TerminateMethod: self._terminate,
        }

    async def flush(self, timeout: float) -> None:
        """Wait for the messages that are under way to arrive."""
        if self._sending:
            await asyncio.wait(self._sending.values(), timeout=timeout)

    # Messages.

    def _message(self, call: MethodCall, homes: dict[str, str] | None) -> Message:
        """Raise if it cannot be run, as far as this process knows."""
        message = Message(call, uuid.uuid4().hex, home=(homes or {}).get(call.name, ""))
        mail.check_value(call.arguments, what := f"the call of method {call.name!r}")
        check_size(call.arguments, self._size, what)
        if self._registry.actors:
            message.call = replace(call, arguments=checked(self._registry, message)[1])
        return message

    async def _ask(self, request: asked.AskActor) -> MethodResult:
        if request.is_atomic:
            raise limits.unsupported("atomic()")
        message = self._message(request.calls[0], request.homes)
        method = self._registry.methods.get(message.call.name)
        if method is not None and method.is_readonly:  # it was called by its name
            return await self._read_only(message)
        message.is_ask, message.key = True, request.key
        await self._send({message.address: [message]})
        return MethodResult(wait=NOBODY, key=message.id)

    async def _tell(self, request: asked.TellActors) -> None:
        batches: dict[Address, list[Item]] = {}
        for call in request.calls:
            message = self._message(call, request.homes)
            message.key, message.delay = request.key, request.delay
            batches.setdefault(message.address, []).append(message)
        await self._send(batches)

    async def _send(self, batches: dict[Address, list[Item]]) -> None:
        """Temporal signals one workflow at a time, so every refusal is looked for beforehand."""
        sizes = {address: mail.size_of(items) for address, items in batches.items()}
        for address, size in sizes.items():
            if size > payloads.MAX_VALUE_BYTES:
                raise errors.BadValue(
                    f"the messages for {actor_label(address)} take {size:,} bytes together, and "
                    f"Temporal takes {payloads.MAX_VALUE_BYTES:,} at once; send fewer at a time"
                )
        async with self._in_order(list(batches)):
            for address, size in sizes.items():
                addition = Addition(mail.entity_id(address), size, limits.FOR_MESSAGES)
                if excess := await self._headroom.reserve(addition):
                    raise mail.full(address, excess)
            for count, (address, items) in enumerate(batches.items()):
                with _partly_told(list(batches), count) if len(batches) > 1 else _NOTHING:
                    await self._entities.open(address, items)

    @contextlib.asynccontextmanager
    async def _in_order(self, addresses: list[Address]) -> AsyncIterator[None]:
        earlier = {self._sending[each] for each in addresses if each in self._sending}
        sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sending |= dict.fromkeys(addresses, sent)
        try:
            if earlier:
                await asyncio.wait(earlier)
            yield
        finally:
            sent.set_result(None)
            for address in addresses:
                if self._sending.get(address) is sent:
                    del self._sending[address]

    async def _await_answer(self, request: asked.AwaitAnswer) -> MethodResult:
        address = request.actors[0]
        for pause in _pauses():
            with contextlib.suppress(NoWorker):
                found = await self._entities.progress(address, request.key, request.is_kept)
                if found.outcome is not None:
                    return _result_of(found.outcome)
                is_slow = pause == _LONGEST_PAUSE
                if reason := found.reason or (is_slow and await self._reason_of(found.running)):
                    raise errors.Blocked(
                        f"{actor_label(address)} is blocked, and the message waits for it: {reason}"
                    )
            await asyncio.sleep(pause)
        raise AssertionError

    async def _reason_of(self, instance_id: str | None) -> str:
        """Why the run of an async method is blocked, if it is."""
        with contextlib.suppress(errors.NotFound):
            if instance_id is not None:
                return await self._chains.block_reason(await self._chains.run(instance_id))
        return ""

    async def _read(self, request: asked.ReadActor) -> MethodResult:
        return await self._read_only(self._message(request.call, request.homes))

    async def _read_only(self, message: Message) -> MethodResult:
        message.is_ask = message.is_readonly = True
        while True:
            try:
                outcome = await self._entities.query(
                    message.address, mail.READ, message, MethodOutcome
                )
                return _result_of(outcome)
            except NoEntity:  # only a worker is sure to have the class
                await self._entities.open(message.address)
            except NoWorker:
                await asyncio.sleep(POLL)

    async def _stream(self, request: asked.ReadActorStream) -> StreamPage:
        address, place = (request.actor, request.id), (request.name, request.start)
        while True:
            with contextlib.suppress(NoEntity, NoWorker):
                page = await self._entities.query(address, mail.STREAM, place, StreamPage)
                if page.values or page.first is not None:
                    return page
            await asyncio.sleep(2 * POLL)

    # Views.

    async def _query(self, address: Address, name: str, given: object, kind: type[T]) -> T:
        try:
            return await self._entities.query(address, name, given, kind)
        except NoEntity:
            raise mail.missing(address) from None
        except NoWorker as error:
            raise errors.Unreachable(str(error)) from None

    async def _show(self, request: asked.AboutActor[T], name: str, kind: type[T]) -> T:
        return await self._query((request.actor, request.id), name, request, kind)

    async def _describe(self, address: Address) -> ActorInfo:
        info = await self._query(address, mail.DESCRIBE, None, ActorInfo)
        if reason := await self._reason_of(info.instance_id):
            return replace(info, status=ActorStatus.BLOCKED, reason=reason)
        return info

    async def _list(self, request: asked.ListActors) -> asked.ActorPage:
        """Temporal does not list in the order of ids, so the first page reads all of those."""
        if isinstance(request.start, _Cursor):
            ids = request.start.ids
        else:
            head = mail.entity_id((request.actor, ""))
            runs = self._client.list_workflows(
                f"TaskQueue = {quoted(self._task_queue)} AND ExecutionStatus = 'Running' "
                f"AND WorkflowId STARTS_WITH {quoted(head + request.prefix)}"
            )
            # Some of Temporal's stores ignore case.
            found = {run.id async for run in runs if run.id.startswith(head + request.prefix)}
            ids = sorted(each.removeprefix(head) for each in found)

        async def describe(id: str) -> ActorInfo | None:
            with contextlib.suppress(errors.NotFound):  # it only keeps keys or answers
                return await self._describe((request.actor, id))
            return None

        infos = await asyncio.gather(*map(describe, ids[:_AT_ONCE]))
        cursor = _Cursor()
        cursor.ids = ids[_AT_ONCE:]
        return asked.ActorPage([*filter(None, infos)], cursor if cursor.ids else None)

    # Steering.

    async def _each_failed(self, request: asked.AboutFailed, kind: Any) -> asked.FailedPage:
        number = request.first if request.is_by_number else None
        try:
            answer = await self._order((request.actor, request.id), kind, number)
        except NoEntity:
            if kind == "discard" and number is None:
                return asked.FailedPage(0, None, 0)
            raise mail.missing((request.actor, request.id)) from None
        return msgspec.msgpack.decode(answer, type=asked.FailedPage)

    async def _delete(self, request: asked.DeleteActor) -> asked.Deleted:
        await self._steer(request, "delete")
        return asked.Deleted(cannot_purge=True)

    async def _steer(self, request: asked.AboutActor[Any], kind: Any) -> None:
        try:
            await self._order((request.actor, request.id), kind)
        except NoEntity:
            raise mail.missing((request.actor, request.id)) from None

    async def _order(
        self, address: Address, kind: Any, number: int | None = None, *first: Item
    ) -> bytes:
        """Nothing is sent unless a worker is there to carry it out."""
        order = mail.Order(uuid.uuid4().hex, kind, number)
        try:
            await self._entities.query(
                address, mail.PROGRESS, (order.id, False), mail.MessageProgress
            )
        except NoWorker as error:
            raise errors.Unreachable(str(error)) from None
        async with self._in_order([address]):
            await self._entities.open(address, [*first, order])
        for pause in _pauses():
            with contextlib.suppress(NoWorker):
                if outcome := (await self._entities.progress(address, order.id, False)).outcome:
                    return _result_of(replace(outcome, is_refusal=True)).value
            await asyncio.sleep(pause)
        raise AssertionError

    async def _terminate(self, request: asked.TerminateMethod) -> None:
        address = request.actor, request.id
        if (instance_id := (await self._describe(address)).instance_id) is None:
            return
        with if_not_found(None):  # it has closed since, and so has reported
            await self._client.get_workflow_handle(instance_id).terminate(reason=request.reason)
            # The actor would find that out by itself, but maybe only at its next look.
            with contextlib.suppress(NoEntity, errors.NotFound):
                ended = mail.terminated(instance_id, request.reason)
                await self._order(address, "resume", None, ended)


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _partly_told(addresses: list[Address], count: int) -> Iterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:  # only a close of the engine cancels
        is_refusal = isinstance(error, errors.Refused)
        raise (errors.Refused if is_refusal else errors.Unreachable)(
            f"{str(error) or 'the engine was closed'}. Temporal cannot take a message back, so "
            f"the first {count:,} of the {len(addresses):,} actors have theirs: those before "
            f"{actor_label(addresses[count])}{'' if is_refusal else ', and perhaps that one'}"
        ) from None


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _result_of(outcome: MethodOutcome) -> MethodResult:
    if (failure := outcome.failure) is not None and outcome.is_refusal:
        raise errors.BY_NAME.get(failure.type, errors.Refused)(failure.message)
    return MethodResult(outcome.value, failure)
