"""Keeps each step of a run in Temporal's history, and replays the run against that.

By itself Temporal compares only the kinds and names of commands, shows a replaying workflow none of
their arguments, and takes a new timeout or tag for a change. So what a live step gave goes through
a local activity, whose result Temporal keeps as a marker. A replayed step first fetches that
marker. The machine is then compared with it just as on the embedded engine, and the host carries
out the recorded commands, so that Temporal sees what it saw the first time.

A large value is in Temporal's history anyway, so a marker has only its digest. It is fetched only
if the code now gives other bytes, which may yet be the same value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import timedelta
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import activity, exceptions, workflow
from temporalio.common import RawValue

from durable_actors.model import events
from durable_actors.model.events import Closed, Entry, Input, Output, Published
from durable_actors.temporal import payloads
from durable_actors.temporal.payloads import Declined
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Step

#: Why an input is not for the machine after all, or None.
Objection = Callable[[], Declined | None]
#: The values that the run has sent, by their digests.
ReadOriginals = Callable[[], dict[bytes, bytes]]

#: The most bytes of values that a marker repeats: of one that Temporal has too, and in all.
_VALUE_BYTES, _STEP_BYTES = 1024, 256 * 1024
#: No packed value begins with this byte.
_DIGEST = b"\xc1"
_VALUE_FIELDS: dict[type, str] = {
    events.ActivityScheduled: "arguments",
    events.ChildScheduled: "arguments",
    events.SignalSent: "value",
    events.UpdateCompleted: "value",
    Published: "value",
}
#: These only show how the run is doing, so replay takes them from today's code.
_UNRECORDED = (
    events.ProgressSet,
    events.Noted,
    events.Listening,
    events.Undoing,
    events.SignalReturned,
)


class _Marker(msgspec.Struct, omit_defaults=True):
    #: 0 if its worker died before it was written. The step is then in the next one.
    version: int = 0
    wall: float = 0.0
    declined: Declined | None = None
    commands: list[events.Command | events.PatchMarked | events.Matched | events.Delivered] = []
    tags: list[events.TagsSet] = []
    memos: list[events.MemoSet] = []
    published: list[Published] = []


@activity.defn(name="durable_actors.record")
async def record(given: RawValue) -> RawValue:
    return given


async def keep(value: RawValue) -> RawValue:
    """Return `value`, or on replay what it was the first time."""
    try:
        return await workflow.execute_local_activity(
            record, value, start_to_close_timeout=timedelta(seconds=10)
        )
    except exceptions.FailureError as error:
        # An error of the SDK's own would fail the workflow, and not only its task.
        raise RuntimeError(f"a step could not be recorded, and is taken again: {error}") from None


def digest(value: bytes) -> bytes:
    return _DIGEST + blake2b(value, digest_size=16).digest()


class Journal:
    def __init__(self, machine: Machine, originals: ReadOriginals) -> None:
        self._machine, self._read_originals = machine, originals
        self._originals: dict[bytes, bytes] | None = None
        #: The step that is being replayed. Replay is handed one at a time, and ends at None.
        self._step: Step | None = None
        steps = iter(lambda: self._step, None)
        self._replay: Iterator[None] | None = replaying(machine, steps, self._apply)
        #: What the machine gave for that step.
        self._issued: list[Output] = []

    async def step(self, event: Input, objection: Objection) -> list[Output] | Declined:
        while self._replay is not None and workflow.unsafe.is_replaying():
            marker = payloads.unpack(await keep(payloads.pack(_Marker())), _Marker)
            if marker.version:
                return marker.declined or self._step_again(self._replay, event, marker)
        if self._replay is not None:
            self._step = None
            next(self._replay, None)
            self._replay = self._originals = None
        marker = _Marker(events.VERSION, workflow.time(), objection())
        outputs = [] if marker.declined else self._machine.step(event, marker.wall)
        self._fill(marker, outputs)
        await keep(payloads.pack(marker))
        return marker.declined or outputs

    def _fill(self, marker: _Marker, outputs: list[Output]) -> None:
        lists: dict[type, list[Any]] = {
            events.TagsSet: marker.tags,
            events.MemoSet: marker.memos,
            Published: marker.published,
        }
        room = _STEP_BYTES
        for output in outputs:
            if isinstance(output, _UNRECORDED):
                continue
            kept: Any = output
            if isinstance(output, Closed):
                kept = Closed(output.ending, name=output.name)
            elif isinstance(output, events.Delivered):
                kept = output if len(output.value) <= room else replace(output, value=b"")
                room -= len(kept.value)
            elif field := _VALUE_FIELDS.get(type(output)):
                value = getattr(output, field)
                limit = min(room, _VALUE_BYTES) if self._is_sent(output) else room
                if len(value) > max(limit, len(digest(b""))):
                    kept = replace(output, **{field: digest(value)})
                else:
                    room -= len(value)
            lists.get(type(output), marker.commands).append(kept)

    def _is_sent(self, output: Output) -> bool:
        """Whether Temporal's history gets its value."""
        if isinstance(output, events.SignalSent):
            return output.target != workflow.info().workflow_id
        return not isinstance(output, Published)

    def _step_again(self, replay: Iterator[None], event: Input, marker: _Marker) -> list[Output]:
        self._step = step = Step(event, Entry(marker.version, marker.wall, 0.0, []))
        step.events = [*marker.tags, *marker.memos, *marker.published, *marker.commands]
        next(replay)
        for each in marker.published:
            if each.value.startswith(_DIGEST):
                raise Drift(
                    f"the code no longer publishes what it did to the stream {each.stream!r}, and "
                    "that was too large to keep. Restore the code that this instance began with"
                )
        recorded = [each for each in step.events if not isinstance(each, Closed)]
        return recorded + [
            each for each in self._issued if isinstance(each, (*_UNRECORDED, Closed))
        ]

    def _apply(self, event: Input, wall: float) -> list[Output]:
        """Step the machine, and put values in place of digests before the two are compared."""
        assert self._step is not None
        self._issued = self._machine.step(event, wall)
        digested = [
            (each, field)
            for each in self._step.events
            if (field := _VALUE_FIELDS.get(type(each))) and getattr(each, field).startswith(_DIGEST)
        ]
        if digested:
            values = (getattr(o, f) for o in self._issued if (f := _VALUE_FIELDS.get(type(o))))
            ours = {digest(value): value for value in values}
            for each, field in digested:
                wanted = getattr(each, field)
                setattr(each, field, ours.get(wanted) or self._original(wanted))
        return self._issued

    def _original(self, wanted: bytes) -> bytes:
        """A value that is nowhere stays a digest, which is the same as no other value."""
        if self._originals is None:
            self._originals = self._read_originals()
        return self._originals.get(wanted, wanted)
