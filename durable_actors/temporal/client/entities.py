"""Reaches entity workflows through Temporal's client."""

from __future__ import annotations

import asyncio
import uuid
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from temporalio import client as sdk
from temporalio.common import QueryRejectCondition, RawValue, WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import errors
from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.temporal import mail, payloads
from durable_actors.temporal.client.chains import POLL, Stage, is_task_failing
from durable_actors.temporal.client.messages import SIGNAL_LIMIT
from durable_actors.temporal.mail import Item, MailBatch, MessageProgress, QueryReply

T = TypeVar("T")

_QUERY_TIMEOUT = timedelta(seconds=10)
_NO_WORKER = (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class NoEntity(Exception):
    """The actor has no open workflow."""


class NoWorker(errors.Unreachable):
    pass


class Entities:
    def __init__(self, client: sdk.Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def open(self, address: Address, items: list[Item] | None = None) -> None:
        """Start its workflow unless that is open, and in the same call send it `items`."""
        signal: dict[str, Any] = {}
        if items:
            batch = payloads.pack(MailBatch(uuid.uuid4().hex, items))
            signal = {"start_signal": mail.SIGNAL, "start_signal_args": [batch]}
        while True:
            try:
                await self._client.start_workflow(
                    mail.ENTITY,
                    payloads.pack(mail.EntityInput(*address)),
                    id=mail.entity_id(address),
                    task_queue=self._task_queue,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                    **signal,
                )
                return
            except RPCError as error:
                if SIGNAL_LIMIT in error.message:
                    raise mail.full(address) from None
                if "workflow is closing" not in error.message:
                    raise
            await asyncio.sleep(POLL)

    async def query(self, address: Address, name: str, given: object, kind: type[T]) -> T:
        reply = QueryReply()
        while not (reply := await self._query(address, name, given, reply.ticket)).value:
            if (rejected := reply.rejected) is not None:
                raise errors.BY_NAME.get(rejected.error, errors.Refused)(rejected.message)
            await asyncio.sleep(0 if reply.ticket else POLL / 2)
        return msgspec.msgpack.decode(reply.value, type=kind)

    async def _query(self, address: Address, name: str, given: object, ticket: str) -> QueryReply:
        try:
            answer = await self._client.get_workflow_handle(mail.entity_id(address)).query(
                name,
                args=[payloads.pack(given), payloads.pack(ticket)],
                result_type=RawValue,
                reject_condition=QueryRejectCondition.NOT_OPEN,
                rpc_timeout=_QUERY_TIMEOUT,
            )
        except sdk.WorkflowQueryRejectedError as error:
            if error.status is Stage.CONTINUED_AS_NEW:
                return QueryReply()
            raise NoEntity from None
        except sdk.WorkflowQueryFailedError as error:
            raise errors.Blocked(f"{actor_label(address)} is blocked: {error}") from None
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                raise NoEntity from None
            if is_task_failing(error):
                raise errors.Blocked(
                    f"{actor_label(address)} is blocked: the task of its workflow, "
                    f"{mail.entity_id(address)!r}, is failing"
                ) from None
            if error.status in _NO_WORKER or "no poller" in error.message:
                raise NoWorker(
                    f"no worker answered for {actor_label(address)}; run an engine with its class "
                    f"on the task queue {self._task_queue!r}"
                ) from None
            raise
        return payloads.unpack(answer, QueryReply)

    async def progress(self, address: Address, key: str, is_users: bool) -> MessageProgress:
        """That of a message which has arrived. One that the actor has lost has a refusal."""
        for pause in (POLL, 10 * POLL, 0):  # a query may overtake a signal
            try:
                found = await self.query(address, mail.PROGRESS, (key, is_users), MessageProgress)
            except NoEntity:
                found = MessageProgress()
            if found.outcome is not None or found.is_pending:
                return found
            await asyncio.sleep(pause)
        lost = errors.NotFound(
            f"{actor_label(address)} no longer knows of the message, which may have taken effect: "
            "its workflow was terminated, or the outcome was not fetched in time"
        )
        return MessageProgress(mail.refusal(lost))
