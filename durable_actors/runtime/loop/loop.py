"""The engine's loop: drain, step, commit, act.

A *turn* takes everything that has arrived, lets each addressed actor handle it, writes one
synced commit, and only then sends tasks and answers. It never waits to fill a batch: under
load, whatever arrives during one commit makes the next turn larger.

This file has no thread and reads no real clock, so a test can drive it turn by turn.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from random import Random

from durable_actors.model.errors import StoreFull
from durable_actors.model.ports import Clock, Transport
from durable_actors.model.requests import Rejection
from durable_actors.model.settings import Settings
from durable_actors.runtime.background.chores import Background, Chore
from durable_actors.runtime.background.code_check import CodeCheck
from durable_actors.runtime.background.scrub import Scrub
from durable_actors.runtime.background.strays import Strays
from durable_actors.runtime.clock import EngineClock
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import interceptors, purging
from durable_actors.runtime.loop import router
from durable_actors.runtime.loop.deduplication import Deduplication
from durable_actors.runtime.loop.intake import Intake
from durable_actors.runtime.schedules import firing
from durable_actors.runtime.tables import opening
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.rows import Meta
from durable_actors.runtime.turn.pending import Asked
from durable_actors.runtime.turn.services import Turn
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.store.store import Store
from durable_actors.workflow.registry import Registry

#: The wall clock may be stepped at any time, so it is looked at this often.
LONGEST_WAIT = 60.0
#: And this often while timers wait for it to be corrected.
_WAIT_IN_DOUBT = 1.0
RECOVER_PER_TURN = 1_000


class _Unwinding:
    def __str__(self) -> str:
        return "a `finally` block of a workflow that is leaving memory"

    def give_up(self, line: str) -> None:
        """Nobody waits for it."""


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
    ) -> None:
        self._store = store
        self._transport = transport
        tables = opening.writable(store, settings.codec)
        if isinstance(tables, opening.CodedCatalog):
            settings = replace(settings, codec=tables.codec)  # it knows the store's blobs
        meta = tables.meta()
        self._clock = EngineClock(clock, meta.now if meta else None)
        self.turn = Turn(
            tables, transport, registry, settings, watchdog, random, self._clock.read()
        )
        self.cache = Cache(self.turn, router.RULES, meta.last_number if meta else 0)
        transport.restore(tables.recovery_state(), self._clock.elapsed)
        self.requests = self.turn.requests
        self._receipts = Deduplication(self.turn)
        self._intake = Intake(self.requests)
        #: This turn's requests, each with the reply that it was routed with.
        self._routed: list[Asked] = []
        #: The number from which busy instances are still to be woken, or 0 when all are.
        self._recover_from = 1
        chores: list[Chore] = [CodeCheck(self.cache), Scrub(self.turn)]
        if self.turn.blob_io is not None:
            chores.append(Strays(self.turn))
        self._background = Background(chores, lambda: self._clock.read().uptime)
        #: This turn has yet to give the background work its chance.
        self._may_do_chores = False

    @property
    def is_backing_off(self) -> bool:
        """The store was full at the last try."""
        return self._intake.is_backing_off

    def time_to_wait(self) -> float:
        now, turn = self._clock.read(), self.turn
        if turn.spent:
            return 0
        longest = _WAIT_IN_DOUBT if self._clock.is_in_doubt else LONGEST_WAIT
        wait = min(longest, turn.next_sweep - now.uptime)
        if (rest := self._intake.time_to_wait(now.uptime)) is not None:
            return max(min(wait, rest), 0)
        if self._recover_from or turn.has_stored_messages or self._store.wants_fold:
            return 0
        for clock, time in ((ELAPSED, now.elapsed), (WALL, now.wall)):
            if (due := turn.alarms[clock].earliest()) is not None:
                wait = min(wait, due - time)
        return max(min(wait, self._background.due() - now.uptime), 0)

    def drain(self) -> None:
        """Put all that has arrived into control queues."""
        turn, cache, intake = self.turn, self.cache, self._intake
        reports, arrived = self._transport.receive(), len(self.requests)
        now = self._clock.read()  # only now, so that nothing is recorded before it happened
        intake.take(reports, arrived, now.uptime)
        is_working = not (intake.is_backing_off or turn.is_offline)
        turn.begin(now, take_messages=is_working)
        if turn.next_sweep <= now.uptime and not turn.is_offline:
            purging.request_sweep(turn)
        self._may_do_chores = is_working
        if is_working:
            for number in self._due():
                router.wake(cache, number)
        for report in intake.reports:
            router.route_report(cache, report)
        for asked in list(intake.asked):
            request, reply, request_id = asked
            if request_id is None:
                self._routed.append(asked)
                router.route_request(cache, request, reply)
            elif self._receipts.recall(request_id, request, reply):
                intake.asked.remove(asked)
            elif (receipt := self._receipts.admit(request_id, reply)) is not None:
                self._routed.append((request, receipt, request_id))
                router.route_request(cache, request, receipt)

    def _due(self) -> list[int]:
        alarms, now = self.turn.alarms, self.turn.now
        numbers = alarms[ELAPSED].pop_due(now.elapsed) + alarms[WALL].pop_due(now.wall)
        if self.turn.blob_io is not None:
            numbers += self.turn.blob_io.take_finished()
        if self._recover_from == 1 or self._clock.has_stepped:
            numbers += firing.ahead_of_clock(self.turn)
        if self._recover_from:
            busy = list(islice(self.turn.tables.busy(self._recover_from), RECOVER_PER_TURN))
            self._recover_from = busy[-1] + 1 if len(busy) == RECOVER_PER_TURN else 0
            numbers += busy
        return numbers

    def step(self) -> None:
        """Run actors until all are idle. After a stuck step, a new thread calls this again."""
        self._run_actors()
        if self._may_do_chores:
            self._may_do_chores = False
            self._background.work(self.turn.now.uptime, self._run_actors)

    def _run_actors(self) -> None:
        turn, cache, ready = self.turn, self.cache, self.cache.ready
        while ready or turn.messages:
            while turn.messages:
                router.route_message(cache, turn.messages.popleft())
            while ready:
                ready[0].run()
                ready.popleft().is_ready = False
        while turn.spent:
            machine = turn.spent.pop()
            turn.watchdog.run(_Unwinding(), machine.dispose)

    def commit(self, is_last: bool = False) -> bool:
        """The last commit stores the time even if nothing changed, so that uptime counts."""
        self.cache.flush()
        self._receipts.write()
        routed, self._routed = self._routed, []
        if self.turn.blob_io is not None:
            self.turn.blob_io.discard_unused(routed, self.turn.answers)
        if self._store.has_changes or self._clock.has_stepped or is_last:
            self.turn.tables.put_meta(Meta(self.turn.now, self.cache.last_number))
            began = self._clock.elapsed() if self.turn.settings.interceptors else None
            try:
                self._store.commit(self._intake.urgency)
            except StoreFull as error:
                self._roll_back(error)
                return False
            self._clock.has_stepped = False
            if began is not None:
                interceptors.committed(self.turn, self._clock.elapsed() - began)
        return True

    def act(self) -> None:
        turn = self.turn
        effects, answers = turn.effects, turn.answers
        turn.effects, turn.answers = [], []
        for effect in effects:
            effect[0](*effect[1:])
        if self._intake.may_dispatch:
            self._transport.flush()
        for reply, answer in answers:
            reply(answer)
        self._intake.succeed()  # only now, or an error above would leave its callers waiting
        self.cache.tidy()
        if self._store.wants_fold and not self._intake.is_backing_off:
            try:
                self._store.fold_slice()
            except StoreFull as error:
                self._intake.rest(error, turn.now.uptime)
        if turn.blob_io is not None:
            turn.blob_io.empty_trash()

    def _roll_back(self, error: StoreFull) -> None:
        """Put the live state back to what the store holds."""
        self.cache.evict(list(self.cache.touched))
        self.turn.reset()
        self._background.roll_back()
        self._recover_from = 1
        for request, reply, _ in self._intake.fail(error, self.turn.now.uptime):
            router.answer_without_commit(self.turn, request, reply, error)

    def unload(self) -> None:
        """Let go of every workflow, as the engine stops. The collector would do that noisily."""
        self.cache.evict(list(self.cache.live))
        self.turn.messages.clear()
        self._background.roll_back()
        self._run_actors()

    def dismiss(self, rejected: Rejection) -> None:
        """Answer every caller that still waits."""
        for reply in [*self.turn.waits.take_all(), *(asked[1] for asked in self._intake.abandon())]:
            reply(rejected)
