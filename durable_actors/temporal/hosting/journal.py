"""Keeps each step of a run in Temporal's history, and replays the run against that.

By itself Temporal compares only the kinds and names of commands, shows a replaying workflow none of
their arguments, and takes a new timeout or tag for a change. So what a live step gave goes through
a local activity, whose result Temporal keeps as a marker. A replayed step first fetches that
marker. The machine is then compared with it just as on the embedded engine, and the host carries
out the recorded commands, so that Temporal sees what it saw the first time.

A large value is in Temporal's history anyway, so a marker has only its digest. It is fetched only
if the code now gives other bytes, which may yet be the same value.

A marker also has what only a live worker can decide: how the step's commands are shared among
workflow tasks, and which of its sends found no room. One that does not fit its own task is written
in parts, a task for each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from temporalio import activity, exceptions, workflow
from temporalio.common import RawValue

from durable_actors.model import events
from durable_actors.model.events import Closed, Entry, Input, Output, Published
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.headroom import SMALL_RESULT_BYTES, Addition
from durable_actors.temporal.hosting.budget import EVENT_BYTES, Budget, Cost, total
from durable_actors.temporal.payloads import DIGEST, Declined, digest
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Step

#: Why an input is not for the machine after all, or None.
Objection = Callable[[], Declined | None]
#: Takes the next input if that is a signal.
Following = Callable[[], events.SignalReceived | None]
#: The values that the run has sent, by their digests.
ReadOriginals = Callable[[], dict[bytes, bytes]]
#: Makes room in the histories of other instances, and says what each addition would exceed.
Reserve = Callable[[Sequence[Addition]], list[str]]

#: The most bytes of values that a marker repeats: of one that Temporal has too, and in all.
_VALUE_BYTES, _STEP_BYTES = 1024, 256 * 1024
_PART_BYTES = 2_000_000
#: So that the steps of one marker take far less than the 2 s that the SDK allows.
_MOST_UNREAD = 1_000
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
    #: How many signals came just before the step's input, and gave nothing. They need no markers.
    unread: int = 0
    #: How many outputs each workflow task carries out, and their cost.
    shares: list[tuple[int, Cost]] = []
    #: What each send that is refused would have exceeded, by its call.
    refusals: dict[int, str] = {}
    #: The asks and children that the run has begun to await, if an actor may be waiting for it.
    awaited: list[int] = []
    #: In place of all the above: how many parts of a marker follow, or one of those parts.
    parts: int = 0
    part: bytes = b""


class Stepped(NamedTuple):
    """What the host is to do for one step."""

    #: The outputs for each workflow task, and their cost.
    shares: Sequence[tuple[list[Output], Cost]] = ()
    refusals: dict[int, str] = {}  # noqa: RUF012
    declined: Declined | None = None
    awaited: Sequence[int] = ()


class Surroundings(NamedTuple):
    """What a journal needs of its host."""

    originals: ReadOriginals
    budget: Budget
    reserve: Reserve
    #: It runs an async method, or descends from a run that does.
    is_under_method: bool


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


class Journal:
    def __init__(self, machine: Machine, surroundings: Surroundings) -> None:
        self._machine = machine
        self._read_originals, self._budget, self._reserve, self._is_under_method = surroundings
        self._awaited: set[int] = set()
        self._originals: dict[bytes, bytes] | None = None
        #: The step that is being replayed. Replay is handed one at a time, and ends at None.
        self._step: Step | None = None
        steps = iter(lambda: self._step, None)
        self._replay: Iterator[None] | None = replaying(machine, steps, self._apply)
        #: What the machine gave for that step.
        self._issued: list[Output] = []

    async def step(self, event: Input, objection: Objection, following: Following) -> Stepped:
        while self._replay is not None and workflow.unsafe.is_replaying():
            if (marker := await self._read()).declined:
                return Stepped(declined=marker.declined)
            if marker.version:
                self._awaited.update(marker.awaited)
                for _ in range(marker.unread):
                    self._step_again(self._replay, event, _Marker(marker.version, marker.wall))
                    signal = following()
                    assert signal is not None
                    event = signal
                return _stepped(marker, self._step_again(self._replay, event, marker))
        if self._replay is not None:
            self._step = None
            next(self._replay, None)
            self._replay = self._originals = None
        marker = _Marker(events.VERSION, workflow.time(), objection())
        outputs = [] if marker.declined else self._machine.step(event, marker.wall)
        while isinstance(event, events.SignalReceived) and not outputs:
            if marker.unread == _MOST_UNREAD or (signal := following()) is None:
                break
            marker.unread += 1
            outputs = self._machine.step(signal, marker.wall)
        self._fill(marker, outputs)
        if self._is_under_method:
            awaited = self._machine.awaited(has_waiter=True).get(0, [])
            marker.awaited = [call for call in awaited if call not in self._awaited]
            self._awaited.update(marker.awaited)
        await self._write(marker, outputs := _in_order(outputs))
        return _stepped(marker, outputs)

    async def _write(self, marker: _Marker, outputs: list[Output]) -> None:
        budget = self._budget
        costs, size = budget.costs(outputs), len(msgspec.msgpack.encode(marker)) + EVENT_BYTES
        is_last = bool(outputs) and isinstance(outputs[-1], Closed)
        # The server does not terminate a run for the event that closes it.
        budget.check_history(total([*costs[: len(costs) - is_last], Cost(1, size)]), is_last)
        marker.refusals = self._make_room(outputs)
        size += len(msgspec.msgpack.encode(marker.refusals))
        if size <= _PART_BYTES and budget.has_room(size):
            marker.shares = budget.plan(costs, budget.spent.size + size)
            await self._keep(marker)
            return
        marker.shares = budget.plan(costs, min(size, _PART_BYTES))
        whole = msgspec.msgpack.encode(marker)
        starts = range(0, len(whole), _PART_BYTES)
        await self._keep(_Marker(parts=len(starts)))
        for start in starts:
            await budget.next_task()
            await self._keep(_Marker(part=whole[start : start + _PART_BYTES]))

    async def _read(self) -> _Marker:
        marker, parts = await self._keep(_Marker()), []
        for _ in range(marker.parts):
            await self._budget.next_task()
            parts.append((await self._keep(_Marker())).part)
            if not parts[-1]:  # its worker died before the last part
                return _Marker()
        return msgspec.msgpack.decode(b"".join(parts), type=_Marker) if parts else marker

    async def _keep(self, marker: _Marker) -> _Marker:
        kept = await keep(payloads.pack(marker))
        self._budget.spend(Cost(1, payloads.size(kept) + EVENT_BYTES))
        return payloads.unpack(kept, _Marker)

    def _make_room(self, outputs: list[Output]) -> dict[int, str]:
        """Ask for what a step adds to other instances, and return the sends that are refused."""
        parent, last = workflow.info().parent, outputs[-1] if outputs else None
        if parent and isinstance(last, Closed) and last.ending == "completed":
            size = payloads.most_bytes(last.value)
            result = Addition(parent.workflow_id, size, limits.FOR_RESULTS, parent.run_id)
            if size > SMALL_RESULT_BYTES and (excess := self._reserve([result])[0]):
                raise Drift(str(limits.no_room(parent.workflow_id, "its result", excess)))
        sends: dict[int, Addition] = {}
        for each in outputs:
            if isinstance(each, events.SignalSent) and self._is_sent(each):
                target, size = each.target, payloads.most_bytes(each.value)
            elif isinstance(each, events.ActorsCalled):
                call = each.calls[0]
                target = mail.entity_id((call.actor, call.id))
                size = len(call.arguments) + mail.ITEM_BYTES
            else:
                continue
            sends[each.call] = Addition(target, size, limits.FOR_MESSAGES)
        answers = zip(sends, self._reserve([*sends.values()]) if sends else (), strict=True)
        return {call: excess for call, excess in answers if excess}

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
            if each.value.startswith(DIGEST):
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
            if (field := _VALUE_FIELDS.get(type(each))) and getattr(each, field).startswith(DIGEST)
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


def _in_order(outputs: list[Output]) -> list[Output]:
    """The order in which replay gives the outputs of a step, so that both share them out alike."""
    ranks: dict[type, int] = {events.TagsSet: 0, events.MemoSet: 1, Published: 2, Closed: 5}
    return sorted(outputs, key=lambda o: ranks.get(type(o), 4 if isinstance(o, _UNRECORDED) else 3))


def _stepped(marker: _Marker, outputs: list[Output]) -> Stepped:
    """The last task gets all that is left, since today's code may give other unrecorded outputs."""
    *earlier, (_, last_cost) = marker.shares or [(0, Cost())]
    closing = [outputs.pop()] if outputs and isinstance(outputs[-1], Closed) else []
    shares, start = [], 0
    for count, cost in earlier:
        shares.append((outputs[start : start + count], cost))
        start += count
    shares.append((outputs[start:] + closing, last_cost))
    return Stepped(shares, marker.refusals, marker.declined, marker.awaited)
