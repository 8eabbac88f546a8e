"""`Context`: everything that a workflow can do."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property, partial
from random import Random
from types import FunctionType, MethodType
from typing import Any, Literal, NoReturn, TypeVar, Unpack, cast, overload

from durable_actors.model import events, ids, labels
from durable_actors.model.actors.changes import Alarm
from durable_actors.model.errors import BadValue, NotFound, Refused
from durable_actors.model.limits import (
    Duration,
    check_count,
    check_name,
    check_size,
    is_negative,
    seconds,
)
from durable_actors.model.logs import Log
from durable_actors.model.options import CallOptions
from durable_actors.model.values import ANY
from durable_actors.workflow import lines
from durable_actors.workflow.actors.classes import Actor, address_of
from durable_actors.workflow.actors.drafts import Draft
from durable_actors.workflow.actors.methods import method_of
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import Flow
from durable_actors.workflow.machine import patches
from durable_actors.workflow.machine.actor_calls import (
    ActorCall,
    LockBlock,
    TellWorkflow,
    check_atomic,
    method_call,
    vet,
)
from durable_actors.workflow.machine.branches import BODIES, Continue, Shielding, Starter
from durable_actors.workflow.machine.closing import UNDOS_LEFT
from durable_actors.workflow.machine.combinators import Gather, Race, discard
from durable_actors.workflow.machine.conditions import Condition
from durable_actors.workflow.machine.handlers import Handlers
from durable_actors.workflow.machine.handover import Handover
from durable_actors.workflow.machine.mailbox import Receive
from durable_actors.workflow.machine.operations import RecordValue, SendSignal, Timer
from durable_actors.workflow.machine.registrations import Registrations
from durable_actors.workflow.machine.tasks import Run, Task
from durable_actors.workflow.machine.undos import Undo
from durable_actors.workflow.names import Query, Signal, Update

T = TypeVar("T")

#: A call, a task or a branch.
Thing = Awaitable[T] | Flow[T]


class Context:
    """A workflow's only door to the world. All that comes through it is the same on replay."""

    def __init__(self, starter: Starter, registered: Registrations) -> None:
        self._starter = starter
        self._registered = registered
        self._run = starter.run

    @property
    def instance_id(self) -> str:
        """The id of this instance, which is the same in all its runs."""
        return self._run.instance_id

    @property
    def run_id(self) -> str:
        """The id of this run."""
        return self._run.run_id

    @property
    def replaying(self) -> bool:
        """True while the code runs again over what the history already holds."""
        return self._run.past is not None or self._run.disabled or self._run.is_rehearsal

    @property
    def is_handling(self) -> bool:
        """Whether a handler of a signal or update has yet to end, and so may still change state."""
        handlers = self._registered.handlers
        return handlers is not None and bool(handlers.running)

    @cached_property
    def log(self) -> Log:
        """A logger that names the instance and is silent during replay."""
        fields: dict[str, object] = {"instance_id": self.instance_id, "run_id": self.run_id}
        return Log("durable_actors.workflow", self.instance_id, fields, lambda: self.replaying)

    def now(self) -> datetime:
        """When the latest event was recorded, in UTC. It never goes back within a run."""
        return datetime.fromtimestamp(self._run.now, UTC)

    @property
    def random(self) -> Random:
        """Random numbers that are seeded by the run. They are not fit for secrets or references."""
        run = self._run
        run.check()
        if run.random is None:
            run.random = Random(ids.derive(run.run_id, "random", 0, run.lineage()))
        return run.random

    def uuid(self) -> uuid.UUID:
        """A new UUID, which is the same on replay."""
        run = self._run
        run.check()
        lineage = run.lineage()
        run.uuids = counts = run.uuids or {}
        counts[lineage] = counts.get(lineage, 0) + 1
        return uuid.UUID(bytes=ids.derive(run.run_id, "uuid", counts[lineage], lineage), version=4)

    def record(self, fn: Callable[[], T]) -> Task[T]:
        """Run a quick `fn` now and store its result. Replay gets that result instead."""
        self._run.check()
        return RecordValue(self._run, lines.of_caller(), fn)

    def call(self, call: Call[T], **options: Unpack[CallOptions]) -> Task[T]:
        """Start an activity, a child workflow or a method now, to await it later."""
        self._check(call, (Call,), "ctx.call takes a call of an activity or workflow")
        call._handling = sys.exception()
        return self._starter.call(call, options)

    def tell(
        self, call: Call[Any], delay: Duration | None = None, *, id: str | None = None
    ) -> Task[None]:
        """Send an actor a message exactly once, without waiting for its result.

        A workflow's call starts an instance that has no parent, and may be given an `id`. The task
        is done once the message has been taken, and need not be awaited.
        """
        length = self._check_told(call, delay, id)
        run, line = self._run, lines.of_caller()
        if call.definition.kind == "workflow":
            self._starter.workflow_of(call)
            return TellWorkflow(run, line, call, length, id)
        vet(run, self._starter.registry, call)
        task = ActorCall(run, line, "tell", [call], delay=length)
        run.deal_with(sys.exception())
        return task

    def atomic(self, *calls: Call[Any]) -> Task[list[Any]]:
        """Run `def` methods of any actors in one commit: all their results, or no change."""
        discard(calls)
        self._run.check()
        if not calls:
            raise BadValue("ctx.atomic got no calls")
        for call in calls:
            check_atomic(method_of(call, "ctx.atomic"))
            vet(self._run, self._starter.registry, call)
        task = ActorCall(self._run, lines.of_caller(), "atomic", calls)
        self._run.deal_with(sys.exception())
        return task

    def lock(
        self, *actors: Actor, timeout: Duration | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Until the `async with` block ends, these actors take only this run's messages.

        They are taken all at once. Raises `TimedOut` if that takes too long.
        """
        run = self._run
        run.check()
        locked = sorted({address_of(each, "ctx.lock") for each in actors})
        if not locked:
            raise BadValue("ctx.lock got no actors")
        for name, _ in locked if run.past is None else ():
            try:
                self._starter.registry.actor(name)
            except NotFound as error:
                run.halt(f"at {lines.of_caller()}, {error}")
        limit = None if timeout is None else self._seconds(timeout, "the timeout of ctx.lock")
        return LockBlock(
            run, partial(ActorCall, run, lines.of_caller(), "lock", (), locked, timeout=limit)
        )

    def set_alarm(self, name: str, call: Call[Any], delay: Duration) -> None:
        """Have a method called `delay` after this one returns, in place of any of that name."""
        discard(call)
        draft = self._draft("ctx.set_alarm")
        method_of(call, "ctx.set_alarm")
        self._vet(call)
        check_size(call.arguments, draft.rows.max_value_size, f"the call of {call.definition}")
        alarm = Alarm(method_call(call), self._seconds(delay, "the delay of ctx.set_alarm"))
        draft.set_alarm(name, alarm)

    def clear_alarm(self, name: str) -> None:
        """Take back the alarm of that name, if there is one, even if it is in the inbox."""
        self._draft("ctx.clear_alarm").set_alarm(name, None)

    def delete_actor(self) -> None:
        """When this method returns, its actor's state, rows, alarms and streams go."""
        self._draft("ctx.delete_actor").to_delete = True

    def spawn(self, body: Coroutine[Any, Any, T] | Flow[T]) -> Task[T]:
        """Run a coroutine or generator as a concurrent branch of this instance."""
        self._check(body, BODIES, "ctx.spawn takes a coroutine or generator")
        return self._starter.branch(lines.of_caller(), body)

    def sleep(self, duration: Duration) -> Task[None]:
        """A timer for elapsed time, which a change of the wall clock does not move.

        A negative duration, here or as the timeout of a wait, means "now".
        """
        self._run.check()
        length = self._seconds(duration, "the duration of ctx.sleep")
        return Timer(self._run, lines.of_caller(), length)

    def sleep_until(self, moment: datetime) -> Task[None]:
        """A timer that follows the wall clock."""
        self._check(moment, (datetime,), "ctx.sleep_until takes a datetime")
        if moment.utcoffset() is None:
            raise BadValue("ctx.sleep_until got a naive datetime; give it a time zone (tzinfo=)")
        return Timer(self._run, lines.of_caller(), moment.timestamp(), wall=True)

    @overload
    def receive(self, signal: Signal[T], timeout: Duration | None = None) -> Task[T]: ...
    @overload
    def receive(self, signal: str, timeout: Duration | None = None) -> Task[Any]: ...
    def receive(self, signal: Signal[Any] | str, timeout: Duration | None = None) -> Task[Any]:
        """The next signal of that name. Raises `TimedOut` if none comes in time."""
        self._run.check()
        limit = None if timeout is None else self._seconds(timeout, "the timeout of ctx.receive")
        mailbox = self._starter.mailbox
        return Receive(self._run, lines.of_caller(), mailbox, Signal.of(signal), limit)

    @overload
    def send(self, instance_id: str, signal: Signal[T], value: T) -> Task[None]: ...
    @overload
    def send(self, instance_id: str, signal: Signal[None]) -> Task[None]: ...
    @overload
    def send(self, instance_id: str, signal: str, value: object = None) -> Task[None]: ...
    def send(self, instance_id: str, signal: Signal[Any] | str, value: Any = None) -> Task[None]:
        """Send a signal exactly once, or fail with `NotFound` or `InstanceClosed`."""
        self._run.check()
        target = check_name(instance_id, "the id given to ctx.send")
        return SendSignal(self._run, lines.of_caller(), target, Signal.of(signal), value)

    @overload
    def gather(
        self, *things: Thing[T], limit: int | None = None, return_exceptions: Literal[False] = False
    ) -> Task[list[T]]: ...
    @overload
    def gather(
        self, *things: Thing[T], limit: int | None = None, return_exceptions: bool
    ) -> Task[list[T | Exception]]: ...
    def gather(
        self, *things: Any, limit: int | None = None, return_exceptions: bool = False
    ) -> Task[list[Any]]:
        """All results, in the order given, with at most `limit` things under way at once.

        It waits for everything that it started, then raises the first failure in that order.
        """
        self._check_things(things, "ctx.gather")
        if limit is not None:
            try:
                check_count(limit, "the limit of ctx.gather", 1)
            except BadValue:
                discard(things)
                raise
        start = self._starter.start
        return Gather(self._run, lines.of_caller(), things, start, limit, return_exceptions)

    def race(self, *things: Thing[Any]) -> Task[Task[Any]]:
        """The task that settles first. The others go on."""
        self._check_things(things, "ctx.race")
        if not things:
            raise BadValue("ctx.race got nothing to race, so it would wait for ever")
        for thing in things:
            if isinstance(thing, Call):
                thing._handling = sys.exception()
        parts = [self._starter.start(thing) for thing in things]
        return Race(self._run, lines.of_caller(), self._starter.mailbox, parts)

    def wait_until(
        self, predicate: Callable[[], object], timeout: Duration | None = None
    ) -> Task[None]:
        """Done once `predicate()` is true. Raises `TimedOut` if that takes too long."""
        self._run.check()
        limit = None if timeout is None else self._seconds(timeout, "the timeout of ctx.wait_until")
        return Condition(
            self._run, lines.of_caller(), self._registered.conditions, predicate, limit
        )

    @overload
    def on_signal(
        self, signal: Signal[T], fn: Callable[[T], object] | Callable[[], object]
    ) -> None: ...
    @overload
    def on_signal(self, signal: str, fn: Callable[..., object]) -> None: ...
    def on_signal(self, signal: Signal[Any] | str, fn: Callable[..., object]) -> None:
        """Run `fn` as a branch for each such signal that no `receive` is blocked on."""
        self._handlers().on_signal(Signal.of(signal), fn, lines.of_caller())

    def on_query(self, query: Query[T] | str, fn: Callable[..., T]) -> None:
        """Answer a query with `fn`, which must not await or change anything."""
        self._handlers().on_request(Query.of(query), fn, lines.of_caller())

    def on_update(
        self,
        update: Update[T] | str,
        fn: Callable[..., Thing[T] | T],
        validate: Callable[..., object] | None = None,
    ) -> None:
        """Run `fn` as a branch for each such update, unless `validate` raises on its arguments."""
        self._handlers().on_request(Update.of(update), fn, lines.of_caller(), validate)

    def undo(self, call: Call[Any], **options: Unpack[CallOptions]) -> Undo:
        """Have `call` made if the run fails, is cancelled or times out. Do this before the step."""
        self._check(call, (Call,), "ctx.undo takes a call of an activity or workflow")
        undo = Undo(self._starter, self._registered.undos, call, options)
        self._run.has_had_undo = True
        if (handlers := self._registered.handlers) is not None:
            handlers.note_effect()
        return undo

    def patched(self, name: str) -> bool:
        """False only in a run that came past here before the code had this patch."""
        self._run.check()
        return patches.decide(self._run, check_name(name, "the patch's name"), lines.of_caller())

    def deprecate_patch(self, name: str) -> None:
        """Stands where `patched` stood, once no run needs the old code."""
        self._run.check()
        patches.decide(self._run, check_name(name, "the patch's name"), lines.of_caller(), True)

    def set_progress(self, value: object) -> None:
        """Show `value` as `info().progress`."""
        self._run.check()
        data = ANY.pack(value, "the progress")
        labels.check_label(len(data), "the progress")
        self._run.outputs.append(events.ProgressSet(data))

    def set_tags(self, /, **tags: labels.Tag | None) -> None:
        """Add or change tags, by which `instances()` finds this instance. None removes one."""
        self._run.check()
        self._run.outputs.append(events.TagsSet(labels.check_tags(tags)))

    def set_memo(self, /, **memo: object) -> None:
        """Add to `info().memo`."""
        self._run.check()
        self._run.outputs.append(events.MemoSet(labels.pack_memo(memo)))

    def publish(self, stream: str, value: object) -> None:
        """Add a value to a stream that clients follow with `handle.stream`."""
        self._run.check()
        name = check_name(stream, "the stream's name")
        what = f"the value for stream {name!r}"
        data = check_size(ANY.pack(value, what), self._run.max_value_size, what)
        self._run.outputs.append(events.Published(name, data))

    def shield(self) -> AbstractContextManager[None]:
        """Hold a cancellation back until the `with` block ends."""
        self._run.check()
        return Shielding(self._run.branch)

    def continue_as_new(self, call: Call[Any] | Callable[[], Call[Any]]) -> NoReturn:
        """End this run. A new one with an empty history takes over the instance.

        Given a function, it takes the call that this gives once running handlers have ended.
        """
        self._run.check()
        make = None
        if isinstance(call, FunctionType | MethodType | partial):
            make = partial(self._successor_from, call)
        made, handlers = make() if make else self._successor(call), self._registered.handlers
        # A running handler may yet discard its own.
        if self._registered.undos and not (handlers and handlers.has_others()):
            raise Refused(UNDOS_LEFT)
        if handlers is not None:
            handlers.hand_over(Handover(made, sys._getframe(1), call, make))
        raise Continue(made)

    def _successor_from(self, function: Callable[[], Call[Any]]) -> Call[Any]:
        return self._successor(self._run.host("a function given to ctx.continue_as_new", function))

    def _successor(self, call: Any) -> Call[Any]:
        self._check(call, (Call,), "ctx.continue_as_new takes a call of a workflow")
        call.used = True
        if call.definition.kind != "workflow":
            raise TypeError(f"ctx.continue_as_new takes a call of a workflow, not {call!r}")
        check_size(call.arguments, self._run.max_value_size, f"the call of {call.definition}")
        if self._registered.draft is not None:
            raise Refused("a method cannot continue as new; have it tell its actor to go on")
        self._starter.workflow_of(call)
        return cast(Call[Any], call)

    def _draft(self, owner: str) -> Draft:
        self._run.check()
        if self._registered.draft is None:
            raise Refused(f"{owner} can be used only in a method of an actor")
        return self._registered.draft

    def _vet(self, call: Call[Any]) -> None:
        vet(self._run, self._starter.registry, call)

    def _check_told(self, call: Call[Any], delay: Duration | None, id: str | None) -> float:
        self._check(call, (Call,), "ctx.tell takes a call of a method or workflow")
        call.used = True
        if call.definition.kind == "activity":
            raise TypeError(f"{call.definition} cannot be told; await it in an async method")
        if id is not None and call.definition.kind == "method":
            raise TypeError("ctx.tell takes id= only for a call of a workflow")
        if id is not None:
            check_name(id, "the id given to ctx.tell")
        return 0.0 if delay is None else self._seconds(delay, "the delay of ctx.tell")

    def _handlers(self) -> Handlers:
        self._run.check()
        return self._registered.need_handlers(self._starter)

    def _seconds(self, duration: Duration, what: str) -> float:
        return seconds(0 if self._run.step_rules > 1 and is_negative(duration) else duration, what)

    def _check(self, thing: object, kinds: tuple[type, ...], expectation: str) -> None:
        if self._run.disabled:
            discard(thing)
        self._run.check()
        if not isinstance(thing, kinds):
            discard(thing)
            raise TypeError(f"{expectation}, not {type(thing).__name__}")

    def _check_things(self, things: tuple[object, ...], owner: str) -> None:
        kinds = (Call, Task, *BODIES)
        wrong = next((thing for thing in things if not isinstance(thing, kinds)), self)
        if wrong is not self or self._run.disabled:
            discard(things)
        self._run.check()
        if wrong is not self:
            hint = "; unpack it with *" if isinstance(wrong, list | tuple | set) else ""
            kind = type(wrong).__name__
            raise TypeError(f"{owner} takes calls, tasks and branches, not a {kind}{hint}")


def run_of(ctx: Context) -> Run:
    """For our own workflows, which need to know more of their run than a user's may."""
    return ctx._run
