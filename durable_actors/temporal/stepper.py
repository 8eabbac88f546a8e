"""Steps the machine so that it decides under Temporal's replay as it did live.

Temporal replays by running the host again, so the machine gets the same inputs unasked. What it
decided by itself is another matter. Patches are Temporal's. The values of `ctx.record`, and which
signals were set aside, go through a local activity, whose result Temporal keeps as a marker.

A marker can only be awaited, and a step cannot wait. So a replayed step that misses a decision
halts; the marker is fetched, and a new machine is taken through the inputs so far.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import timedelta

import msgspec
from temporalio import activity, workflow
from temporalio.common import RawValue

from durable_actors.model.events import Input, Output, PatchMarked, SignalSetAside, ValueRecorded
from durable_actors.temporal import payloads
from durable_actors.workflow.machine import Drift, Machine

_DECISIONS = (ValueRecorded, SignalSetAside)
_RECORD = "durable_actors.record"


class _Marker(msgspec.Struct):
    decisions: list[ValueRecorded | SignalSetAside] = []
    #: The time of the step, and how many steps just before it had that time too. A query can split
    #: the workflow task at the marker, and replay gives both halves the time of the second.
    wall: float = 0.0
    alike: int = 0


@activity.defn(name=_RECORD)
async def record(decisions: RawValue) -> RawValue:
    return decisions


class _Markers(dict[str, PatchMarked]):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def __contains__(self, name: object) -> bool:
        # The SDK finds the workflow through the running loop, which a step hides.
        hidden = asyncio._get_running_loop()
        asyncio._set_running_loop(self._loop)
        try:
            return workflow.patched(str(name))
        finally:
            asyncio._set_running_loop(hidden)


class _Past:
    def __init__(self) -> None:
        self.values: dict[int, ValueRecorded] = {}
        self.set_aside: dict[int, SignalSetAside] = {}
        self.markers: dict[str, PatchMarked] = _Markers()
        self.version = 1

    def matched(self, stored: str) -> bool | None:
        return None


class Stepper:
    def __init__(self, build: Callable[[], Machine]) -> None:
        self._build = build
        self.machine = build()
        self._past = _Past()
        self._replayed: list[tuple[Input, float]] = []
        self._wall, self._alike = 0.0, 0
        #: A step waits for its marker, so what the machine holds may yet be decided otherwise.
        self.is_unsettled = False

    async def step(self, event: Input) -> list[Output]:
        self.is_unsettled = True
        outputs = await self._step(event)
        self.is_unsettled = False
        return outputs

    async def _step(self, event: Input) -> list[Output]:
        wall = workflow.time()
        while workflow.unsafe.is_replaying():
            try:
                outputs = self._replay(event, wall)
            except Drift:
                if not self.machine.run.misses_decision:
                    raise
                wall = await self._recall() or wall
            else:
                self._replayed.append((event, wall))
                return outputs
        self._replayed.clear()
        self._wall, self._alike = wall, self._alike + 1 if wall == self._wall else 0
        outputs = self.machine.step(event, wall)
        await self._remember(outputs)
        return outputs

    def _replay(self, event: Input, wall: float) -> list[Output]:
        self.machine.run.past = self._past
        try:
            return self.machine.step(event, wall)
        finally:
            self.machine.run.past = None

    async def _recall(self) -> float:
        """Learn the decisions of the step that halted, and return its time."""
        marker = await _through_marker(_Marker())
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

    async def _remember(self, outputs: list[Output]) -> None:
        """Write markers in the order in which replay will ask for them."""
        decisions = [output for output in outputs if isinstance(output, _DECISIONS)]
        for output in outputs:
            if isinstance(output, PatchMarked):
                (workflow.deprecate_patch if output.is_deprecated else workflow.patched)(
                    output.name
                )
            elif decisions and output is decisions[0]:
                await _through_marker(_Marker(decisions, self._wall, self._alike))


async def _through_marker(marker: _Marker) -> _Marker:
    kept = await workflow.execute_local_activity(
        record, payloads.write(marker), start_to_close_timeout=timedelta(seconds=10)
    )
    return payloads.read(kept, _Marker)
