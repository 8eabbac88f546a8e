"""The engine's loop: drain, step, commit, act.

A *turn* takes everything that has arrived, lets each addressed actor handle it, writes one
synced commit, and only then sends tasks and answers. It never waits to fill a batch: under
load, whatever arrives during one commit makes the next turn larger.

This file has no thread and reads no real clock, so a test can drive it turn by turn.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from random import Random
from typing import Any

from msgspec.structs import astuple

from durable_actors.model.actor_requests import TellActors
from durable_actors.model.errors import CodecFailed, DurableError, StoreDamaged, StoreFull
from durable_actors.model.limits import Urgency
from durable_actors.model.payloads import encoding
from durable_actors.model.ports import Clock, Transport
from durable_actors.model.requests import Addressed, Rejection, Start
from durable_actors.model.settings import Settings
from durable_actors.runtime.actors.idleness import ExpireIdle, IdleCheck, IdleExpiry
from durable_actors.runtime.actors.kind import ACTORS, LINE
from durable_actors.runtime.background.chores import Background, Chore
from durable_actors.runtime.background.code_check import CodeCheck
from durable_actors.runtime.background.scrub import Scrub
from durable_actors.runtime.background.strays import Strays
from durable_actors.runtime.background.surplus_runs import SurplusRuns
from durable_actors.runtime.clock import EngineClock
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.router import Router
from durable_actors.runtime.instances import interceptors, purging
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import NEXT_RUN
from durable_actors.runtime.instances.kind import INSTANCES, route_refills, route_report
from durable_actors.runtime.loop.deduplication import Deduplication, ExpireReceipts
from durable_actors.runtime.loop.expiry import Expire, Expiry
from durable_actors.runtime.loop.intake import Intake
from durable_actors.runtime.loop.rollbacks import NO_ROOM, Rollbacks
from durable_actors.runtime.loop.shortage import Shortage
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.schedules.kind import SCHEDULES, ahead_of_clock
from durable_actors.runtime.tables import opening, upgrade
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.rows import Meta
from durable_actors.runtime.turn import effects
from durable_actors.runtime.turn.alarms import Alarms, SweepAlarm
from durable_actors.runtime.turn.batch import Batch
from durable_actors.runtime.turn.loading import Loading
from durable_actors.runtime.turn.outbox import Outbox
from durable_actors.runtime.turn.overflow import Overflow
from durable_actors.runtime.turn.pacing import SUSPICION, Pacing
from durable_actors.runtime.turn.pending import Asked, PendingRequests
from durable_actors.runtime.turn.room import StoreRoom
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.store.store import Store
from durable_actors.workflow.registry import Registry

KINDS = (INSTANCES, SCHEDULES, ACTORS, LINE)

#: The wall clock may be stepped at any time, so it is looked at this often.
LONGEST_WAIT = 60.0
#: And this often while timers wait for it to be corrected.
_WAIT_IN_DOUBT = 1.0
RECOVER_PER_TURN = 1_000


class _Unwinding:
    #: Pacing counts all unwinding as one workflow, and no real one has this name.
    WORKFLOW = ""

    def __init__(self, pacing: Pacing) -> None:
        self._pacing = pacing

    def __str__(self) -> str:
        return "a `finally` block of a workflow that is leaving memory"

    def give_up(self, line: str) -> None:
        self._pacing.on_stuck(self.WORKFLOW)


#: By type, how its host answers a request that is about neither an actor nor the store.
HostRequests = Mapping[type, Callable[["Loop", Any], object]]


class Loop:
    def __init__(
        self,
        store: Store,
        transport: Transport,
        clock: Clock,
        registry: Registry,
        settings: Settings,
        watchdog: Watchdog,
        random: Random,
        host_requests: HostRequests | None = None,
        is_offline: bool = False,
    ) -> None:
        self._store, self._transport = store, transport
        tables = opening.writable(store, settings.codec)
        if not is_offline:
            upgrade.finish(tables)
        meta, codec = tables.meta(), tables.pipeline.codec
        self._clock = EngineClock(clock, meta.now if meta else None, tables.credits())
        now = self._clock.read()
        self.requests: deque[Asked] = deque()
        room = StoreRoom(tables)
        self.services = services = Services(
            registry,
            replace(settings, codec=codec),  # this one knows the store's blobs
            is_offline,
            max_plain_size=encoding.size_limit(codec, settings.max_value_size),
            claims_until=now.uptime + settings.lease,
            opened_at=now.elapsed,
            random=random,
            watchdog=watchdog,
            pacing=Pacing(self._clock.elapsed, clock.ticks, settings),
            loading=Loading(tables),
            room=room,
            tables=tables,
            actors=ActorRecords(tables),
            outbox=Outbox(tables, room, is_offline),
            batch=Batch(now),
            transport=transport,
            pending=PendingRequests(self.requests),
            alarms={clock: Alarms(partial(tables.alarms, clock)) for clock in (ELAPSED, WALL)},
            sweep=SweepAlarm(settings.retention is not None and settings.retention.purges),
            blob_io=None if codec is None else BlobIO(tables.pipeline, transport.wake),
            requests=self.requests,
            spent=[],
            overflow=Overflow(transport),
            ratios={},
            numbers={},
        )
        services.sweep.plan_soon(now.uptime)
        self.cache = Cache(services, KINDS, meta.last_number if meta else 0)
        others: dict[type, Callable[[Any], object]] = {
            kind: partial(answer, self) for kind, answer in (host_requests or {}).items()
        }
        self._deduplication = Deduplication(services)
        others[ExpireReceipts] = self._deduplication.on_expire
        self._expiry = Expiry(services)
        others[Expire] = self._expiry.on_expire
        self._idle_expiry = IdleExpiry(self.cache)
        others[ExpireIdle] = self._idle_expiry.on_expire
        self._router = Router(self.cache, KINDS, others)
        transport.restore(tables.recovery_state(), self._clock.elapsed)
        self._intake = Intake(self.requests)
        self._shortage = Shortage(self.cache, self._intake)
        #: This turn's requests, each with the reply that it was routed with.
        self._routed: list[Asked] = []
        #: The number from which busy instances are still to be woken, or 0 when all are.
        self._recover_from = 1
        self._code_check = CodeCheck(self.cache)
        chores: list[Chore] = [self._code_check, Scrub(services), IdleCheck(self.cache)]
        chores.append(SurplusRuns(self.cache))
        if services.blob_io is not None:
            chores.append(Strays(services, services.blob_io))
        self._background = Background(chores, lambda: self._clock.read().uptime)
        #: This turn has yet to give the background work its chance.
        self._may_do_chores = False
        #: How many actors this turn has woken.
        self._woken = 0
        self._has_written = False
        others_back = self._expiry.roll_back, self._background.roll_back, self._recover_anew
        self._rollbacks = Rollbacks(self.cache, self._router, self._intake, others_back)

    @property
    def is_backing_off(self) -> bool:
        """The store was full at the last try, which may be this turn's."""
        return self._intake.is_backing_off or self._intake.rests_at(self.services.batch.now.uptime)

    def retention_due(self) -> float:
        """The uptime at which there is next something to delete."""
        return min(self.services.sweep.due, self._expiry.due())

    def time_to_wait(self) -> float:
        now, services = self._clock.read(), self.services
        longest = _WAIT_IN_DOUBT if self._clock.is_in_doubt else LONGEST_WAIT
        if services.spent:
            if not services.pacing.is_suspect(_Unwinding.WORKFLOW):
                return 0
            longest = SUSPICION
        wait = min(longest, self.retention_due() - now.uptime)
        back_off = self._intake.time_to_wait(now.uptime, self._shortage.has_cascade)
        if back_off is not None:
            return max(min(wait, back_off), 0)
        if self._recover_from or services.outbox.has_stored or self._store.wants_fold:
            return 0
        if services.overflow.crowded and services.overflow.has_room():
            return 0
        wait = min(wait, services.pacing.earliest() - now.elapsed, services.room.due - now.uptime)
        for clock, time in ((ELAPSED, now.elapsed), (WALL, now.wall)):
            if (due := services.alarms[clock].earliest()) is not None:
                wait = min(wait, due - time)
        return max(min(wait, self._background.due() - now.uptime), 0)

    def drain(self) -> None:
        """Put all that has arrived into the inboxes of its actors."""
        services, cache, intake = self.services, self.cache, self._intake
        reports, arrived = self._transport.receive(), len(self.requests)
        now = self._clock.read()  # only now, so that nothing is recorded before it happened
        if intake.is_backing_off:
            self._shortage.put_off_retry(now.uptime)
        intake.take(reports, arrived, now.uptime, self._shortage.has_cascade)
        self._may_do_chores = is_working = not (intake.is_backing_off or services.is_offline)
        services.batch.begin(now)
        services.tables.pipeline.begin_turn(now.uptime)
        is_urgent = intake.urgency < Urgency.PROGRESS or intake.is_backing_off
        services.pacing.begin_turn(now.elapsed, is_urgent)
        if self._clock.credits is not services.loading.credits and cache.live:
            cache.evict(list(cache.live))  # loaded anew, they have their deadlines corrected
            self._recover_anew()
        services.loading.begin_turn(self._clock.credits)
        services.room.begin(now.uptime, intake.urgency)
        if is_working and services.room.due <= now.uptime:
            self._shortage.review_claims()
        services.outbox.begin(is_working or intake.is_cascading, intake.width)
        if purging.is_sweep_due(services) and not services.is_offline:
            purging.request_sweep(services)
        if not services.is_offline:
            self._expiry.ask_if_due()
        if is_working:
            self._deduplication.expire()
        due = self._due(intake.width) if is_working else []
        if intake.is_cascading:
            due = self._shortage.take_stopping()
        elif (
            intake.is_backing_off
            and intake.urgency is Urgency.PROGRESS
            and services.blob_io is not None
        ):
            # A query writes nothing, so the blobs for its replay need not wait for room.
            due = services.blob_io.take_finished(partial(services.pending.has, topic=NEXT_RUN))
        self._woken = len(due)
        for number in due:
            if number not in cache.live and (
                services.pacing.has_loaded_enough
                or (is_working and cache.is_loading(Instance, number))
            ):
                services.pacing.postpone(number)
            else:
                cache.wake(number)
        if is_working and services.overflow.crowded:
            route_refills(cache)
        for report in intake.reports:
            if report[0] == "recovery":
                services.tables.put_recovery_state(report[2])
            else:
                route_report(cache, report)
        if is_working and intake.asked:
            intake.put_off(self._must_wait)
        for asked in list(intake.asked):
            request, reply, request_id = asked
            if request_id is None:
                self._routed.append(asked)
                self._router.route_request(request, reply)
            elif self._deduplication.recall(request_id, request, reply):
                intake.asked.remove(asked)
            elif (receipt := self._deduplication.admit(request_id, reply)) is not None:
                self._routed.append((request, receipt, request_id))
                self._router.route_request(request, receipt)
        while is_working and services.tables.unreadable:
            cache.wake(services.tables.unreadable.pop())

    def _must_wait(self, request: object) -> bool:
        """Whether its instance is still loading, or it would add to a crowd of actors."""
        if (crowded := self.services.pacing.crowded) and isinstance(request, TellActors):
            return any(call.actor in crowded for call in request.calls)
        try:
            if isinstance(request, Addressed) and type(request) in INSTANCES.requests:
                return self.cache.is_loading(Instance, request.number)
            if isinstance(request, Start) and request.signal and request.instances:
                number = self.services.tables.number_of(request.instances[0].id)
                return number is not None and self.cache.is_loading(Instance, number)
        except DurableError:
            pass  # the router meets it too, and tells the caller
        return False

    def _due(self, most: int) -> list[int]:
        services, now = self.services, self.services.batch.now
        numbers = services.alarms[ELAPSED].pop_due(now.elapsed, most)
        numbers += services.alarms[WALL].pop_due(now.wall, most)
        numbers += services.pacing.pop_due(now.elapsed, most)
        if services.blob_io is not None:
            numbers += services.blob_io.take_finished()
        if self._recover_from == 1 or self._clock.has_stepped:
            numbers += ahead_of_clock(services)
        if self._recover_from:
            most = min(most, RECOVER_PER_TURN)
            busy = list(islice(services.tables.busy(self._recover_from), most))
            self._recover_from = busy[-1] + 1 if len(busy) == most else 0
            numbers += busy
        return numbers

    def step(self) -> None:
        """Run actors until all are idle. After a stuck step, a new thread calls this again."""
        try:
            self._run_actors()
        except StoreDamaged:
            if not self._rollbacks.blame_instance():
                raise
            return
        if self._may_do_chores:
            self._may_do_chores = False
            self._background.work(self.services.batch.now.uptime, self._run_actors)

    def _run_actors(self) -> None:
        ready, messages = self.cache.ready, self.services.outbox.due
        while ready or messages:
            while messages:
                self._router.route_message(messages.popleft())
            while ready:
                ready[0].run()
                ready.popleft().is_ready = False
        if self.services.spent and not self.services.pacing.is_suspect(_Unwinding.WORKFLOW):
            self._unwind()

    def _unwind(self) -> None:
        services = self.services
        while services.spent:
            services.watchdog.run(_Unwinding(services.pacing), services.spent.pop().dispose)

    def commit(self, is_last: bool = False) -> bool:
        """The last commit stores the time even if nothing changed, so that uptime counts."""
        services = self.services
        self._deduplication.write()
        routed, self._routed = self._routed, []
        if self._rollbacks.is_spoilt:
            self._rollbacks.on_spoilt()
            return False
        self.cache.flush()
        services.outbox.flush()
        if services.blob_io is not None:
            self._discard_unused(routed, services.blob_io)
        self._has_written = self._store.has_changes
        if self._has_written or self._clock.has_stepped or is_last:
            began = self._clock.elapsed() if services.settings.interceptors else None
            if not services.is_offline:
                self._code_check.note_code()
            if self._clock.has_stepped and self._clock.credits:
                services.tables.put_credits(self._clock.credits)
            try:
                services.tables.put_meta(Meta(services.batch.now, self.cache.last_number))
                self._store.commit(services.room.urgency)
            except StoreFull as error:
                self._rollbacks.roll_back()
                if self._shortage.narrow(self._breadth()) and not is_last:
                    self._intake.take_back()
                else:
                    if not self._intake.is_backing_off:  # once for each try of the usual work
                        self._idle_expiry.ask()
                    self._rollbacks.refuse(error, NO_ROOM.format(error))
                return False
            except CodecFailed as error:
                self._rollbacks.on_codec_failure(error)
                return False
            services.tables.end_commit()
            self._clock.has_stepped = False
            if began is not None:
                interceptors.committed(services, self._clock.elapsed() - began)
        return True

    def _discard_unused(self, routed: list[Asked], blob_io: BlobIO) -> None:
        """Delete the blobs of this turn's requests, unless an instance has come to refer to them.

        A request with an id may be sent again. If it succeeded, its receipt then answers it. A
        refusal leaves no receipt, so the repeat may succeed, and would need the blobs.
        """
        answered = {id(reply): answer for reply, answer in self.services.batch.answers}
        for request, reply, request_id in routed:
            is_refused = isinstance(answered.get(id(reply)), Rejection)
            if (
                request.traits.offloads
                and id(reply) in answered
                and not (request_id and is_refused)
            ):
                blob_io.discard(request, may_write=not (is_refused and self._store.has_refused))

    def act(self) -> None:
        services, transport = self.services, self._transport
        committed, answers = services.batch.take()
        for effect in committed:
            # Each activity has one of each of these two, so they do not go through `match`.
            if type(effect) is effects.PutTask:
                transport.put(*astuple(effect))
            elif type(effect) is effects.RemoveTask:
                transport.remove(effect.task_id)
            else:
                self._carry_out(effect)
        if self._intake.may_dispatch and not (
            services.room.claims and services.room.holds_too_much
        ):
            transport.flush()
        for reply, answer in answers:
            reply(answer)
        if services.blob_io is not None:
            services.blob_io.release_results(self._intake.reports, transport)
        # Only now, or an error above would leave its callers waiting.
        has_postponed = services.pacing.earliest() < math.inf
        self._intake.succeed(self._breadth, is_proof=self._has_written or not has_postponed)
        if self._shortage.stopping or has_postponed:
            self._shortage.note_stopping()
        self.cache.tidy()
        services.overflow.tidy()
        if self._store.wants_fold and not self._intake.is_backing_off:
            try:
                self._store.fold_slice()
            except StoreFull as error:
                self._intake.back_off(NO_ROOM.format(error), services.batch.now.uptime)
        if services.blob_io is not None:
            services.blob_io.empty_trash()

    def _carry_out(self, effect: effects.Effect) -> None:
        services = self.services
        match effect:
            case effects.AnswerRequests(ticket=None):
                services.pending.notify(effect.number, effect.outcome)
            case effects.AnswerRequests(ticket=bytes(ticket)):
                services.pending.end(effect.number, ticket, effect.outcome)
            case effects.DeferRequest():
                services.pending.add(effect.request, effect.reply, effect.topic)
            case effects.WakeRequests():
                services.pending.wake(effect.number, effect.topic)
            case effects.SetAlarm():
                services.alarms[effect.clock].add(effect.due, effect.number)
            case effects.ParkCalls():
                services.overflow.change(effect.queue, effect.number, effect.calls)
            case effects.CancelTask():
                self._transport.cancel(effect.task_id)
            case effects.PlanSweep():
                services.sweep.plan(effect.uptime)
            case effects.Observe():
                effect.tell()

    def _recover_anew(self) -> None:
        self._recover_from = 1

    def _breadth(self) -> int:
        return max(self._woken, self.services.outbox.count)

    def unload(self) -> None:
        """Let go of every workflow, as the engine stops. The collector would do that noisily."""
        self.cache.evict(list(self.cache.live))
        self.services.outbox.due.clear()
        self._background.roll_back()
        self._unwind()

    def dismiss(self, rejected: Rejection) -> None:
        """Answer every caller that still waits."""
        deferred = self.services.pending.take_all()
        for reply in [*deferred, *(asked[1] for asked in self._intake.abandon())]:
            reply(rejected)
