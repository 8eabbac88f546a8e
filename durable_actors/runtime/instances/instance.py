"""The instance actor: one workflow instance, with its control queue.

It is a Pykka actor without a thread. The loop calls `run`, which works until nothing is left,
and then `flush`, which turns what happened into writes. What each message and command *means*
is not here but in the parts that `Rules` lists.

Workflow code runs in two places only, `_replay` and `_step`. Both leave the actor in a state
from which another thread can call `block` and `run`, as the slow-step guard requires.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Set
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar

import pykka

from durable_actors.model import events
from durable_actors.model.envelope import Envelope
from durable_actors.model.events import Created, Entry, Event, Held, Input, Output, Released
from durable_actors.model.info import Status
from durable_actors.model.logs import loggable
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Outcome, Ref
from durable_actors.runtime.instances.deadlines import Deadlines
from durable_actors.runtime.instances.inbox import Unblocked
from durable_actors.runtime.run_state import APPLY, RunState
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.rows import PendingActivity, Record, Term
from durable_actors.runtime.turn.services import SWEEP_INTERVAL, Turn
from durable_actors.runtime.turn.watchdog import fingerprint, too_slow
from durable_actors.workflow.machine import Machine, block_reason
from durable_actors.workflow.replay import replay

log = logging.getLogger("durable_actors.engine")


T = TypeVar("T")


class NotYet(Exception):
    """The codec is at work for the instance, which is woken when that ends."""


class Rules(NamedTuple):
    messages: dict[type, Callable[[Instance, Any], object]]
    commands: dict[type, Callable[[Instance, Any], None]]
    #: Whether a message can be handled without replaying the workflow first.
    needs_no_code: Callable[[Any], bool]


class ControlQueue(deque[Any]):
    __slots__ = ()
    put = deque.append
    get = deque.popleft

    def empty(self) -> bool:
        return not self


def log_block(turn: Turn, record: Record) -> None:
    reason = loggable(turn.settings.codec, record.reason)
    turn.after_commit(log.error, "instance %r is blocked: %s", record.id, reason)


def tell_block(turn: Turn, number: int, record: Record) -> None:
    outcome = Outcome(Status.BLOCKED, record.workflow, reason=record.reason)
    turn.after_commit(turn.waits.notify, number, outcome)


def slow_code(turn: Turn, record: Record) -> bytes:
    """What is stored of code that was too slow, so that the same is not tried again."""
    definition = turn.registry.workflow(record.workflow, record.version)
    return fingerprint(definition.fn if definition else None)


class Instance(pykka.Actor):
    actor_inbox: ControlQueue
    actor_urn = "urn:durable-actors:instance"
    actor_stopped = threading.Event()  # never set: the directory just lets go of an actor
    is_damaged = False
    #: For its codec. Meanwhile its workflow cannot be asked anything.
    is_waiting = False
    #: Evicting it now would waste the codec's work, perhaps again and again.
    must_stay = False

    def __init__(self, turn: Turn, rules: Rules, number: int, record: Record) -> None:
        # Pykka's own `__init__` draws a UUID and makes an Event, which costs more than a step.
        self.actor_inbox = ControlQueue()
        self.turn = turn
        self.number = number
        self.record = record
        #: The record has changed, or with `is_purged` is gone.
        self.is_dirty = self.is_purged = False
        #: The current run's accounts. A closed instance has none.
        self.run_state: RunState | None = None
        self.machine: Machine | None = None
        #: Activities that have not ended, by run and call.
        self.pending_activities: dict[tuple[int, int], PendingActivity] = {}
        self.deadlines = Deadlines()
        #: This engine's code was tried and cannot go on.
        self.is_blocked = turn.is_offline
        self.is_ready = False
        #: What the store's indexes have for it.
        self.terms: Set[Term] = frozenset()
        #: Where the answer goes to the request that is being handled.
        self.caller: Reply
        self._rules = rules
        self._unwritten: list[Event] = []
        #: An input that is recorded and that the workflow has not yet answered.
        self._fresh: Input | None = None

    @staticmethod
    def _create_actor_inbox() -> ControlQueue:
        return ControlQueue()

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        """Nothing to start: the engine's loop calls `run`."""

    def __str__(self) -> str:
        return f"instance {self.record.id!r}"

    @property
    def ref(self) -> Ref:
        return self.record.ref(self.number)

    @property
    def actor_ref(self) -> pykka.ActorRef[Self]:
        return pykka.ActorRef(self)

    def tell(self, message: object) -> None:
        """As `actor_ref.tell`, without making the reference."""
        self.actor_inbox.append(Envelope(message))

    def on_receive(self, message: Any) -> None:
        self._rules.messages[type(message)](self, message)

    def run(self) -> None:
        """Work through held inputs, then deadlines in due order, then the control queue."""
        inbox, deadlines = self.actor_inbox, self.deadlines
        while True:
            run_state = self.run_state
            if run_state is not None and not self.is_blocked:
                if self.machine is None:
                    if inbox and self._rules.needs_no_code(inbox[0].message):
                        self.on_receive(inbox.popleft().message)
                    elif inbox or self._wants_code():
                        self._replay(run_state)
                    else:
                        return
                    continue
                if self._fresh is not None or (run_state.held and not self.record.is_paused):
                    self._step(self.machine, run_state)
                    continue
            if (
                deadlines.active
                and (deadline := deadlines.overdue(self.turn.now))
                # A run's timeout counts from its start, so that must wait for an engine.
                and not (
                    self.turn.is_offline and run_state is not None and run_state.started_at is None
                )
            ):
                deadlines.clear(deadline)
                self.on_receive(deadline)
            elif inbox:
                self.on_receive(inbox.popleft().message)
            else:
                return

    @property
    def is_held(self) -> bool:
        return self.is_blocked or self.record.is_paused

    def _wants_code(self) -> bool:
        return bool(self._unwritten or self.is_dirty or self.deadlines.overdue(self.turn.now))

    def write(self, event: Event) -> None:
        """Add an event to the current run's history."""
        run_state = self.run_state
        assert run_state is not None
        self._unwritten.append(event)
        run_state.events += 1
        APPLY[type(event)](run_state, event, self.turn.now.elapsed)

    def offer(self, event: Input) -> None:
        """Record an input for the workflow. A message may offer one at most."""
        self.write(event)
        if self.is_blocked or self.record.is_paused:
            self.write(Held())
        else:
            self._fresh = event

    def block(self, reason: str, is_slow: bool = False) -> None:
        """Stop running the workflow, and keep what comes for it."""
        if self._fresh is not None:
            self._fresh = None
            self.write(Held())
        self.drop_machine()
        self.is_blocked = True
        record = self.record
        slow = slow_code(self.turn, record) if is_slow else None
        if (record.status, record.reason, record.slow_code) != (Status.BLOCKED, reason, slow):
            record.status, record.reason, record.slow_code = Status.BLOCKED, reason, slow
            self.is_dirty = True
            record.is_blocked_by_check = False
            log_block(self.turn, record)
        tell_block(self.turn, self.number, record)

    def give_up(self, line: str) -> None:
        if self.machine is not None:
            # The stuck thread is still inside it, so it cannot even be unwound.
            self.machine.disown_thread()
            self.machine = None
        self.block(too_slow(self.turn.settings.step_limit or 0, line), is_slow=True)

    def unblock(self) -> None:
        """Try the workflow again."""
        self.is_blocked, self.is_dirty = self.turn.is_offline, True
        self.record.slow_code = None

    def drop_machine(self) -> None:
        if self.machine is not None:
            if self.machine.retire():
                self.turn.spent.append(self.machine)
            self.machine = None

    def _replay(self, run_state: RunState) -> None:
        turn, record = self.turn, self.record
        if record.slow_code is not None and record.slow_code == slow_code(turn, record):
            self.is_blocked = True
            return
        try:
            created, history = self._past(run_state)
            self.machine = machine = Machine(turn.registry, record.id, created, turn.max_plain_size)
            if run_state.events > 1:
                replay(machine, history, partial(turn.watchdog.run, self, machine.step))
            if run_state.started_at is None and record.status is Status.BLOCKED:
                turn.watchdog.run(self, machine.check_arguments)
        except Exception as error:
            self._halt(error)
        else:
            # A call takes two events, so the run could never see the end of more.
            machine.limit_outputs(turn.settings.max_events // 2)
            if record.status is Status.BLOCKED and (record.is_paused or not run_state.held):
                self.mark_running()

    def _step(self, machine: Machine, run_state: RunState) -> None:
        turn, event = self.turn, self._fresh
        if run_state.events > turn.settings.max_events and not run_state.stopping:
            self.block(
                f"its run has over {turn.settings.max_events:,} events (max_events); raise that "
                "setting, and use ctx.continue_as_new to keep histories short"
            )
            return
        try:
            outputs = self._outputs(machine, event or run_state.held[0])  # type: ignore[misc]
        except Exception as error:
            self._halt(error)
            return
        if event is None:
            self.write(Released())
            if not run_state.held and self.record.status is Status.BLOCKED:
                self.mark_running()
        self._fresh = None
        commands = self._rules.commands
        for output in outputs:
            commands[type(output)](self, output)

    def _outputs(self, machine: Machine, event: Input) -> list[Output]:
        return self.turn.watchdog.run(self, machine.step, event, self.turn.now.wall)

    def _past(self, run_state: RunState) -> tuple[Created, Iterable[Entry]]:
        if run_state.events <= 1:
            return run_state.created, ()
        stored = self.turn.tables.history(self.number, self.record.run) if run_state.entries else ()
        return run_state.created, chain(stored, [self._entry()])

    def _halt(self, error: Exception) -> None:
        self.block(block_reason(error))

    def opened(self, item: T) -> T:
        """`item` as workflow code is to see it. With a codec, this may raise `NotYet`."""
        return item

    def mark_running(self) -> None:
        record = self.record
        record.status = Status.PAUSED if record.is_paused else Status.RUNNING
        record.reason, record.slow_code, record.is_blocked_by_check = "", None, False
        self.is_dirty = True
        self.on_receive(Unblocked())

    def _entry(self) -> Entry:
        now = self.turn.now
        return Entry(events.VERSION, now.wall, now.elapsed, self._unwritten)

    def flush_history(self) -> None:
        if self._unwritten:
            run_state = self.run_state
            assert run_state is not None
            self.turn.tables.append(self.number, self.record.run, run_state.entries, self._entry())
            run_state.entries += 1
            self._unwritten = []

    def flush(self) -> None:
        """Write what has changed, so that a later engine knows when to wake this instance."""
        if self.is_purged:
            return
        self.flush_history()
        record, tables = self.record, self.turn.tables
        run_state = self.run_state
        busy = bool(self.pending_activities) or (
            run_state is not None
            and (
                (record.status is Status.BLOCKED and not record.is_blocked_by_check)
                or run_state.waits_to_retry
                or (bool(run_state.held) and not record.is_paused)
            )
        )
        if busy != record.busy:
            record.busy, self.is_dirty = busy, True
            tables.set_busy(self.number, busy)
        if (run_state is None and not busy) != (record.done_at is not None):
            uptime = self.turn.now.uptime
            done_at = uptime if record.done_at is None else None
            tables.move_done(self.number, record.done_at, done_at)
            record.done_at, self.is_dirty = done_at, True
            self.turn.plan_sweep(uptime + SWEEP_INTERVAL)
        if self.deadlines.active or record.due is not None or record.due_wall is not None:
            now = self.turn.now
            record.due = self._set_alarm(ELAPSED, record.due, now.elapsed)
            record.due_wall = self._set_alarm(WALL, record.due_wall, now.wall)
        if self.is_dirty:
            self.is_dirty = False
            tables.put_record(self.number, record)
            tables.reindex(self.number, self.terms, terms := record.terms())
            self.terms = terms

    def _set_alarm(self, clock: bytes, old: float | None, now: float) -> float | None:
        new = self.deadlines.earliest(wall=clock == WALL)
        # An alarm that is too early costs one needless wake. Moving it would cost every step.
        is_early = old is not None and old > now and (new is None or new >= old)
        if new == old or (is_early and self.run_state is not None):
            return old
        self.is_dirty = True
        self.turn.tables.move_alarm(clock, self.number, old, new)
        if new is not None:
            self.turn.after_commit(self.turn.alarms[clock].add, new, self.number)
        return new
