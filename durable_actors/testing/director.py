"""Decides what happens next in a virtual engine: a turn, a jump in time, or a restart.

Every request is followed by all that can happen without time passing, so a test always looks
at an engine that is at rest.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from durable_actors.model import actor_requests, requests
from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import Refused
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request
from durable_actors.model.settings import Settings
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.kind import INSTANCES
from durable_actors.runtime.tables.actors.records import ActorRecord
from durable_actors.testing import explanations
from durable_actors.testing.attempts import close_event_loop
from durable_actors.testing.clock import VirtualClock
from durable_actors.testing.errors import Stuck
from durable_actors.testing.faults import Injector
from durable_actors.testing.mocks import MockedRegistry
from durable_actors.testing.replays import Checker
from durable_actors.testing.stage import Stage
from durable_actors.testing.worker import Calls, InlineWorker
from durable_actors.workflow.run import refuse_in_workflow

#: What is due this soon counts as due now, because the runtime gives zero delays a microsecond.
SLACK = 4e-4
#: One turn may run thousands of methods. Towards `max_turns`, this many count as a turn.
METHODS_PER_TURN = 10
#: Every commit is synced, which is free in memory.
_MEMORY = "/dev/shm"


class Director:
    def __init__(
        self,
        registry: MockedRegistry,
        settings: Settings,
        clock: VirtualClock,
        random: Random,
        injector: Injector,
        max_turns: int,
    ) -> None:
        self.registry = registry
        self.injector = injector
        self.calls: Calls = {}
        self._settings = settings
        self.clock = clock
        self._random = random
        self._max_turns = max_turns
        self._checker = Checker()
        #: What was last seen of each actor, to tell whether it has taken a step.
        self._records: dict[Address, ActorRecord] = {}
        #: The requests under way and their answers: the test's, and perhaps an activity's.
        self._asked: list[tuple[Request[Any], list[object]]] = []
        self._is_closed = self._is_in_activity = self._has_stepped = False
        with contextlib.ExitStack() as undo:
            parent = _MEMORY if os.access(_MEMORY, os.W_OK) else None
            folder = tempfile.TemporaryDirectory(prefix="durable-actors-", dir=parent)
            self._path = Path(undo.enter_context(folder)) / "store"
            # With a factory, the runner leaves the thread's own event loop alone.
            self._event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            undo.callback(close_event_loop, self._event_loop)
            self._open()
            undo.callback(lambda: self._stage.crash())
            self._undo = undo.pop_all()

    def submit(self, request: Request[Any], reply: Reply, timeout: float | None = None) -> None:
        """Run until the request is answered, or until `timeout` of virtual time has passed."""
        self._check_caller(may_be_activity=True)
        if isinstance(request, requests.AskUpdate) and not request.is_kept:
            request.key = self._random.randbytes(12).hex()  # it goes into the history
        if isinstance(request, requests.AskQuery | requests.AskUpdate):
            self._checker.on_asked(request)
        answers: list[object] = []
        self._asked.append((request, answers))
        self._stage.loop.requests.append((request, answers.append, None))
        try:
            if self._is_in_activity:
                self._answer_activity(lambda: bool(answers))
            else:
                self._run(math.inf if timeout is None else timeout, lambda: bool(answers), request)
                self._run(0)
        finally:
            self._asked.pop()
            if not answers and isinstance(request, requests.Waiting):
                self._stage.loop.services.pending.end(request.number, request.ticket, None)
        if answers and answers[0] is not None:
            reply(answers[0])

    def advance(self, length: float) -> None:
        self._check_caller()
        self._run(length)

    def restart(self, registry: MockedRegistry, downtime: float) -> None:
        self._check_caller()
        self._turn()  # or the time since the last turn would be downtime
        self.registry = registry
        self._reopen(downtime)
        self._run(0)

    def close(self) -> None:
        if not self._is_closed:
            self._check_caller()
            self._is_closed = True
            self._undo.close()

    def _check_caller(self, may_be_activity: bool = False) -> None:
        refuse_in_workflow()
        if self._is_closed:
            raise Refused("the engine is closed")
        if self._is_in_activity and not may_be_activity:
            raise Refused("an activity cannot advance, restart or close a VirtualEngine")

    def _open(self) -> None:
        clock, registry = self.clock, self.registry
        self._stage = Stage(self._path, clock, registry, self._settings, self._random)
        cache = self._stage.loop.cache
        cache.services.method_auditors.append(partial(self._checker.check_ended_method, cache))
        self._worker = InlineWorker(
            self._stage, clock, registry, self.injector, self.calls, self._event_loop
        )
        for request, answers in self._asked:
            if not answers:  # a client would send it again
                self._stage.loop.requests.append((request, answers.append, None))

    def _reopen(self, downtime: float) -> None:
        self._stage.loop.commit(is_last=True)  # or time since the last write would be downtime
        self._stage.crash()
        self.clock.advance(downtime)
        self._open()

    def _run(
        self,
        length: float,
        is_done: Callable[[], bool] = lambda: False,
        request: Request[Any] | None = None,
    ) -> None:
        clock, turns = self.clock, 0
        end = clock.ticks() + length
        while not is_done():
            wait = min(self._stage.time_to_wait(), self._worker.time_to_wait())
            if wait == math.inf and end == math.inf:
                raise Stuck(self._explain("nothing more can happen", request))
            if clock.ticks() + wait > end + SLACK:
                return clock.advance(end - clock.ticks())
            # A wait with an end gets there, unless time stands still.
            turns = 1 if wait > SLACK and end < math.inf else turns + 1
            if turns > self._max_turns:
                still = "" if end == math.inf else " in which no time passed"
                problem = f"gave up after {self._max_turns:,} turns (max_turns){still}"
                raise Stuck(self._explain(problem, request))
            clock.advance(wait)
            self._work()
            # A lost result would be a further fault of its activity, which has a limit on those.
            self._turn(may_be_lost=not (self._stage.queues.reports or self._worker.is_taking_time))
            turns += self._stage.methods_run // METHODS_PER_TURN
            if self._has_stepped and not self._worker.is_taking_time:
                self._has_stepped = False
                if self.injector.wants_restart():
                    self._reopen(0)

    def _work(self) -> None:
        self._is_in_activity = True
        try:
            self._worker.work()
        finally:
            self._is_in_activity = False

    def _turn(self, may_be_lost: bool = False) -> None:
        if not self._stage.turn(partial(self._may_commit, may_be_lost), self._check):
            self._stage.crash()
            self._open()
        if not self._is_in_activity:  # where it would only fail the attempt
            self._checker.raise_findings()

    def _may_commit(self, may_be_lost: bool) -> bool:
        stage = self._stage
        self.injector.excuse(stage)
        actors = list(stage.loop.cache.touched(LiveActor)) if stage.methods_run else []
        return not (may_be_lost and actors and self.injector.loses_commit(actors))

    def _check(self) -> None:
        for actor in self._stage.loop.cache.touched(LiveActor):
            record = copy.copy(actor.record) if actor.exists else None
            self._has_stepped |= self._records.pop(actor.address, None) != record
            if record is not None:
                self._records[actor.address] = record
        for instance in self._stage.loop.cache.touched(Instance):
            self._has_stepped |= self._checker.check(instance)

    def _answer_activity(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not self._stage.loop.requests:
                raise Stuck("an activity cannot wait for a VirtualEngine, which runs it in-line")
            self._turn()

    def _explain(self, problem: str, request: Request[Any] | None) -> str:
        cache = self._stage.loop.cache
        subjects: Sequence[int | Address]
        if isinstance(request, actor_requests.AwaitAnswer):
            subjects = request.actors
        elif isinstance(request, actor_requests.ReadActorStream):
            subjects = [(request.actor, request.id)]
        elif isinstance(request, requests.Addressed):
            subjects = [request.number]
        else:
            live = [each for each in cache.live.values() if isinstance(each, Instance | LiveActor)]
            found = next(filter(_is_busy, live), next(iter(live), None))
            subjects = [] if found is None else [getattr(found, "address", found.number)]
        waits = f": {explanations.waits(cache.services, subjects)}" if subjects else ""
        return f"{problem}, at {self.clock.now:%Y-%m-%d %H:%M:%S} of virtual time{waits}"


def _is_busy(hosted: Instance | LiveActor) -> bool:
    is_actor = isinstance(hosted, LiveActor)
    return hosted.record.busy if is_actor else INSTANCES.residency(hosted) == "busy"
