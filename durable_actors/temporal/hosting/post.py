"""Sends a run's or an entity's mail, exactly once and in order.

A signal is a command, so it leaves only with the workflow task that issued it. But Temporal keeps
no order among the signals of one task. So mail goes in *rounds*: one batch for each receiver, and
no more until all of them have arrived.

A signal cannot start its receiver. An activity does that when one is missing, and it is sent again.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import NotFound
from durable_actors.model.failures.failure import Failure
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.hosting.commands import SIGNAL_LIMIT
from durable_actors.temporal.mail import Answer, Item, MailBatch, Message, Unheard

T = TypeVar("T")

#: A round must fit in its workflow task beside all that a step may issue.
_ROUND_BYTES, _ROUND_RECEIVERS = 500_000, 100
#: The room that a history keeps for results holds an answer of this size for each open call.
_SMALL_ANSWER_BYTES = 2048
_ATTEMPT = timedelta(seconds=20)
_RETRY = RetryPolicy(timedelta(seconds=0.1), 2, timedelta(seconds=10))


class Outgoing(msgspec.Struct, omit_defaults=True):
    #: The id of a workflow, and the run that it is for if that is not the latest.
    target: str
    item: Item
    run_id: str | None = None


async def by_courier(name: str, given: object, kind: type[T]) -> T:
    """Run one of the activities in `couriers.py`, until it succeeds."""
    result = await workflow.execute_activity(
        name,
        payloads.pack(given),
        result_type=RawValue,
        task_queue=mail.courier_queue(workflow.info().task_queue),
        start_to_close_timeout=_ATTEMPT,
        retry_policy=_RETRY,
    )
    return payloads.unpack(result, kind)


async def let_others_go_first() -> None:
    """Call it after a local activity, and before any command.

    Live, its result comes after all else in its workflow task. Replay may give them together.
    """
    await workflow.wait_condition(lambda: True)


class Post:
    def __init__(self, on_sent: Callable[[Item, Failure | None], None]) -> None:
        """`on_sent` hears of each item, with why it was refused if it was."""
        self._on_sent, self._numbers = on_sent, count()
        self._queue: deque[tuple[Outgoing, int]] = deque()
        self._round: list[Outgoing] = []
        self._task: asyncio.Task[None] | None = None
        self._is_stopped = False
        #: The bytes that wait for a round, and how many rounds have ended.
        self.backlog = self.rounds = 0

    @property
    def is_busy(self) -> bool:
        self.check()
        return self._task is not None and not self._task.done()

    def check(self) -> None:
        """Raise what has gone wrong in sending, so that it fails the workflow task."""
        task = self._task
        if task is not None and task.done() and not task.cancelled() and task.exception():
            raise RuntimeError(f"mail could not be sent: {task.exception()!r}")

    def add(self, outgoing: Outgoing) -> None:
        self._queue.append((outgoing, size := mail.size_of(outgoing)))
        self.backlog += size
        if not (self.is_busy or self._is_stopped):
            self._task = asyncio.create_task(self._send_all())

    def unsent(self) -> list[Outgoing]:
        return [*self._round, *(outgoing for outgoing, _ in self._queue)]

    async def stop(self) -> None:
        """Finish this round, and begin no other."""
        self._is_stopped = True
        await workflow.wait_condition(lambda: not self.is_busy)

    async def _send_all(self) -> None:
        while self._queue and not self._is_stopped:
            batches, starts = self._take_round()
            sends = [self._send(*receiver, items) for receiver, items in batches.items()]
            await asyncio.gather(*sends, *([self._start(starts)] if starts else []))
            self._round, self.rounds = [], self.rounds + 1

    def _take_round(self) -> tuple[dict[tuple[str, str | None], list[Item]], list[Message]]:
        batches: dict[tuple[str, str | None], list[Item]] = {}
        starts, room = list[Message](), _ROUND_BYTES
        while self._queue and len(batches) + len(starts) < _ROUND_RECEIVERS:
            outgoing, size = self._queue[0]
            if size > room and self._round:
                break
            self._round.append(self._queue.popleft()[0])
            room, self.backlog = room - size, self.backlog - size
            if isinstance(item := outgoing.item, Message) and not item.call.actor:
                starts.append(item)
            else:
                batches.setdefault((outgoing.target, outgoing.run_id), []).append(item)
        return batches, starts

    async def _start(self, messages: list[Message]) -> None:
        failures = await by_courier(mail.START, messages, list[Failure | None])
        for message, failure in zip(messages, failures, strict=True):
            self._on_sent(message, failure)

    async def _send(self, target: str, run_id: str | None, items: list[Item]) -> None:
        await self._fit_answers(target, run_id, items)
        sent = [replace(each, message=None) if isinstance(each, Answer) else each for each in items]
        batch = payloads.pack(MailBatch(f"{workflow.info().run_id} {next(self._numbers)}", sent))
        address, failure = _address_in(items), None
        while True:
            try:
                handle = workflow.get_external_workflow_handle(target, run_id=run_id)
                await handle.signal(mail.SIGNAL, batch)
            except exceptions.FailureError as error:
                if getattr(error, "type", None) == SIGNAL_LIMIT:
                    refusal = mail.full(address) if address else limits.too_many_signals(target)
                    failure = Failure.of(refusal)
                elif address is None:
                    failure = Failure.of(NotFound(f"there is no open instance {target!r}"))
                else:
                    await by_courier(mail.OPEN, address, type(None))
                    continue
            break
        for item in items:
            self._on_sent(item, failure)

    async def _fit_answers(self, target: str, run_id: str | None, items: list[Item]) -> None:
        """Put a refusal in place of each result that would have the server terminate its run."""
        large = [
            item
            for item in items
            if isinstance(item, Answer) and len(item.outcome.value) > _SMALL_ANSWER_BYTES
        ]
        size = sum(len(answer.outcome.value) for answer in large)
        if large and (excess := await by_courier(mail.RESERVE, (target, run_id, size), str)):
            error = limits.no_room(target, "the result of a method that has run", excess)
            for answer in large:
                answer.outcome = mail.refusal(error)


def _address_in(items: list[Item]) -> Address | None:
    """That of their receiver, if it is an actor which must have them even if it does not exist."""
    for item in items:
        if isinstance(item, Message | Unheard):
            return (item if isinstance(item, Message) else item.message).address
    return None
