"""The actor of one workflow instance.

It records each input, steps the workflow's machine with it, and hands each command that comes out
to its handler. What a message or a command *means* is not here: `kind.py` lists the handlers.

Workflow code runs in two places only, `_replay` and `_step`. Both leave the actor fit for another
thread to call `give_up` and then `run`, as the watchdog does if that code gets stuck.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import Unpack

from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.errors import CodecFailed
from durable_actors.model.events import (
    CancelRequested,
    Entry,
    Event,
    Held,
    Input,
    Recalled,
    Released,
)
from durable_actors.model.info import Status
from durable_actors.model.logs import loggable
from durable_actors.model.payloads import outages
from durable_actors.model.payloads.allocator import LARGE_BYTES
from durable_actors.model.requests import Outcome, Ref
from durable_actors.runtime.hosting.deadlines import Deadline, Deadlines
from durable_actors.runtime.hosting.protocol import BASE_BYTES, Handlers, Hosted
from durable_actors.runtime.hosting.sizes import Scale
from durable_actors.runtime.instances import states
from durable_actors.runtime.instances.internal import (
    NEXT_RUN,
    CaughtUp,
    Proceeded,
    Quarantined,
    Replayed,
    Unblocked,
    needs_code,
)
from durable_actors.runtime.instances.replays import Replay, stored_entries
from durable_actors.runtime.instances.states import WITH_CODE, State
from durable_actors.runtime.instances.transfers import NotYet, Transfers
from durable_actors.runtime.run_state import APPLY, RunState
from durable_actors.runtime.tables.backlog import Backlog
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.rows import PendingActivity, Record
from durable_actors.runtime.turn.effects import AnswerRequests, SetAlarm, WakeRequests
from durable_actors.runtime.turn.overflow import TaskQueue
from durable_actors.runtime.turn.room import STEP
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.turn.watchdog import fingerprint, too_slow
from durable_actors.store.store import Store
from durable_actors.workflow.machine import SHARED, Bug, Drift, Machine, block_reason

#: About what an open call takes in memory, besides its arguments.
_CALL_BYTES = 1_000
#: Arguments of this size, in each step of a turn, could not add up to much.
_FEW_BYTES = 4_096

# Looking a member up on its enum is slow, and these are needed for every message.
_RUNNING, _DAMAGE, _PURGED = State.RUNNING, State.DAMAGE, State.PURGED
_POSTPONED = State.POSTPONED
_TRYING = frozenset({State.RETRYING, State.RESUMING})


def announce_block(services: Services, number: int, record: Record, is_news: bool = True) -> None:
    if is_news:
        reason = loggable(services.settings.codec, record.reason)
        services.batch.log(logging.ERROR, "instance %r is blocked: %s", record.id, reason)
    outcome = Outcome(Status.BLOCKED, record.workflow, reason=record.reason)
    services.batch.add(AnswerRequests(number, outcome))
    if record.method is not None or services.pending.would_ask_again(number):
        services.batch.asked_again.add(number)  # loaded anew, it would try its code again
    if record.method is not None:  # those who wait for its actor ask again
        services.batch.add(AnswerRequests(record.method.number, outcome))
        services.batch.add(AnswerRequests(NOBODY.number, outcome))


def code_fingerprint(services: Services, record: Record) -> bytes:
    definition = services.registry.workflow(record.workflow, record.version, bool(record.method))
    return fingerprint(definition.fn if definition else None)


class Instance(Hosted):
    def __init__(
        self, services: Services, handlers: Handlers, number: int, record: Record, is_new: bool
    ) -> None:
        super().__init__(services, handlers, number)
        #: These two change only through `transition`, and the record also through `amend`.
        self.state, self.record = states.state_of(record, services.is_offline), record
        self._stored = None if is_new else record
        #: That of the current run. A closed instance has none.
        self.run_state: RunState | None = None
        self.machine: Machine | None = None
        #: Estimates the memory that `machine` takes. Each replay makes a new one.
        self._scale: Scale
        #: A replay between two of its slices. Meanwhile there is no `machine`.
        self.unfinished: Replay | None = None
        #: Those that have not ended, by run and call.
        self.activities: dict[tuple[int, int], PendingActivity] = {}
        #: Those of them that their queue has had no room for, in their order.
        self.parked: dict[TaskQueue, dict[tuple[int, int], None]] | None = None
        self.deadlines, blob_io = Deadlines(), services.blob_io
        self.transfers = None if blob_io is None else Transfers(services, blob_io, number)
        self._unwritten: list[Event] = []
        #: The time that the next entry has in place of the turn's.
        self._entry_wall: float | None = None
        #: An input that is recorded and that the workflow has not yet answered.
        self._fresh: Input | None = None
        #: How many held inputs it has taken, and by ticket how many a request has to wait for.
        self.released = 0
        self.places: dict[bytes, int] | None = None
        self._gave_way = 0
        #: What the machine must be given from the backlog before any other input.
        self.wanted: events.SignalWanted | None = None
        self.backlog = None if record.backlog is None else Backlog(self.tables, record.backlog)

    def __str__(self) -> str:
        return f"instance {self.record.id!r}"

    @property
    def ref(self) -> Ref:
        return self.record.ref(self.number)

    def transition(self, transition: states.Transition) -> None:
        is_offline = self.services.is_offline
        self.state, self.record = states.after(self.state, self.record, transition, is_offline)

    def need_backlog(self) -> Backlog[Store]:
        if self.backlog is None:
            self.amend(backlog=self.number)
            self.backlog = Backlog(self.tables, self.number)
        return self.backlog

    def amend(self, **changes: Unpack[states.Bookkeeping]) -> None:
        self.record = replace(self.record, **changes)

    def run(self) -> None:
        """Catch up with the backlog and held inputs. Then take due deadlines, and the inbox."""
        inbox, deadlines, transfers = self.inbox, self.deadlines, self.transfers
        if transfers is not None and transfers.has_ended:
            self._end_transfer()
        pacing, caught_up, has_read = self.services.pacing, 0, True
        if self.state is _POSTPONED and not self._must_wait():
            self.go_on()
        while True:
            run_state = self.run_state
            if run_state is not None and self.state in WITH_CODE:
                # An update that has had its turn must not go behind what came after it.
                if (
                    pacing.is_strict
                    and pacing.must_wait(self.record.workflow)
                    and not (self._fresh and run_state.held)
                ):
                    self._postpone()
                    continue
                if self.machine is None:
                    if inbox and not needs_code(inbox[0]):
                        self.on_receive(inbox.popleft())
                    elif inbox or self._has_changed() or deadlines.overdue(self.batch.now):
                        self._replay(run_state)
                    else:
                        break
                    continue
                if self._fresh is not None:
                    self._step(self.machine, run_state)
                    continue
                if (run_state.held or self.wanted) and not self.record.is_paused:
                    # A held signal and its value are taken together, so that a request can follow.
                    if self.places and transfers and self._gives_way(self.places, transfers):
                        self._postpone()
                    elif pacing.may_catch_up(caught_up) or (self.wanted and not has_read):
                        caught_up, has_read = caught_up + 1, self.wanted is not None
                        self._step(self.machine, run_state)
                    else:
                        if self.state in _TRYING:  # it has got past what blocked it
                            self._catch_up()
                        self._postpone()
                    continue
                if self.state is not _RUNNING and self.state in _TRYING:
                    self._catch_up()
            if (
                deadlines.active
                and (deadline := deadlines.overdue(self.batch.now))
                # A run's timeout counts from its start, so that must wait for an engine.
                and not (self.services.is_offline and run_state and run_state.started_at is None)
            ):
                deadlines.clear(deadline)
                self.on_receive(deadline)
            elif inbox:
                message = Quarantined(inbox.popleft()) if self.state is _DAMAGE else inbox.popleft()
                self._handlers[type(message)](self, message)
            else:
                break
        if self.record.awaited is not None:
            self.on_receive(CaughtUp())
        if pacing.seats and self.state not in states.PASSING:
            pacing.leave_seat(self.number)
        if transfers is not None and transfers.is_in_vain(self.record):
            self.drop_machine()

    def _must_wait(self) -> bool:
        services, number = self.services, self.number
        return services.pacing.is_waiting(number) or services.room.has_claim(number, STEP)

    def _gives_way(self, places: dict[bytes, int], transfers: Transfers) -> bool:
        """Whether a request has its turn. It could not be taken once the next transfer has begun.

        It is asked again in the next turn of the loop, unless its caller has gone.
        """
        reached = [ticket for ticket, place in places.items() if place <= self.released]
        may_ask = bool(reached) and self.wanted is None and not transfers.is_under_way
        self._gave_way = self._gave_way + 1 if may_ask else 0
        if self._gave_way > 2:
            for ticket in reached:
                del places[ticket]
            self._gave_way = 0
        return self._gave_way > 0

    def _has_changed(self) -> bool:
        return bool(self._unwritten or self.unfinished) or self.record is not self._stored

    def write(self, event: Event) -> None:
        """Add an event to the current run's history."""
        run_state = self.run_state
        assert run_state is not None
        self._unwritten.append(event)
        run_state.events += 1
        APPLY[type(event)](run_state, event, self.batch.now.elapsed)

    def offer(self, event: Input) -> None:
        """Record an input for the workflow. A message may offer one at most."""
        self.write(event)
        if self.state is _RUNNING:
            self._fresh = event
        else:
            self.write(Held())

    def hold(self, event: Input) -> None:
        """Record an input that the workflow gets after those that are held already."""
        self.write(event)
        self.write(Held())

    def block(self, state: State, reason: str, slow_code: bytes | None = None) -> None:
        """Stop running the workflow, and hold what comes for it."""
        self._hold_fresh()
        self.drop_machine()
        before, reason = self.record, self.tables.pipeline.screened_reason(reason)
        self.transition(states.Block(state, reason, slow_code))
        announce_block(self.services, self.number, self.record, is_news=self.record is not before)

    def give_up(self, line: str) -> None:
        if self.machine is not None:
            self.machine.disown_thread()
            self.services.watchdog.leave(self.machine.dispose)
            self.machine = None
        self.services.pacing.on_stuck(self.record.workflow)
        reason = too_slow(self.services.settings.step_limit or 0, line)
        self.block(State.OBSTACLE, reason, code_fingerprint(self.services, self.record))

    def on_slow(self, seconds: float) -> None:
        # A large result is slow to read, and a turn has few. If its workflow had to wait for
        # that, later results would pile up in memory.
        held = list(islice(run_state.held, 1)) if (run_state := self.run_state) else []
        if any(len(getattr(each, "value", b"")) >= LARGE_BYTES for each in (self._fresh, *held)):
            return
        if not self.machine or not self.machine.is_replaying:  # a replay has its own slices
            self.services.pacing.on_slow(self.record.workflow, seconds)

    def drop_machine(self) -> None:
        self.wanted = None
        self.services.pacing.leave_seat(self.number)
        if self.unfinished is not None:
            self.machine, self.unfinished = self.unfinished.machine, None
        if self.state is _POSTPONED:
            self._proceed()
        if self.machine is not None:
            if self.machine.retire():
                self.services.spent.append(self.machine)
            self.machine = None
        if self.transfers is not None:
            self.transfers.cancel()
            if self.state is State.PAYLOAD_IO:
                self.transition(states.EndPayloadIO())

    evict = drop_machine

    def _replay(self, run_state: RunState) -> None:
        services, record = self.services, self.record
        if record.slow_code and record.slow_code == code_fingerprint(services, record):
            return self.block(State.OBSTACLE, record.reason, record.slow_code)
        pacing = services.pacing
        if pacing.is_standing(self.number) or (run_state.events > 1 and not pacing.may_replay()):
            return self._postpone()
        replay, self.unfinished = self.unfinished, None
        try:
            recalled = [*run_state.recalled.values()] if run_state.recalled else ()
            replay = replay or Replay(
                services, record, run_state.created, self._past(run_state), self.transfers, recalled
            )
            self._scale = replay.scale
            machine = self.machine = replay.machine
            if not replay.take_slice(self):
                return self._interrupt(replay, None)
            pacing.leave_seat(self.number)
            if run_state.started_at is None and self.state in _TRYING:
                services.watchdog.run(self, machine.check_arguments)
        except NotYet as waiting:
            return self._interrupt(replay, waiting)
        except Exception as error:
            return self._halt(error)
        if run_state.events > 1:
            pacing.note_loaded(self.weigh())
        # Each call adds two events, so a run could not finish more calls than this.
        machine.limit_outputs(services.settings.max_events // 2)
        # A step that is offloaded is committed later than the ones before it.
        if (codec := services.settings.codec) is None or codec.threshold is None:
            machine.share_commit(lambda: self._unwritten)
        if self.backlog is not None:
            self.wanted = run_state.wanted or machine.wanted
        if run_state.set_aside and self._fresh is None:
            self.on_receive(Replayed())

    def _interrupt(self, replay: Replay | None, waiting: NotYet | None) -> None:
        """A replay that needs a later turn is pinned in memory, so only a few may be under way."""
        self.machine, self.unfinished = None, replay
        if not self.services.pacing.take_seat(self.number, waiting is not None):
            self.drop_machine()
        elif waiting is not None:
            return self._halt(waiting)
        self._postpone()

    def _past(self, run_state: RunState) -> Iterable[Entry]:
        if run_state.events <= 1:
            return ()
        stored = stored_entries(self.services, self.number, self.record.run, run_state.entries)
        now, unwritten = self.batch.now, list(self._unwritten)
        return chain(stored, [Entry(events.VERSION, now.wall, now.elapsed, unwritten)])

    def _step(self, machine: Machine, run_state: RunState) -> None:
        services, is_held = self.services, self._fresh is None
        if run_state.events > services.settings.max_events and not run_state.stopping:
            return self.block(
                State.OBSTACLE,
                f"its run has over {services.settings.max_events:,} events (max_events); raise "
                "that setting, and use ctx.continue_as_new to keep histories short",
            )
        room = services.room
        if room.is_rationed and room.is_spent:
            return self._postpone()
        stepped_at = None
        try:
            event = self._fresh or self._next_waiting(run_state)
            is_stop = type(event) is CancelRequested
            if is_stop and machine.has_undos and not room.may_begin_undos(self.number):
                return self._postpone()
            if self.transfers is None:
                outputs = services.watchdog.run(self, machine.step, event, self.batch.now.wall)
            else:
                step = partial(services.watchdog.run, self, machine.step)
                outputs, stepped_at = self.transfers.step(step, event)
                self.tables.pipeline.screen(outputs)
        except Exception as error:
            return self._halt(error)
        if room.is_rationed:
            writes = [event, *outputs] if is_held and self.wanted else outputs
            if not room.take_step(self.number, self.record, run_state, writes):
                self.drop_machine()
                return self._postpone()
        if is_held:
            if stepped_at is not None:
                # Replay takes a step's time from its entry, so the step gets one of its own.
                self.flush_history()
                self._entry_wall = stepped_at
            self.write(event if self.wanted else Released())
            self.released += self.wanted is None
            self.wanted = None
        self._fresh = None
        if machine.bytes_sent > _FEW_BYTES:
            services.pacing.note_sent(machine.bytes_sent)
        handlers = self._handlers
        for output in outputs:
            handlers[type(output)](self, output)
        if self._entry_wall is not None:
            self.flush_history()

    def _next_waiting(self, run_state: RunState) -> Input:
        if self.wanted is None:
            return next(iter(run_state.held))
        assert self.backlog is not None
        read = self.backlog.read(self.wanted, self.wanted.first > run_state.created.last_signal)
        self.services.pacing.note_read(len(read.value))
        return read

    def _halt(self, error: Exception) -> None:
        if isinstance(error, NotYet):
            self._hold_fresh()
            if self.state is State.RESUMING:
                self._catch_up()  # or `result()` after `resume()` would get the old reason
            self.transition(states.AwaitPayloads())
        elif isinstance(error, Bug):
            undone = self.machine.undone() if self.machine else []
            self.block(State.BUG, str(error))
            self._recall(undone)
        elif isinstance(error, Drift):
            self.block(State.DRIFT, str(error))
        else:
            reason = str(error) if isinstance(error, CodecFailed) else block_reason(error)
            self.block(State.OBSTACLE, reason)
            if isinstance(error, outages.Outage):
                due = self.batch.now.elapsed + outages.LONGEST_DELAY
                self.deadlines.set(Deadline("outage"), due)

    def _recall(self, undone: list[Recalled]) -> None:
        """Not a form that would have to be offloaded, since a blocked instance has no transfer."""
        assert self.run_state is not None
        codec, known = self.services.settings.codec, self.run_state.recalled or ()
        threshold = None if codec is None else codec.threshold
        for form in undone:
            if form.key not in known and (threshold is None or len(form.value) < threshold):
                self.write(form)

    def _hold_fresh(self) -> None:
        if self._fresh is not None:
            self._fresh = None
            # An update may have had its turn ahead of the inputs that came after it.
            is_first = bool(self.run_state and self.run_state.held)
            self.released -= is_first
            self.write(Held(is_first))

    def _catch_up(self) -> None:
        self.transition(states.CatchUp())
        self.on_receive(Unblocked())

    def _postpone(self) -> None:
        self._hold_fresh()
        self.transition(states.Postpone())
        self.services.pacing.postpone(self.number, self.record.workflow)

    def go_on(self) -> None:
        self._proceed()
        self.on_receive(Proceeded())

    def _proceed(self) -> None:
        self.transition(states.Proceed())
        self.services.wake_requests(self.number, NEXT_RUN)

    def _end_transfer(self) -> None:
        self.services.wake_requests(self.number, NEXT_RUN)
        if self.state is State.PAYLOAD_IO:
            self.transition(states.EndPayloadIO())
            self.on_receive(Proceeded())

    def flush_history(self) -> None:
        if self._unwritten:
            run_state, now = self.run_state, self.batch.now
            assert run_state is not None
            entry = Entry(
                events.VERSION, self._entry_wall or now.wall, now.elapsed, self._unwritten
            )
            self.tables.append(self.number, self.record.run, run_state.entries, entry)
            run_state.entries += 1
            self._unwritten, self._entry_wall = [], None

    def flush(self) -> None:
        """The record says when an engine is to wake the instance, and retention to purge it."""
        if self.state is _PURGED:
            return
        record = self.record
        if record.method is not None and record.status is Status.COMPLETED and not self.activities:
            self.tables.requeue_children(self.number)
            return self.delete()  # its actor has all that is left of it
        self.flush_history()
        if self.run_state is not None:
            self.run_state.last_input = None  # it may be large, and no later turn holds it
        if not (record.busy and self.activities):
            self._file(bool(self.activities) or self._needs_engine())
        if self.deadlines.active or record.due is not None or record.due_wall is not None:
            now = self.batch.now
            due = self._alarm(ELAPSED, record.due, now.elapsed)
            due_wall = self._alarm(WALL, record.due_wall, now.wall)
            if due != record.due or due_wall != record.due_wall:
                self.amend(due=due, due_wall=due_wall)
        if self.record is not self._stored:
            self.tables.put_record(self.number, self._stored, self.record)
            self._stored = self.record

    def _needs_engine(self) -> bool:
        record, run_state = self.record, self.run_state
        if run_state is None:
            return False
        # The check unblocks what it has blocked, but cannot start the time for cleanup again.
        is_left_to_check = record.is_blocked_by_check and not run_state.stopping
        return (
            (record.status is Status.BLOCKED and not is_left_to_check)
            or run_state.waits_to_retry
            or (bool(run_state.held or run_state.wanted) and not record.is_paused)
            or (record.awaited == {} and not record.is_paused)  # it has yet to say what it awaits
        )

    def _file(self, busy: bool) -> None:
        is_done, done_at = self.run_state is None and not busy, self.record.done_at
        if is_done != (done_at is not None):
            self.amend(busy=busy, done_at=self.batch.now.uptime if is_done else None)
            self.services.sweep.plan_soon(self.batch.now.uptime)
        elif busy != self.record.busy:
            self.amend(busy=busy)

    def _alarm(self, clock: bytes, old: float | None, now: float) -> float | None:
        new = self.deadlines.earliest(wall=clock == WALL)
        # An alarm that is too early costs one needless wake. Moving it would cost every step.
        is_early = old is not None and old > now and (new is None or new >= old)
        if new == old or (is_early and self.run_state is not None):
            return old
        if new is not None:
            self.batch.add(SetAlarm(clock, new, self.number))
        return new

    def delete(self) -> None:
        self.tables.delete_instance(self.number, self._stored, self.record)
        self.drop_machine()
        self.batch.add(WakeRequests(self.number, NEXT_RUN))  # a query may be waiting for a replay
        self.transition(states.Delete())

    def weigh(self) -> int:
        machine, run_state = self.machine, self.run_state
        if machine and run_state and machine.bytes_seen < _CALL_BYTES and len(run_state.open) < 2:
            return BASE_BYTES + 2 * _CALL_BYTES  # most are this small, and need no more care
        weight = BASE_BYTES + (0 if run_state is None else _CALL_BYTES * len(run_state.open))
        if machine is not None:
            return weight + self._scale.guess(machine.bytes_seen)
        if self.unfinished is not None:
            return weight + self.unfinished.scale.guess(self.unfinished.machine.bytes_seen)
        weight += 0 if run_state is None else len(run_state.arguments)
        first = next(iter(self.activities.values()), None)
        return weight + (len(first.command.arguments) * len(self.activities) if first else 0)

    def measure(self) -> None:
        if self.machine is not None:
            self._scale.measure(self.machine, (*SHARED, Hosted), self.machine.bytes_seen)

    def load_cost(self) -> int:
        return 1 if self.run_state is None else self.run_state.events
