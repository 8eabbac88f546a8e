"""One run of an entity workflow.

Signals only put their batch in the mailbox, and one task does all else. Each time round it records
a `_Tick`, takes the mail, and gives one message its turn. Replay knows neither the time nor the
size of the history as they were live, so it goes by the ticks and the turns, which are the results
of local activities.

An async method runs as a child that outlives the run which started it, and reports its end by mail.
So the entity can continue as new at any tick.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from temporalio import exceptions, workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy

from durable_actors.model import actor_requests as asked
from durable_actors.model import errors, ids
from durable_actors.model.failures.failure import Failure
from durable_actors.model.labels import ACTOR_TAG
from durable_actors.model.limits import MAX_NAME_BYTES
from durable_actors.model.requests import rejection
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.contents import HeldActor, PackedFields
from durable_actors.temporal.entities import outcomes, views
from durable_actors.temporal.entities.actor import CarriedActor, Running, Stored
from durable_actors.temporal.entities.turns import TURN, Launch, Turn, TurnInput, Turns
from durable_actors.temporal.hosting import inheritance, journal
from durable_actors.temporal.hosting.budget import EVENT_BYTES, Budget, Cost
from durable_actors.temporal.hosting.commands import MOMENT
from durable_actors.temporal.hosting.post import Outgoing, Post, by_courier, let_others_go_first
from durable_actors.temporal.mail import (
    EntityInput,
    Item,
    MailBatch,
    Message,
    MessageProgress,
    QueryReply,
)
from durable_actors.temporal.payloads import Carried, InstanceView
from durable_actors.workflow.registry import Registry

#: A run continues as new once it has added this much to its history, or a fifth of the limit.
_RUN_EVENTS, _RUN_BYTES = 2_000, 4 * 1024 * 1024
#: A workflow task that has issued this much might have no room for another turn.
_TASK_BYTES = 500_000
#: Answers, tells and queries wait for the end of the task, so a backlog must not prolong it.
_TASK_SECONDS = 2.0
_INPUT_BYTES = 1_500_000
#: No message has its turn while this much waits to be sent.
_OUTBOX_BYTES = 1_000_000
#: So that one tick takes far less than the 2 s that the SDK allows.
_MOST_ITEMS = 5_000
#: The seconds between the tries of a blocked actor, and between looks at an inherited method.
_FIRST_TRY, _LATEST_TRY, WATCH_EVERY = 1.0, 60.0, 30.0
_LONGEST_TIMER = 365 * 24 * 3600.0

log = logging.getLogger("durable_actors.engine")


class EntityServices(NamedTuple):
    registry: Registry
    turns: Turns
    history_limit: limits.HistoryLimit


class _Tick(msgspec.Struct, omit_defaults=True):
    wall: float
    idle_ttl: float | None = None
    ends_run: bool = False
    ends_task: bool = False


class _Bundle(msgspec.Struct, omit_defaults=True):
    """What a run inherits. Only the first has `stored`, and the rest have mail that came later."""

    stored: Stored | None
    mailbox: list[MailBatch]


class Entity:
    def __init__(self, services: EntityServices, given: EntityInput) -> None:
        self._services, self._given, self._address = services, given, (given.actor, given.id)
        self._mailbox: deque[MailBatch] = deque()
        self._post = Post(self._on_sent)
        self._budget = Budget(services.history_limit, lambda _: 0, lambda: 0)
        self._actor = CarriedActor(self._address, Stored(), self._send, _warn)
        self._inherited_bytes = len(given.rest) + sum(p.size for b in given.parcels for p in b)
        self._has_inherited = self._is_woken = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        #: When a blocked actor is tried again, or None if a turn may be taken now.
        self._retry_at: float | None = None
        self._pause = _FIRST_TRY
        self._last_mail, self._task_began = 0.0, time.monotonic()
        self._watchers: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        pump = asyncio.create_task(self._pump())
        while not pump.done():
            try:
                await workflow.wait_condition(pump.done)
            except asyncio.CancelledError:  # how the SDK tells of a cancel
                _warn(f"{self._actor} cannot be cancelled, and carries on; delete it instead")
        # The pump has ended in this very activation. If a signal has come since, the server fails
        # the task that would close the run, so none is left behind.
        if (successor := pump.result()) is not None:
            workflow.continue_as_new(payloads.pack(successor))

    def on_mail(self, raw: RawValue) -> None:
        try:
            self._mailbox.append(payloads.unpack(raw, MailBatch))
        except msgspec.MsgspecError as error:
            _warn(f"{self._actor} got a signal that no engine has sent, and ignores it: {error}")

    def _send(self, outgoing: Outgoing) -> None:
        if outgoing.target == workflow.info().workflow_id:  # Temporal refuses such a signal
            self._mailbox.append(MailBatch("", [outgoing.item]))
        else:
            self._post.add(outgoing)

    def _on_sent(self, item: Item, failure: Failure | None) -> None:
        if failure is None or not isinstance(item, Message | mail.Answer):
            return
        if isinstance(item, Message) or failure.type != errors.NotFound.__name__:
            self._mailbox.append(MailBatch("", [mail.Undelivered(item, failure)]))
        elif item.message is not None:
            self._mailbox.append(MailBatch("", [mail.Unheard(item.message, item.outcome)]))

    async def _pump(self) -> EntityInput | None:
        await self._inherit()
        while True:
            tick, actor = await self._tick(), self._actor
            self._catch_up(tick)
            if tick.ends_run:
                return await self._hand_over()
            if tick.ends_task:
                await self._budget.next_task()
                continue
            if (message := self._next_message()) is not None:
                await self._take_turn(message)
            ends_at = math.inf
            if not (actor.exists or actor.stored.keys):
                ends_at = self._last_mail + outcomes.LINGER
            if ends_at <= actor.now and not (self._mailbox or self._post.is_busy):
                return None
            retry_at = math.inf if self._retry_at is None else self._retry_at
            await self._rest(actor.next_due(), actor.expires_at(tick.idle_ttl), retry_at, ends_at)

    async def _tick(self) -> _Tick:
        info, limit = workflow.info(), self._services.history_limit
        known, spent = self._services.registry.actors.get(self._address[0]), self._budget.spent
        events = info.get_current_history_length() + spent.events
        size = info.get_current_history_size() + spent.size - self._inherited_bytes
        tick = _Tick(workflow.time(), known.idle_ttl if known else None)
        tick.ends_run = events >= min(_RUN_EVENTS, limit.events // 5)
        tick.ends_run |= size >= min(_RUN_BYTES, limit.size // 5)
        if not spent.events:
            self._task_began = time.monotonic()
        is_long = time.monotonic() > self._task_began + _TASK_SECONDS
        tick.ends_task = is_long or spent.size > _TASK_BYTES
        self._is_woken = False
        kept = await journal.keep(payloads.pack(tick))
        await self._after_marker(kept)
        return payloads.unpack(kept, _Tick)

    async def _after_marker(self, kept: RawValue) -> None:
        self._budget.spend(Cost(1, payloads.size(kept) + EVENT_BYTES))
        await let_others_go_first()

    def _catch_up(self, tick: _Tick) -> None:
        actor = self._actor
        actor.now = max(actor.now, tick.wall)
        actor.fire_timers()
        if self._mailbox or not self._last_mail:
            self._last_mail = actor.now
        if self._mailbox or (self._retry_at is not None and self._retry_at <= actor.now):
            self._retry_at = None
        room = _MOST_ITEMS
        while self._mailbox and room > 0:
            actor.take(batch := self._mailbox.popleft())
            room -= len(batch.items)
        if not self._mailbox and actor.expires_at(tick.idle_ttl) <= actor.now:
            actor.wipe()
        if actor.next_message() is None:
            actor.stored.reason = ""

    def _next_message(self) -> Message | None:
        may_run = self._retry_at is None and self._post.backlog < _OUTBOX_BYTES
        return self._actor.next_message() if may_run else None

    async def _rest(self, *times: float) -> None:
        """Wait for something to do. A timer that has become too early only costs a tick."""
        if (due := min(times)) < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            length = min(max(due - self._actor.now, MOMENT), _LONGEST_TIMER)
            self._timer = asyncio.get_running_loop().call_later(length, self._wake)
            self._timer_due = due
        rounds = self._post.rounds

        def has_work() -> bool:
            # Sending adds to the history too.
            has_sent_much = self._post.is_busy and self._post.rounds > rounds
            return bool(self._mailbox or self._is_woken or has_sent_much or self._next_message())

        await workflow.wait_condition(has_work)

    def _wake(self) -> None:
        self._timer, self._timer_due, self._is_woken = None, math.inf, True

    # Turns.

    async def _take_turn(self, message: Message) -> None:
        actor = self._actor
        given = payloads.pack(TurnInput(message, actor.stored.contents, actor.now))
        try:
            kept = await workflow.execute_local_activity(
                TURN, given, result_type=RawValue, start_to_close_timeout=timedelta(minutes=5)
            )
        except exceptions.FailureError as error:
            # An error of the SDK's own would fail the workflow, and not only its task.
            raise RuntimeError(f"a turn was not recorded, and is taken again: {error}") from None
        await self._after_marker(kept)
        turn = payloads.unpack(kept, Turn)
        if turn.reason:
            if turn.reason != actor.stored.reason:
                _warn(f"{actor} is blocked: {turn.reason}")
            actor.stored.reason, self._retry_at = turn.reason, actor.now + self._pause
            self._pause = min(2 * self._pause, _LATEST_TRY)
            return
        actor.stored.reason, self._pause = "", _FIRST_TRY
        state = actor.begin_turn(message, turn)
        if turn.launch is None:
            actor.end_turn(message, turn, state)
        else:
            await self._launch(message, turn.launch, state)

    async def _launch(self, message: Message, launch: Launch, state: PackedFields) -> None:
        actor, name = self._actor, message.call.name
        instance_id = f"{name}/{ids.seeded_run(message.id.encode())}"
        actor.stored.running = Running(message, instance_id, state)
        tag = "/".join(self._address)
        view = InstanceView(version=1)
        view.tags = {ACTOR_TAG: tag} if len(tag.encode()) <= MAX_NAME_BYTES else {}
        held = HeldActor(self._address, state, replace(actor.stored.contents, state=None))
        carried = Carried(view, options=launch.options, actor=msgspec.msgpack.encode(held))
        arguments = payloads.wrap(launch.arguments or message.call.arguments)
        self._budget.spend(Cost(1, payloads.size(arguments) + len(carried.actor)))
        try:
            child = await workflow.start_child_workflow(
                name,
                args=[arguments, payloads.write(carried)],
                id=instance_id,
                result_type=RawValue,
                memo={payloads.MEMO: payloads.write(view)},
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            )
        except exceptions.FailureError as error:
            failure = Failure.of(errors.Refused(f"instance {instance_id!r} cannot start: {error}"))
            self._mailbox.append(MailBatch("", [mail.MethodReport(instance_id, failure=failure)]))
        else:
            self._begin_watch(instance_id, child)

    def _begin_watch(self, instance_id: str, child: asyncio.Future[Any] | None) -> None:
        self._watchers.add(task := asyncio.create_task(self._watch(instance_id, child)))
        task.add_done_callback(self._watchers.discard)

    async def _watch(self, instance_id: str, child: asyncio.Future[Any] | None) -> None:
        """A method that is terminated reports nothing, and only its own parent run is told."""

        def is_running() -> bool:
            running = self._actor.stored.running
            has_reported = any(
                isinstance(item, mail.MethodReport) and item.instance_id == instance_id
                for batch in self._mailbox
                for item in batch.items
            )
            return running is not None and running.instance_id == instance_id and not has_reported

        if child is not None:
            await asyncio.gather(child, return_exceptions=True)
        while is_running():
            for ended in await by_courier(mail.WATCH, instance_id, list[mail.MethodReport]):
                return self._mailbox.append(MailBatch("", [ended]))
            await workflow.sleep(WATCH_EVERY)

    # From one run to the next.

    async def _inherit(self) -> None:
        given, packed = self._given, list[bytes]()
        if listed := [parcel for bundle in given.parcels for parcel in bundle]:
            contents = await inheritance.fetch_all(listed, self._budget)
            await let_others_go_first()
            packed = [b"".join(contents[each.id] for each in bundle) for bundle in given.parcels]
        bundles = [msgspec.msgpack.decode(b, type=_Bundle) for b in (*packed, given.rest) if b]
        self._given, self._has_inherited = EntityInput(*self._address), True
        if not bundles or (stored := bundles[0].stored) is None:
            return
        self._actor = CarriedActor(self._address, stored, self._send, _warn)
        self._mailbox.extendleft(reversed([b for bundle in bundles for b in bundle.mailbox]))
        unsent, stored.outbox = stored.outbox, []
        for outgoing in unsent:
            self._post.add(outgoing)
        if stored.running is not None:
            self._begin_watch(stored.running.instance_id, None)

    async def _hand_over(self) -> EntityInput:
        await self._post.stop()
        # A task that closes its run fails if a signal has come, so it is to do nothing else.
        await self._next_task()
        self._actor.prune()
        stored: Stored | None = replace(self._actor.stored, outbox=self._post.unsent())
        successor, count, total = EntityInput(*self._address), 0, 0
        while True:
            bundle = payloads.pack(_Bundle(stored, list(self._mailbox)[count:]))
            self._budget.check_bequest(total := total + payloads.size(bundle))
            if payloads.size(bundle) <= _INPUT_BYTES:
                self._budget.spend(Cost(1, payloads.size(bundle)))
                return replace(successor, rest=bundle.payload.data)
            stored, count = None, len(self._mailbox)
            successor.parcels.append(await inheritance.leave(bundle, len(successor.parcels)))
            await self._next_task()

    async def _next_task(self) -> None:
        """It returns once the handlers of that task's signals have run."""
        await self._budget.next_task()
        await let_others_go_first()

    # Queries.

    def on_query(self, name: str, args: Sequence[RawValue]) -> RawValue:
        if not self._has_inherited:
            return payloads.pack(QueryReply())
        try:
            reply = QueryReply(msgspec.msgpack.encode(self._show(name, args[0])))
        except errors.DurableError as error:
            reply = QueryReply(rejected=rejection(error))
        ticket = self._budget.admit_answer(len(reply.value), payloads.unpack(args[1], str))
        return payloads.pack(QueryReply(ticket=ticket) if ticket else reply)

    def _show(self, name: str, raw: RawValue) -> object:
        actor, unpack = self._actor, payloads.unpack
        shows: dict[str, Callable[[], object]] = {
            mail.PROGRESS: lambda: self._progress(*unpack(raw, tuple[str, bool])),
            mail.READ: lambda: self._read(unpack(raw, Message)),
            mail.DESCRIBE: lambda: views.describe(actor),
            mail.MESSAGES: lambda: views.messages(actor, unpack(raw, asked.ListMessages)),
            mail.ROWS: lambda: views.rows(actor, unpack(raw, asked.ListRows)),
            mail.STREAM: lambda: views.stream(actor, *unpack(raw, tuple[str, int])),
        }
        return shows[name]()

    def _progress(self, key: str, is_users: bool) -> MessageProgress:
        actor, stored = self._actor, self._actor.stored
        kept, running = actor.outcomes.find(key, is_users), stored.running
        outcome = kept.outcome if kept else None
        # A refusal may be that of an earlier ask with this key.
        if outcome and not (is_users and outcome.is_refusal and self._mailbox):
            return MessageProgress(outcome)
        answers = (each.item for each in self._post.unsent())
        is_pending = (
            bool(kept or self._mailbox or key in stored.inbox or key in stored.reads)
            or (running is not None and running.message.id == key)
            or any(isinstance(each, mail.Answer) and each.message_id == key for each in answers)
        )
        # The reason of the last try says nothing while the next is under way.
        reason = actor.clog or ("" if self._retry_at is None else stored.reason)
        instance_id = running.instance_id if running else None
        return MessageProgress(None, is_pending, "" if self._mailbox else reason, instance_id)

    def _read(self, message: Message) -> mail.MethodOutcome:
        contents = self._actor.stored.contents
        turn = self._services.turns.decide(TurnInput(message, contents, time.time()))
        if turn.outcome is None:
            raise errors.Blocked(f"{self._actor} is blocked: {turn.reason}")
        return turn.outcome


def _warn(news: str) -> None:
    if not workflow.unsafe.is_replaying():
        log.warning("%s", news)


def definition_of(services: EntityServices) -> type:
    @workflow.init
    def __init__(self, given: RawValue) -> None:  # type: ignore[no-untyped-def]
        self.entity = Entity(services, payloads.unpack(given, EntityInput))

    # The SDK would take an annotated `self` for an argument.
    async def run(self, given: RawValue) -> None:  # type: ignore[no-untyped-def]
        await self.entity.run()

    run.__qualname__ = "Hosted.run"  # the SDK refuses what looks like a local class
    members = {"__init__": __init__, "run": workflow.run(run)}
    return workflow.defn(name=mail.ENTITY, sandboxed=False)(type("Hosted", (_Handlers,), members))


class _Handlers:
    entity: Entity

    @workflow.signal(name=mail.SIGNAL)
    def on_mail(self, batch: RawValue) -> None:
        self.entity.on_mail(batch)

    @workflow.query(dynamic=True)
    def on_query(self, name: str, args: Sequence[RawValue]) -> RawValue:
        return self.entity.on_query(name, args)
