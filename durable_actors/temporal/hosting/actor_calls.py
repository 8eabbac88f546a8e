"""A run's side of actors: its asks and tells, and its ties to the actor whose method it runs.

A run that holds an actor, or descends from one that does, may be part of a cycle of waits. It sends
a `CycleProbe` after each ask that it awaits, and passes on those of others.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import msgspec
from temporalio import workflow
from temporalio.common import RawValue

from durable_actors.model import errors, events, ids
from durable_actors.model.actors.changes import MethodCall, actor_label
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Wait
from durable_actors.model.values import ANY
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.contents import HeldActor, check_effects
from durable_actors.temporal.hosting.commands import OpenCalls
from durable_actors.temporal.hosting.journal import Stepped
from durable_actors.temporal.hosting.post import Outgoing, Post, by_courier, let_others_go_first
from durable_actors.temporal.mail import (
    Answer,
    CycleProbe,
    Item,
    Message,
    MethodOutcome,
    MethodReport,
)
from durable_actors.workflow.machine import Drift
from durable_actors.workflow.registry import Registry

#: An ask that has waited this many seconds is looked for, and again after twice as long each time.
#: No answer comes from an entity that Temporal's tools have terminated, or to a run that they have
#: reset or that has had too many signals.
TRACE_AFTER = 60.0
_MOST_TRACED = 20
_REPORT_AGAIN = 5.0

log = logging.getLogger("durable_actors.engine")


class ActorCalls:
    def __init__(
        self,
        registry: Registry,
        run_id: str,
        calls: OpenCalls,
        deliver: Callable[[events.Input], None],
        held: HeldActor | None,
    ) -> None:
        self._registry, self._run_id, self._calls = registry, run_id, calls
        self._deliver, self._held = deliver, held
        self._post = Post(self._on_sent)
        #: The calls of the messages that have yet to arrive, by their ids.
        self._unsent: dict[str, int] = {}
        #: Asks that have no answer, and those whose failure the machine has yet to hear.
        self._asks: dict[int, Message] = {}
        self._failed: dict[int, mail.Unheard] = {}
        self._awaited: set[int] = set()
        self._tracer: asyncio.Task[None] | None = None
        self._is_used = self._is_over = self._is_reporting = False
        self.routes: dict[type, Callable[[Any], None]] = {
            events.ActorsCalled: self._call,
            events.WorkflowTold: self._tell_workflow,
            events.CancelCall: lambda event: self._awaited.discard(event.call),
        }
        if held is not None:
            self.routes[events.Published] = self._publish

    @property
    def is_busy(self) -> bool:
        """The run must not close yet."""
        return self._post.is_busy or self._is_reporting

    def check(self) -> None:
        self._post.check()

    def count(self) -> int:
        return len(self._asks)

    async def after_marker(self) -> None:
        if self._is_used:
            await let_others_go_first()

    def _add(self, target: str, item: Item) -> None:
        self._is_used = True
        self._post.add(Outgoing(target, item))

    def _tell_own(self, item: Item) -> None:
        assert self._held is not None
        self._add(mail.entity_id(self._held.address), item)

    def _publish(self, event: events.Published) -> None:
        """What this raises blocks the method."""
        mail.check_value(event.value, f"the value for stream {event.stream!r}")
        self._tell_own(mail.Publication(event.stream, event.value))

    # Asks and tells.

    def _call(self, command: events.ActorsCalled) -> None:
        if command.kind in ("atomic", "lock"):
            # It blocks the instance. An error in the workflow could set off its compensation.
            raise limits.unsupported(f"ctx.{command.kind}, at {command.line},")
        info, call = workflow.info(), command.calls[0]
        message = Message(call, f"{info.run_id} {command.call}", delay=command.delay)
        message.is_undo = command.is_undo
        if command.kind == "ask":
            method = self._registry.methods.get(call.name)
            message.is_ask, message.is_readonly = True, bool(method and method.is_readonly)
            message.caller = mail.Asker(info.workflow_id, info.run_id, command.call)
        wait = Wait("actor", command.name, command.line, detail=actor_label(message.address))
        self._send(command, wait, message)

    def _tell_workflow(self, command: events.WorkflowTold) -> None:
        seed = ids.derive(self._run_id, "message", command.call, command.digest)
        call = MethodCall("", command.id or ids.seeded_run(seed), command.name, command.arguments)
        message = Message(call, seed.hex(), delay=command.delay, version=command.version)
        self._send(command, Wait("send", command.name, command.line, detail="to start it"), message)

    def _send(self, command: events.Opening, wait: Wait, message: Message) -> None:
        self._calls.begin(command, wait, None)
        self._unsent[message.id] = command.call
        if message.is_ask:
            self._asks[command.call] = message
        try:
            mail.check_value(message.call.arguments, f"the call of {wait.name!r}")
            if excess := self._calls.refusals.pop(command.call, ""):
                raise mail.full(message.address, excess)
        except errors.DurableError as error:
            self._on_sent(message, Failure.of(error))
        else:
            self._add(message.target, message)

    def _on_sent(self, item: Item, failure: Failure | None) -> None:
        if isinstance(item, MethodReport):
            if failure is not None and failure.type != errors.NotFound.__name__:
                asyncio.get_running_loop().call_later(_REPORT_AGAIN, self._tell_own, item)
            else:
                self._is_reporting = False
        elif isinstance(item, Message):
            call = self._unsent.pop(item.id)
            if failure is not None:
                self._asks.pop(call, None)
                self._deliver(events.CallFailed(call, failure, refused=True))
            elif not item.is_ask:
                self._deliver(events.CallCompleted(call, ANY.pack(None)))
            elif self._tracer is None and not self._is_over:
                self._tracer = asyncio.create_task(self._trace())
        # Few wait for a tell, and the run may have ended, so the log says it too.
        is_lost = failure is not None and isinstance(
            item, Message | mail.Unheard | mail.Publication
        )
        if is_lost and not workflow.unsafe.is_replaying():
            news = "what instance %r sent to an actor or told to start was refused: %s"
            log.warning(news, workflow.info().workflow_id, failure)

    def on_mail(self, args: Sequence[RawValue]) -> None:
        try:
            batch = payloads.unpack(args[0], mail.MailBatch)
        except (IndexError, msgspec.MsgspecError):
            return log.warning("a signal that no actor has sent is ignored: %s", mail.SIGNAL)
        for item in batch.items:
            if isinstance(item, Answer):
                self._answer(item.call, item.outcome)
            elif isinstance(item, CycleProbe) and not self._is_over:
                self._on_probe(item)

    def _answer(self, call: int, outcome: MethodOutcome) -> None:
        if (message := self._asks.pop(call, None)) is None:
            return
        if (failure := outcome.failure) is None:
            return self._deliver(events.CallCompleted(call, outcome.value))
        self._deliver(events.CallFailed(call, failure, outcome.attempts, outcome.is_refusal))
        if not message.is_readonly:
            self._failed[call] = mail.Unheard(message, outcome)
        if self._is_over:
            self.end()

    def settle(self, call: int) -> None:
        """The machine is about to hear how a call has ended."""
        self._failed.pop(call, None)
        self._awaited.discard(call)

    def end(self) -> None:
        """The machine hears no more, so failed asks go back to their actors."""
        self._is_over = True
        for unheard in self._failed.values():
            self._add(unheard.message.target, unheard)
        self._failed.clear()

    async def _trace(self) -> None:
        pause = TRACE_AFTER
        while self._asks and not self._is_over:
            arrived = (call for call, each in self._asks.items() if each.id not in self._unsent)
            oldest = list(islice(arrived, _MOST_TRACED))
            await workflow.sleep(pause)
            for call in oldest:
                if (message := self._asks.get(call)) is not None and not self._is_over:
                    asked = message.address, message.id
                    found = await by_courier(mail.TRACE, asked, mail.MessageProgress)
                    if found.outcome is not None:
                        self._answer(call, found.outcome)
            pause = 2 * pause if oldest and oldest[0] in self._asks else TRACE_AFTER
        self._tracer = None

    # Cycles of waits.

    def on_awaited(self, stepped: Stepped) -> None:
        """A child that this step has started sends its own probes."""
        if stepped.awaited:
            outputs = (each for share, _ in stepped.shares for each in share)
            begun = {each.call for each in outputs if isinstance(each, events.ChildScheduled)}
            self._awaited.update(stepped.awaited)
            self._pass_on(CycleProbe([]), (call for call in stepped.awaited if call not in begun))

    def _on_probe(self, probe: CycleProbe) -> None:
        passed = [instance_id for instance_id, _ in probe.path]
        if (own := workflow.info().workflow_id) not in passed:
            self._pass_on(probe, sorted(self._awaited))
        elif own == passed[0] and probe.victim is not None:
            first, *others = (name for _, name in probe.path)
            cycle = ", which waits for ".join([*others, first])
            error = errors.Deadlock(f"this would be a deadlock: {first} waits for {cycle}")
            self._add(probe.victim[1], mail.Withdrawal(probe.victim[0], Failure.of(error)))

    def _pass_on(self, probe: CycleProbe, calls: Iterable[int]) -> None:
        info = workflow.info()
        name = f"instance {info.workflow_id!r}"
        if self._held is not None:
            name = f"method {info.workflow_type} of {self._held.address[1]!r}"
        path = [*probe.path, (info.workflow_id, name)]
        for call in calls:
            if (message := self._asks.get(call)) is not None:
                self._add(message.target, CycleProbe(path, message.id, probe.victim))
            elif (child := self._calls.child_id(call)) is not None:
                self._add(child, CycleProbe(path, "", probe.victim))

    # The end of an async method.

    def check_changes(self, closed: events.Closed) -> None:
        """Block a method whose changes cannot be stored, since its calls and tells stand."""
        held = self._held
        if held is None or closed.changes is None or workflow.unsafe.is_replaying():
            return
        try:
            mail.check_value(closed.changes.result, "its result")
            held.contents.check_room(held.address, closed.changes, held.state)
            check_effects(closed.changes, "the method")
        except errors.DurableError as error:
            raise Drift(f"{error}. Fix the code and the actor carries on") from None

    def report(self, closed: events.Closed, attempts: int) -> None:
        """Tell the actor, if the run holds one."""
        if self._held is None:
            return
        ended = MethodReport(workflow.info().workflow_id, None, closed.failure, attempts)
        ended.has_undos_left = closed.has_undos_left
        if closed.ending == "completed":
            ended.changes = closed.changes
        elif closed.failure is None:
            failure = Failure.of(errors.WorkflowCancelled("the method was cancelled"))
            ended = msgspec.structs.replace(ended, failure=failure, is_stopped=True)
        self._is_reporting = True
        self._tell_own(ended)
