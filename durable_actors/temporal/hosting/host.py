"""One run of the replay machine, as a Temporal workflow.

Whatever Temporal delivers goes to an inbox, and one task feeds that to the machine, an input at a
time. So the machine sees the same order whenever Temporal replays the host. Any error here, such
as `Drift`, fails the workflow task and leaves the workflow open.

A workflow's timeouts are timers and its retries are continue-as-new, because Temporal's own would
end a run without its cleanup and undos, and drop its unread signals.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from temporalio import exceptions, workflow
from temporalio.common import RawValue

from durable_actors.model import events
from durable_actors.model.errors import BadValue, NotFound, Refused, TimedOut, WorkflowCancelled
from durable_actors.model.events import CancelRequested, Closed, SignalReceived, UpdateAccepted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Wait
from durable_actors.model.options import NO_OPTIONS
from durable_actors.model.requests import HandlerResult, rejection
from durable_actors.model.settings import Settings
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.contents import CarriedRows, HeldActor
from durable_actors.temporal.hosting import inheritance
from durable_actors.temporal.hosting.actor_calls import ActorCalls
from durable_actors.temporal.hosting.budget import Budget
from durable_actors.temporal.hosting.commands import MOMENT, OpenCalls
from durable_actors.temporal.hosting.journal import ReadOriginals, Reserve, Surroundings
from durable_actors.temporal.hosting.metadata import RunMetadata
from durable_actors.temporal.hosting.stepper import Stepper, rules_of_run
from durable_actors.temporal.hosting.updates import Updates, arguments_of
from durable_actors.temporal.payloads import Carried, Declined
from durable_actors.workflow.machine import Drift, Machine, cut_short
from durable_actors.workflow.registry import Registry

#: The host has nothing to do for these: the journal has them, or only a redrive needs them.
_NEED_NO_ROUTE = (
    events.ValueRecorded,
    events.PatchMarked,
    events.Undoing,
    events.Matched,
)


class HostServices(NamedTuple):
    """What the hosts of one engine share."""

    registry: Registry
    settings: Settings
    originals: ReadOriginals
    #: Hears of the queue of each activity that is called. It may be called on any thread.
    on_queue: Callable[[str], None]
    history_limit: limits.HistoryLimit
    reserve: Reserve


class Host:
    def __init__(self, services: HostServices, arguments: bytes, carried: Carried) -> None:
        registry, settings = services.registry, services.settings
        info, view = workflow.info(), carried.view
        # A reset changes the run's id, and replays what was derived from the original one.
        run_id = info.original_execution_run_id.replace("-", "")
        created = events.Created(info.workflow_type, arguments, run_id, version=view.version)
        created.rules, created.options = rules_of_run(), carried.options or NO_OPTIONS
        created.salt = b"" if created.rules > 1 else None
        if not view.version:
            created.version = _pin_latest(registry, info.workflow_type)
        self._inbox: deque[events.Input | Closed] = deque()
        held, rows = None, None
        if carried.actor:
            held = msgspec.msgpack.decode(carried.actor, type=HeldActor)
            created.actor = held.contents.snapshot(held.address, held.state, held.contents.version)
            rows = CarriedRows(held.contents, settings.max_value_size)
        is_under_method = held is not None or carried.is_under_method
        self._calls = OpenCalls(
            run_id,
            settings.lease,
            self._deliver,
            services.on_queue,
            registry.homes,
            is_under_method,
        )
        self._actors = ActorCalls(registry, run_id, self._calls, self._deliver, held)
        self._metadata = RunMetadata(carried)
        self._budget = Budget(
            services.history_limit,
            self._metadata.most_bytes,
            lambda: self._calls.count() + self._actors.count(),
        )
        self._stepper = Stepper(
            partial(Machine, registry, info.workflow_id, created, settings.max_value_size, rows),
            Surroundings(services.originals, self._budget, services.reserve, is_under_method),
        )
        home, carried.home = carried.home, ""
        self._clash = None
        if not workflow.unsafe.is_replaying():  # once it has begun, its code is free to move
            self._clash = registry.clash_with_home(self._stepper.machine.definition, home)
        view.version = self._stepper.machine.definition.version
        view.created = view.created or info.workflow_start_time.timestamp()
        self._name, self._arguments, self._carried = info.workflow_type, arguments, carried
        self._options = carried.options or self._stepper.machine.definition.options
        self._places = count()
        self.updates = Updates(
            carried.keys, self._budget, self._inbox.append, self._early_objection
        )
        self._is_started = self._is_stopping = self._is_cancelled = self._is_over = False
        #: Which timeout comes first, and which has run out.
        self._limit = ""
        self._timeout: str | None = None
        self._routes: tuple[dict[type, Callable[[Any], None]], ...] = (
            self._calls.routes,
            self._actors.routes,
            self._metadata.routes,
            {events.UpdateCompleted: self.updates.completed, events.Delivered: self._delivered},
        )
        #: Signals that have come before the run has collected those that it inherits.
        self._early: deque[tuple[str, Sequence[RawValue]]] = deque()
        self.updates.is_early = bool(carried.parcels)
        if not carried.parcels:
            self._begin()
        if created.rules == 1:  # a later run first pins its options
            self._arm()

    def _begin(self) -> None:
        """Put the inherited signals and the start ahead of all other inputs."""
        carried = self._carried
        first: list[events.Input] = [
            *carried.signals,
            *([] if carried.delay else [events.Started()]),
        ]
        self._inbox.extendleft(reversed(first))
        self._metadata.expect_inherited(len(carried.signals))
        self._places = count(len(carried.signals))
        self.updates.is_early = False
        while self._early:
            self.on_signal(*self._early.popleft())

    def _deliver(self, event: events.Input | Closed, place: int | None = None) -> None:
        if isinstance(event, SignalReceived):
            self._metadata.expect(place)
        elif isinstance(event, CancelRequested):  # it may have to wait behind other inputs
            self._budget.is_ending = True
        self._inbox.append(event)

    async def run(self) -> RawValue:
        pump = asyncio.create_task(self._pump())
        self._keeper = asyncio.create_task(self._keep())
        await self._until(pump.done)
        closed = pump.result()
        self._is_over = self.updates.is_over = True
        self._actors.end()
        await self._until(lambda: self._is_quiet() and not self._calls.in_transit)
        for note in closed.notes:
            self._metadata.note(note)
        if successor := self._successor(self._overrule(closed)):
            await self._hand_over(*successor)
        closed = self._overrule(closed)
        self._actors.report(closed, self._carried.attempt)
        await self._until(self._is_quiet)
        return self._close(closed)

    def _is_quiet(self) -> bool:
        return workflow.all_handlers_finished() and not self._actors.is_busy

    async def _keep(self) -> None:
        """The machine answers queries even after the close, so it lasts until the SDK evicts it."""
        try:
            await asyncio.get_running_loop().create_future()
        finally:
            self._stepper.machine.dispose()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            try:
                await workflow.wait_condition(condition)
            except asyncio.CancelledError:  # how the SDK tells of a cancel
                self._is_cancelled = True
                self._deliver(CancelRequested("cancel"))

    def _arm(self) -> None:
        carried, options, now = self._carried, self._options, workflow.time()
        if carried.deadline is None and options.total_timeout is not None:
            carried.deadline = now + carried.delay + options.total_timeout
        if carried.delay:
            self._after(carried.delay, events.Started())
        total = None if carried.deadline is None else carried.deadline - now
        own = None if options.timeout is None else carried.delay + options.timeout
        named = ((total, "total_timeout"), (own, "timeout"))
        if ends := [(end, name) for end, name in named if end is not None]:
            length, self._limit = min(ends)
            self._after(length, CancelRequested("timeout"))

    def _after(self, seconds: float, event: events.Input | Closed) -> None:
        asyncio.get_running_loop().call_later(max(seconds, MOMENT), self._deliver, event)

    async def _pump(self) -> Closed:
        if self._clash:
            raise Drift(self._clash)
        if self._carried.parcels:
            await inheritance.collect(self._carried, self._budget)
            self._begin()
        if self._stepper.machine.rules > 1:
            self._options = await self._stepper.pin(self._options)
            self._arm()
        while True:
            if not self._inbox:
                await workflow.wait_condition(self._has_input)
            event = self._inbox.popleft()
            if isinstance(event, Closed):
                if not event.is_imposed:  # it was cancelled before it started
                    return event
                returned, closed = self._stepper.machine.cut_short()
                for mark in returned:
                    self._carry_out(mark)
                return closed
            if self._admit(event) and (ending := await self._step(event)):
                return ending

    def _has_input(self) -> bool:
        self._actors.check()
        return bool(self._inbox)

    async def _step(self, event: events.Input) -> Closed | None:
        def objection() -> Declined | None:
            if not isinstance(event, UpdateAccepted):
                return None
            return self._objection(event.name, event.arguments)

        self._budget.is_reserved = True
        stepped = await self._stepper.step(event, objection, self._next_signal)
        await self._actors.after_marker()
        if isinstance(event, UpdateAccepted):
            self.updates.stepped(event.key, stepped.declined)
        self._calls.refusals |= stepped.refusals
        for index, (outputs, cost) in enumerate(stepped.shares):
            if index:
                await self._budget.next_task()
            self._budget.spend(cost)
            for output in outputs:
                if isinstance(output, Closed):
                    self._actors.check_changes(output)
                    return output
                self._carry_out(output)
        self._actors.on_awaited(stepped)
        self._budget.is_reserved = False
        return None

    def _next_signal(self) -> SignalReceived | None:
        """Take the next input, if there is one and it is a signal."""
        if not (self._inbox and isinstance(signal := self._inbox[0], SignalReceived)):
            return None
        self._inbox.popleft()
        self._metadata.arrived(signal)
        return signal

    def _carry_out(self, output: events.Output) -> None:
        found = [routes[type(output)] for routes in self._routes if type(output) in routes]
        if not found and not isinstance(output, _NEED_NO_ROUTE):
            raise limits.unsupported(f"the command {type(output).__name__}")
        for route in found:
            route(output)

    def _admit(self, event: events.Input) -> bool:
        """Apply an input to the host's own state, and return whether the machine is to have it."""
        if isinstance(event, events.Started):
            self._is_started = True
        elif isinstance(event, SignalReceived):
            self._metadata.arrived(event)
        elif isinstance(event, CancelRequested):
            return self._stop(event)
        elif isinstance(event, events.Settlement | events.TimerFired):
            command = self._calls.settle(event.call)
            self._actors.settle(event.call)
            if isinstance(command, events.ActivityScheduled | events.ChildScheduled):
                self._carried.view.calls_done += 1
            return command is not None
        return True

    def _stop(self, event: CancelRequested) -> bool:
        if self._is_stopping:
            return False
        self._is_stopping = True
        self._timeout = self._limit if event.cause == "timeout" else None
        if not self._is_started:
            self._inbox.appendleft(Closed("cancelled"))
        elif (limit := self._options.cleanup_timeout) is not None:
            self._after(limit, cut_short())
        return self._is_started

    # Signals, queries and updates. The second argument of a signal or update is the user's key.

    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        if name == payloads.ARGUMENTS:
            self.updates.expect(arguments_of(args))
            return
        if name == mail.SIGNAL:
            self._actors.on_mail(args)
            return
        if self._carried.parcels:
            self._early.append((name, args))
            return
        for signal in payloads.new_signals(name, args, self._carried.keys.signals):
            place = next(self._places)
            if signal is not None:
                self._deliver(signal, place)

    def on_query(self, name: str, args: Sequence[RawValue]) -> RawValue:
        answer = self._answer(name, args)
        shown = payloads.key_text(args[1]).strip('"') if args[1:] else ""
        if ticket := self._budget.admit_answer(payloads.size(answer), shown):
            return payloads.write({payloads.DECLINED: Declined(ticket=ticket)})
        return answer

    def _answer(self, name: str, args: Sequence[RawValue]) -> RawValue:
        if self._carried.parcels:
            return payloads.write({payloads.DECLINED: Declined()})
        if name == payloads.KEYS:
            return payloads.write(self.updates.kept(args))
        if name == payloads.STREAM:
            return payloads.write(self._metadata.page(*payloads.read(args[0], tuple[str, int])))
        if self._stepper.is_unsettled:
            return payloads.write({payloads.DECLINED: Declined()})
        if name == payloads.VIEW:
            waits = self._calls.waits() if self._is_started else [Wait("start", self._name, "")]
            return payloads.write(self._metadata.view([] if self._is_over else waits))
        try:
            answer = self._started_machine().query(name, arguments_of(args))
        except (NotFound, BadValue, Refused) as error:
            return payloads.write({payloads.DECLINED: Declined(rejected=rejection(error))})
        if isinstance(answer, Failure):
            return payloads.write({payloads.DECLINED: Declined(HandlerResult(failure=answer))})
        return payloads.wrap(answer)

    def _started_machine(self) -> Machine:
        if not self._is_started:
            raise Refused(f"instance {workflow.info().workflow_id!r} has not started its run")
        return self._stepper.machine

    def _objection(self, name: str, arguments: bytes) -> Declined | None:
        if self._is_over or self._stepper.machine.is_closing:
            return Declined()
        try:
            failure = self._started_machine().validate(name, arguments)
        except (NotFound, BadValue, Refused) as error:
            return Declined(rejected=rejection(error))
        return (
            None if failure is None else Declined(HandlerResult(failure=failure, ending="rejected"))
        )

    def _early_objection(self, name: str, arguments: bytes) -> Declined | None:
        """None also if earlier inputs could still change the answer."""
        is_idle = not (self._inbox or self._stepper.is_unsettled)
        return self._objection(name, arguments) if is_idle else None

    def _delivered(self, mark: events.Delivered) -> None:
        if mark.key == 0 and mark.value:  # so that another attempt does not validate them again
            self._arguments = mark.value
        elif isinstance(mark.key, int) and mark.key > 0 and mark.value:
            self._metadata.validated(mark.key, mark.value)

    # The end of the run.

    def _overrule(self, closed: Closed) -> Closed:
        """A timeout always ends in failure, and a cancel wins over continue-as-new."""
        if self._timeout is not None:
            limit = getattr(self._options, self._timeout)
            length = "" if limit is None else f" of {limit:g} s"
            late = TimedOut(f"the workflow did not end within its {self._timeout}{length}")
            return replace(
                closed, ending="failed", failure=Failure.of(late).caused_by(closed.failure)
            )
        if closed.ending == "continued" and self._is_cancelled:
            return replace(closed, ending="cancelled")
        return closed

    def _unread(self) -> list[SignalReceived]:
        """The signals that nothing has taken, with those that came too late for the machine."""
        while self._inbox:
            if isinstance(event := self._inbox.popleft(), SignalReceived):
                self._metadata.arrived(event)
        return list(self._metadata.unread.values())

    def _successor(self, closed: Closed) -> tuple[str, inheritance.Bequest] | None:
        """The workflow of the next run and what that gets, if there is to be one."""
        view = replace(self._carried.view, run=self._carried.view.run + 1, calls_done=0)
        carried = replace(self._carried, view=view)
        if closed.ending == "continued":
            carried.options = carried.options if closed.name == self._name else None
            view.version, carried.attempt, carried.delay = closed.version, 1, 0
            return closed.name, inheritance.Bequest(payloads.wrap(closed.value), carried)
        if (delay := self._retry_delay(closed)) is None:
            return None
        carried.attempt, carried.delay = carried.attempt + 1, delay
        return self._name, inheritance.Bequest(payloads.wrap(self._arguments), carried)

    async def _hand_over(self, name: str, bequest: inheritance.Bequest) -> None:
        """Continue as new. It returns only if the run is cancelled meanwhile."""
        view = bequest.carried.view
        while not self._is_cancelled:
            bequest.update(self._unread())
            if bequest.fits():
                workflow.continue_as_new(
                    args=[bequest.arguments, payloads.write(bequest.carried)],
                    workflow=name,
                    memo={payloads.MEMO: payloads.write(view)},
                )
            self._budget.check_bequest(bequest.size())
            await self._finish(bequest.store(self._budget))
        await self._finish(bequest.withdraw())

    async def _finish(self, work: Coroutine[Any, Any, None]) -> None:
        """Await `work` so that a cancel of the run does not interrupt it."""
        task = asyncio.create_task(work)
        await self._until(lambda: task.done() and self._is_quiet())
        task.result()

    def _close(self, closed: Closed) -> RawValue:
        self._unread()
        self._metadata.close(closed)
        if closed.ending == "cancelled" and closed.owes_undos and self._options.waits_for:
            # Temporal lets a cancelled child tell its parent nothing.
            cancel = WorkflowCancelled(f"instance {workflow.info().workflow_id!r} was cancelled")
            closed = replace(closed, failure=Failure.of(cancel))
        if closed.failure is not None:
            failure = replace(closed.failure, owes_undos=closed.owes_undos)
            raise payloads.error_of(failure, self._carried.attempt)
        if closed.ending == "cancelled":
            raise exceptions.CancelledError
        return payloads.wrap(closed.value)

    def _retry_delay(self, closed: Closed) -> float | None:
        retry, carried, failure = self._options.retry, self._carried, closed.failure
        if closed.owes_undos and self._stepper.version > 1:
            return None
        if not (failure and retry and retry.allows(carried.attempt, failure)) or self._is_cancelled:
            return None
        delay = retry.delay(carried.attempt, workflow.random().random())
        is_late = carried.deadline is not None and workflow.time() + delay >= carried.deadline
        return None if is_late else delay


def _pin_latest(registry: Registry, name: str) -> int:
    """The latest version, as of the run's start. A patch marker keeps it for replay."""
    for version in range(registry.workflows[name].version, 1, -1):
        if workflow.patched(f"durable_actors.version.{version}"):
            return version
    return 1
