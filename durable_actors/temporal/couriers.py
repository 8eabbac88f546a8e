"""The activities by which runs and entities do what only a client can. Each is safe to repeat."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio import client as sdk
from temporalio.common import RawValue
from temporalio.service import RPCError

from durable_actors.model import errors
from durable_actors.model.actors.changes import Address
from durable_actors.model.failures.failure import Failure
from durable_actors.model.requests import NewInstance, Start
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.client.chains import CLOSED, Chains, Stage
from durable_actors.temporal.client.entities import Entities, NoWorker
from durable_actors.temporal.client.starts import Starts
from durable_actors.temporal.headroom import Addition, Headroom
from durable_actors.temporal.mail import Message, MethodReport


class Couriers:
    def __init__(
        self, client: sdk.Client, task_queue: str, starts: Starts, headroom: Headroom
    ) -> None:
        self._chains, self._entities = Chains(client), Entities(client, task_queue)
        self._starts, self._headroom = starts, headroom
        self.activities: list[Callable[..., Any]] = [
            self._open,
            self._start,
            self._reserve,
            self._watch,
            self._trace,
        ]

    async def check_start(self, message: Message) -> None:
        """Raise if a workflow that a method tells is sure to be refused."""
        request = _start_of(message)
        self._starts.check(message.call.method, message.version, message.call.arguments)
        with contextlib.suppress(RPCError):
            await self._starts.check_id(request, request.instances[0])

    @activity.defn(name=mail.OPEN)
    async def _open(self, given: RawValue) -> RawValue:
        await self._entities.open(payloads.unpack(given, tuple[str, str]))
        return payloads.pack(None)

    @activity.defn(name=mail.START)
    async def _start(self, given: RawValue) -> RawValue:
        async def start(message: Message) -> Failure | None:
            try:
                await self._starts.start(_start_of(message))
            except errors.DurableError as error:
                return Failure(type(error).__name__, str(error), "")
            return None

        messages = payloads.unpack(given, list[Message])
        return payloads.pack(await asyncio.gather(*map(start, messages)))

    @activity.defn(name=mail.RESERVE)
    async def _reserve(self, given: RawValue) -> RawValue:
        instance_id, run_id, size = payloads.unpack(given, tuple[str, str | None, int])
        addition = Addition(instance_id, size, limits.FOR_RESULTS, run_id)
        return payloads.pack(await self._headroom.reserve(addition))

    @activity.defn(name=mail.WATCH)
    async def _watch(self, given: RawValue) -> RawValue:
        """How an async method has ended, if it has. One that has reported did so before that."""
        instance_id = payloads.unpack(given, str)
        with contextlib.suppress(errors.NotFound):
            run = await self._chains.run(instance_id)
            if run.status not in CLOSED:
                return payloads.pack([])
            if run.status is Stage.TERMINATED:
                reason = (await self._starts.outcome(run)).reason
                return payloads.pack([mail.terminated(instance_id, reason)])
        lost = errors.NotFound(f"instance {instance_id!r} is gone, and has left no outcome")
        return payloads.pack([MethodReport(instance_id, failure=Failure.of(lost))])

    @activity.defn(name=mail.TRACE)
    async def _trace(self, given: RawValue) -> RawValue:
        address, message_id = payloads.unpack(given, tuple[Address, str])
        try:
            return payloads.pack(await self._entities.progress(address, message_id, False))
        except (NoWorker, errors.Blocked):
            return payloads.pack(mail.MessageProgress(is_pending=True))


def _start_of(message: Message) -> Start:
    call = message.call
    new = NewInstance(call.id, call.method, call.arguments, message.version)
    return Start([new], delay=message.delay)
