"""Steps the machine so that it decides under Temporal's replay as it did live.

Temporal replays by running the host again, so the machine gets the same inputs unasked. Every live
step is written to the `Journal`. A run that began under version 1 has earlier steps that are not.
A patch marker shows at which step its journal begins.

Version 1 left patches to Temporal, and wrote a marker only for a step that used `ctx.record` or set
a signal aside. A marker can only be awaited, and a step cannot wait. So such a step halts when it
misses a decision; the marker is fetched, and a new machine is taken through the inputs so far.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import msgspec
from temporalio import workflow

from durable_actors.model import events
from durable_actors.model.events import Input, Output, PatchMarked, SignalSetAside, ValueRecorded
from durable_actors.model.options import Options
from durable_actors.temporal import payloads
from durable_actors.temporal.hosting.budget import Cost
from durable_actors.temporal.hosting.journal import (
    Following,
    Journal,
    Objection,
    Stepped,
    Surroundings,
    keep,
)
from durable_actors.workflow.machine import Drift, Machine, as_running_loop
from durable_actors.workflow.run import Past


def rules_of_run() -> int:
    """The version under which the running workflow began."""
    return events.VERSION if _journal_begins(0) else 1


def _journal_begins(position: int) -> bool:
    # The SDK keeps its first answer for a name, so each position has a name of its own.
    return workflow.patched(f"durable_actors.journal.{position}")


class _Decisions(msgspec.Struct):
    """A marker of version 1."""

    decisions: list[ValueRecorded | SignalSetAside] = []
    #: The time of the step, and how many steps just before it had that time too. A query can split
    #: the workflow task at the marker, and replay gives both halves the time of the second.
    wall: float = 0.0
    alike: int = 0


class _Pinned(msgspec.Struct):
    options: Options
    defaults: dict[str, bytes]


class _Patches(dict[str, PatchMarked]):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def __contains__(self, name: object) -> bool:
        # The SDK finds the workflow through the running loop, which a step hides.
        with as_running_loop(self._loop):
            return workflow.patched(str(name))


class Stepper:
    def __init__(self, build: Callable[[], Machine], surroundings: Surroundings) -> None:
        self._build, self._surroundings = build, surroundings
        self.machine = build()
        self._journal = Journal(self.machine, surroundings) if self.machine.rules > 1 else None
        #: What the steps of version 1 decided.
        self._past = Past(version=1, markers=_Patches())
        self._replayed: list[tuple[Input, float]] = []
        self._position = 0
        #: A step waits for its marker, so what the machine holds may yet be decided otherwise.
        self.is_unsettled = False

    @property
    def version(self) -> int:
        """The version under which the last step was first taken."""
        return 1 if self._journal is None else events.VERSION

    async def pin(self, options: Options) -> Options:
        """Record today's options and default arguments, or on replay return to those recorded."""
        self.is_unsettled = True
        today = _Pinned(options, self.machine.definition.parameters.defaults)
        kept = payloads.read(await keep(payloads.write(today)), _Pinned)
        self.is_unsettled = False
        self.machine.defaults = kept.defaults
        self.machine.heed(kept.options)
        return kept.options

    async def step(self, event: Input, objection: Objection, following: Following) -> Stepped:
        self.is_unsettled = True
        stepped = await self._step(event, objection, following)
        self.is_unsettled = False
        return stepped

    async def _step(self, event: Input, objection: Objection, following: Following) -> Stepped:
        wall = workflow.time()
        while self._journal is None:
            self._position += 1
            if _journal_begins(self._position):
                self._journal, self._replayed = Journal(self.machine, self._surroundings), []
                break
            try:
                if (declined := objection()) is not None:
                    return Stepped(declined=declined)
                outputs = self._replay(event, wall)
            except Drift:
                if not self.machine.misses_decision:
                    raise
                wall = await self._recall() or wall
            else:
                self._replayed.append((event, wall))
                return Stepped([(outputs, Cost())])
        return await self._journal.step(event, objection, following)

    def _replay(self, event: Input, wall: float) -> list[Output]:
        self.machine.follow(self._past)
        try:
            return self.machine.step(event, wall)
        finally:
            self.machine.follow(None)

    async def _recall(self) -> float:
        """Learn the decisions of the step that halted, and return its time."""
        marker = payloads.read(await keep(payloads.write(_Decisions())), _Decisions)
        if count := marker.alike:
            self._replayed[-count:] = [(event, marker.wall) for event, _ in self._replayed[-count:]]
        for decision in marker.decisions:
            if isinstance(decision, ValueRecorded):
                self._past.values[decision.call] = decision
            else:
                self._past.set_aside[decision.signal] = decision
        self.machine.dispose()
        self.machine = self._build()
        for event, wall in self._replayed:
            self._replay(event, wall)
        return marker.wall
