"""Signals, queries, updates and streams, as calls of Temporal's client."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import client as sdk
from temporalio import exceptions
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import errors, requests
from durable_actors.model.limits import check_size
from durable_actors.model.requests import HandlerResult
from durable_actors.temporal import limits, payloads
from durable_actors.temporal.client import leftovers
from durable_actors.temporal.client.chains import CLOSED, POLL, Chains, Run, Stage, is_task_failing
from durable_actors.temporal.headroom import Addition, Headroom
from durable_actors.temporal.payloads import Declined, Keys

#: How long a message waits for an earlier update to be accepted, which takes a worker.
_ORDER_TIMEOUT = 2.0
#: As many as an `Engine` lets an instance have unread.
_MOST_AT_ONCE = 100_000
#: How the server refuses a signal for a run that has had too many.
SIGNAL_LIMIT = "limit for signal events"
#: The server cannot say that an update has not ended, so it gets this long to say that it has.
_LOOK = 0.5


class Messages:
    def __init__(self, client: sdk.Client, size: int, headroom: Headroom) -> None:
        self._headroom = headroom
        self._client, self._chains, self._size = client, Chains(client), size
        #: Updates that no worker has accepted yet, by the instance's number and in their order.
        #: A caller that does not wait for an update's result still expects it to come first.
        self._unaccepted: dict[int, dict[asyncio.Future[None], str]] = {}
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            requests.Send: self.send,
            requests.SendMany: self._send_many,
            requests.AskQuery: self._query,
            requests.AskUpdate: self._update,
            requests.AwaitUpdate: self._await_update,
            requests.ReadStream: self._stream,
        }

    async def flush(self, timeout: float) -> None:
        """Wait for the updates that are under way to be accepted."""
        if updates := [each for some in self._unaccepted.values() for each in some]:
            await asyncio.wait(updates, timeout=timeout)

    async def _follow_updates(self, number: int) -> None:
        if earlier := self._unaccepted.get(number):
            await asyncio.wait([next(reversed(earlier))], timeout=_ORDER_TIMEOUT)

    async def _kept(self, number: int, key: str) -> HandlerResult | None:
        _, answer = await self._ask(number, payloads.KEYS, payloads.write(key))
        return payloads.read(answer, Keys).updates.get(key)

    async def _ask(self, number: int, name: str, argument: RawValue) -> tuple[Run, RawValue]:
        """Query the instance until a run is able to answer."""
        while True:
            run = await self._chains.current(number)
            answer = await self._chains.ask(run, name, argument)
            if payloads.declined(answer) != Declined():
                return run, answer
            if run.status in CLOSED:
                raise errors.Blocked(f"instance {run.id!r} cannot be replayed to answer a query")
            await asyncio.sleep(POLL)

    async def send(self, request: requests.Send) -> None:
        signal = request.signal
        check_size(signal.value, self._size, f"the value of signal {signal.name!r}")
        await self._send(request, signal.name, payloads.wrap(signal.value))

    async def _send_many(self, request: requests.SendMany) -> None:
        """They go as one of Temporal's signals, so it takes all of them or none."""
        name, count = request.name, len(request.values)
        for value in request.values:
            check_size(value, self._size, f"the value of signal {name!r}")
        if count > _MOST_AT_ONCE:
            raise errors.Refused(f"send_many takes at most {_MOST_AT_ONCE:,} values, not {count:,}")
        values = payloads.wrap_many(request.values)
        if count > 1 and (size := len(values.payload.data)) > payloads.MAX_VALUE_BYTES:
            raise errors.BadValue(
                f"the {count:,} values of signal {name!r} take {size:,} bytes together, and "
                f"Temporal takes {payloads.MAX_VALUE_BYTES:,} at once; send fewer at a time"
            )
        await self._send(request, name, values)

    async def _send(
        self, request: requests.Send | requests.SendMany, name: str, value: RawValue
    ) -> None:
        key = request.key
        args = [value, *([] if key is None else [payloads.write(key)])]

        async def send(run: Run) -> bool:
            await self._signal(run, f"signal {name!r}", name, args)
            return True

        await self._follow_updates(request.number)
        try:
            if not await self._chains.on_open(request.number, send):
                raise _closed(await self._chains.current(request.number), "signals")
        except (errors.InstanceClosed, errors.Refused):
            # A repeat is no new signal, so nothing refuses it.
            run = await self._chains.current(request.number)
            keys = () if key is None else (await leftovers.told(self._client, run)).keys
            if not keys or payloads.key_text(args[1]) not in keys:
                raise

    async def _signal(self, run: Run, what: str, name: str, args: list[RawValue]) -> None:
        await self._make_room(run, what, args)
        try:
            await self._chains.handle(run).signal(name, args=args)
        except RPCError as error:
            if SIGNAL_LIMIT in error.message:
                raise limits.too_many_signals(run.id) from None
            raise

    async def _make_room(self, run: Run, what: str, args: list[RawValue]) -> None:
        addition = Addition(run.id, payloads.size(*args), limits.FOR_MESSAGES)
        if excess := await self._headroom.reserve(addition, run):
            raise limits.no_room(run.id, what, excess)

    async def _query(self, request: requests.AskQuery) -> HandlerResult:
        check_size(request.arguments, self._size, f"query {request.name!r}")
        arguments = payloads.wrap(request.arguments)
        await self._follow_updates(request.number)
        _, answer = await self._ask(request.number, request.name, arguments)
        declined = payloads.declined(answer)
        return (declined and _result_of(declined)) or HandlerResult(payloads.unwrap(answer))

    async def _update(self, request: requests.AskUpdate) -> HandlerResult:
        check_size(request.arguments, self._size, f"update {request.name!r}")
        queue = self._unaccepted.setdefault(request.number, {})
        earlier = next(reversed(queue), None)
        accepted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queue[accepted] = request.key

        def make_way() -> None:
            if not accepted.done():
                accepted.set_result(None)
                del queue[accepted]
                if not queue:
                    del self._unaccepted[request.number]

        try:
            await self._refuse_if_blocked(request.number)
            while earlier and not (await asyncio.wait([earlier], timeout=_ORDER_TIMEOUT))[0]:
                await self._refuse_if_blocked(request.number)
            return await self._send_update(request, make_way)
        finally:
            make_way()

    async def _refuse_if_blocked(self, number: int) -> None:
        run = await self._chains.current(number)
        if reason := await self._chains.block_reason(run):
            raise errors.Blocked(f"instance {run.id!r} is blocked: {reason}")

    async def _send_update(
        self, request: requests.AskUpdate, on_accepted: Callable[[], None]
    ) -> HandlerResult:
        what, arguments = f"update {request.name!r}", payloads.wrap(request.arguments)
        is_large = payloads.size(arguments) > payloads.MAX_UPDATE_BYTES
        args = [payloads.wrap(payloads.digest(request.arguments)) if is_large else arguments]
        caller = payloads.write(uuid.uuid4().hex)
        if request.is_kept:
            args += [payloads.write(request.key), caller]
        prepared: set[str] = set()

        async def update(run: Run) -> HandlerResult | None:
            if run.run_id not in prepared:
                try:
                    if is_large:
                        await self._signal(run, what, payloads.ARGUMENTS, [arguments])
                    else:
                        await self._make_room(run, what, args)
                except errors.Refused:
                    if request.is_kept and (kept := await self._kept(request.number, request.key)):
                        return kept
                    raise
                prepared.add(run.run_id)
            for update_id in payloads.update_ids(request.key):
                ending = await self._try_update(run, request.name, args, update_id, on_accepted)
                if ending.caller in ("", payloads.key_text(caller)):
                    break
            return _result_of(ending)

        while (result := await self._chains.on_open(request.number, update)) is None:
            if (run := await self._chains.current(request.number)).status in CLOSED:
                if request.is_kept and (kept := await self._kept(request.number, request.key)):
                    return kept
                raise _closed(run, "updates")
            await asyncio.sleep(POLL)
        return result

    async def _try_update(
        self,
        run: Run,
        name: str,
        args: list[RawValue],
        update_id: str,
        on_accepted: Callable[[], None],
    ) -> Declined:
        try:
            handle = await self._chains.handle(run).start_update(
                name,
                args=args,
                id=update_id,
                result_type=RawValue,
                wait_for_stage=sdk.WorkflowUpdateStage.ACCEPTED,
            )
        except RPCError as error:
            if not is_task_failing(error):
                raise
            # The server may hold the update already, for fixed code to handle.
            await asyncio.sleep(10 * POLL)
            return Declined()
        ending = asyncio.create_task(_ending(handle.result()))
        try:
            # One that is to be sent again has its answer at once, and keeps its turn.
            if not (await asyncio.wait([ending], timeout=POLL / 10))[0]:
                on_accepted()
            return await ending
        finally:
            ending.cancel()

    async def _await_update(self, request: requests.AwaitUpdate) -> HandlerResult:
        try:
            return await asyncio.wait_for(
                self._ending_of(request), None if request.waits else _LOOK
            )
        except TimeoutError:
            return HandlerResult(ending="running")

    async def _ending_of(self, request: requests.AwaitUpdate) -> HandlerResult:
        queue = self._unaccepted.get(request.number, {})
        if ours := [each for each, key in queue.items() if key == request.key]:
            await asyncio.wait(ours)
        run = await self._chains.current(request.number)
        try:
            for update_id in payloads.update_ids(request.key):
                update = self._chains.handle(run).get_update_handle(update_id, result_type=RawValue)
                if not (ending := await _ending(update.result())).caller:
                    break
            result = _result_of(ending)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            result = await self._kept(request.number, request.key)
        if result is None:
            key = request.key
            raise errors.NotFound(
                f"instance {run.id!r} has accepted no update with the key {key!r}"
            )
        return result

    async def _stream(self, request: requests.ReadStream) -> requests.StreamPage:
        place = payloads.write((request.name, request.start))
        while True:
            run, answer = await self._ask(request.number, payloads.STREAM, place)
            values = payloads.read(answer, list[bytes])
            if values or run.status in CLOSED:
                return requests.StreamPage(values, is_last=not values)
            await asyncio.sleep(2 * POLL)


async def _ending(update: Awaitable[RawValue]) -> Declined:
    try:
        return Declined(HandlerResult(payloads.unwrap(await update)))
    except sdk.WorkflowUpdateFailedError as error:
        cause = error.cause
        if isinstance(cause, exceptions.ApplicationError) and cause.type == payloads.DECLINED:
            return payloads.detail(cause.details[0], Declined)
        if getattr(cause, "type", None) == "AcceptedUpdateCompletedWorkflow":
            return Declined(HandlerResult(ending="cut off"))
        return Declined(HandlerResult(failure=payloads.failure_of(cause)[0]))


def _result_of(declined: Declined) -> HandlerResult | None:
    if (rejected := declined.rejected) is not None:
        raise errors.BY_NAME.get(rejected.error, errors.Refused)(rejected.message)
    return declined.answer


def _closed(run: Run, what: str) -> errors.InstanceClosed:
    status = CLOSED[run.status or Stage.COMPLETED]
    return errors.InstanceClosed(f"instance {run.id!r} is {status}, so it takes no {what}")
