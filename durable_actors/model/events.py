"""What a run's history is made of.

A history is a list of entries, one for each commit that touched the run. Read in order,
its events form steps: one *input*, then the *commands* that the workflow answered with.

An input that arrives while the workflow cannot run is followed by `Held` instead. Each
`Released` later stands for the oldest held input, and is followed by its commands. So a
history always says exactly which input caused which commands.

Signals that pile up wait in the instance's *backlog*, outside any history. A step that needs one of
those ends early, with `SignalWanted`, and the next input is the `SignalRead` that answers it.

Tags and field order are the stored format. Add fields at the end, with a default.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

from durable_actors.model.actors.changes import ActorSnapshot, Changes, MethodCall
from durable_actors.model.failures.failure import Failure
from durable_actors.model.labels import Tag
from durable_actors.model.options import NO_OPTIONS, Options
from durable_actors.model.payloads.fields import EngineBytes, Payload, UserText

#: Each entry has the version that wrote it, and each run the `rules` that it began under. What
#: differs under version 1 is listed in `docs/store-format.md`.
VERSION = 2

#: In place of a signal's `expected`, once it has been set aside. No later deploy is to blame then.
NEVER_FITTED = b"-"

Headers = dict[str, str] | None
Ending = Literal["completed", "failed", "cancelled", "terminated", "continued"]


class _Event(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Created(_Event, tag=0):
    """The first event of every run."""

    workflow: str
    arguments: Payload
    run_id: str
    delay: float = 0.0
    options: Options = NO_OPTIONS
    #: The options came from a parent's `ctx.call`, so later runs keep them.
    pinned: bool = False
    attempt: int = 1
    #: When `total_timeout` ends, on the engine clock.
    deadline: float | None = None
    headers: Headers = None
    #: Of the workflow. 0 is the latest that the engine has.
    version: int = 1
    #: The `VERSION` under which the run began. It keeps those rules wherever replay needs them.
    rules: int = 1
    #: Of the workflow's parameters, when the run was created.
    defaults: dict[str, bytes] | None = None
    #: If earlier runs have left a backlog: the number of the last signal before this run.
    last_signal: int = 0
    #: Goes into the ids of its children, so that those do not give away arguments that a codec
    #: hides. With None, as in format 1, its calls are known by their positions.
    salt: bytes | None = None
    #: A digest of the classes of the workflow's parameters, when the arguments arrived.
    expected: EngineBytes = b""
    #: If `workflow` names an async method: its actor.
    actor: ActorSnapshot | None = None
    #: That of the `Closed` of the run that it continues.
    lineage: bytes | None = None


# Inputs. `call` is the position of the command that an event belongs to, from 1.


class Started(_Event, tag=1):
    pass


class CallCompleted(_Event, tag=2):
    call: int
    value: Payload


class CallFailed(_Event, tag=3):
    call: int
    failure: Failure
    attempts: int = 1
    #: The engine would not carry the call out; `failure.type` names one of our errors.
    refused: bool = False


class CallCancelled(_Event, tag=4):
    call: int


class TimerFired(_Event, tag=5):
    """A sleep ended, or a receive reached its deadline."""

    call: int


class SignalReceived(_Event, tag=6):
    """Signals are numbered in their order, on from the run's `last_signal`."""

    name: str
    value: Payload
    headers: Headers = None
    #: A digest of the type that the workflow expected when it arrived, if that was known.
    expected: EngineBytes = b""
    #: See `ids.of_key`.
    key: int = 0
    #: The number under which it was set aside, if it is offered again because its type has changed.
    replaces: int = 0


class CancelRequested(_Event, tag=7):
    cause: Literal["cancel", "timeout"]
    #: Neither its parent nor its remote caller asked for it, so no redrive takes it back.
    is_from_outside: bool = False


class UpdateAccepted(_Event, tag=8):
    key: str
    name: str
    arguments: Payload
    #: The key is the user's, so the outcome is kept for as long as the instance.
    is_kept: bool = False
    headers: Headers = None


class UndosRedriven(_Event, tag=9):
    """Reopens a run that has closed, for the undos that did not succeed."""


class SignalQueued(_Event, tag=10):
    """A signal has arrived, and its value is in the backlog."""

    name: str


class SignalRead(_Event, tag=11):
    """The oldest signal in the backlog that was wanted. `signal` is 0 if there is none."""

    name: str
    signal: int = 0
    value: Payload = b""
    headers: Headers = None
    expected: EngineBytes = b""
    key: int = 0

    def as_received(self) -> SignalReceived:
        return SignalReceived(self.name, self.value, self.headers, self.expected, self.key)


# Commands. `line` is the source line that issued one, as "file.py:12".


class ActivityScheduled(_Event, tag=20):
    call: int
    line: str
    name: str
    arguments: Payload
    options: Options = NO_OPTIONS
    headers: Headers = None
    #: It was called by its name alone, so nobody has checked the arguments.
    is_named: bool = False
    #: The module and digest of the function that was called. None is the registered one's.
    home: str | None = None
    #: Its count among the run's equal calls, from 1; see `ids.py`. 0 in a run without a `salt`.
    occurrence: int = 0
    #: See `ids.py`. It is empty if the arguments are in their canonical form, and so give it.
    digest: bytes = b""
    #: It has objects, and was called through a declaration. Their classes need not be the worker's.
    is_declared: bool = False


class ChildScheduled(_Event, tag=21):
    call: int
    line: str
    name: str
    arguments: Payload
    id: str
    options: Options = NO_OPTIONS
    pinned: bool = False
    headers: Headers = None
    version: int = 1
    #: An undo that failed is made again, so this redrives the child that it had started.
    is_again: bool = False
    #: As for an activity; and the id of the child's first run, which format 1 did not record.
    occurrence: int = 0
    run_id: str = ""
    digest: bytes = b""


class TimerStarted(_Event, tag=22):
    call: int
    line: str
    #: A length, or with `wall` a moment in seconds since 1970.
    seconds: float
    wall: bool = False


class ReceiveStarted(_Event, tag=23):
    call: int
    line: str
    name: str
    timeout: float | None = None


class SignalSent(_Event, tag=24):
    call: int
    line: str
    name: str
    target: str
    value: Payload
    headers: Headers = None


class ValueRecorded(_Event, tag=25):
    call: int
    line: str
    value: Payload
    failure: Failure | None = None


class CancelCall(_Event, tag=26):
    call: int
    line: str
    #: True for `Task.cancel()`. The run's own cancellation spares abandoned calls.
    explicit: bool = True


class SignalTaken(_Event, tag=27):
    """`call` is 0 when a handler took it."""

    call: int
    line: str
    name: str
    signal: int


class SignalSetAside(_Event, tag=28):
    call: int
    line: str
    name: str
    signal: int
    reason: UserText


class Closed(_Event, tag=29):
    """The last event of a run. `value` is its result, or the next run's arguments."""

    ending: Ending
    value: Payload = b""
    failure: Failure | None = None
    reason: UserText = ""
    #: The workflow of the next run, when the ending is "continued".
    name: str = ""
    notes: tuple[UserText, ...] = ()
    version: int = 1
    #: The calls whose failure ended the run.
    failed_calls: tuple[int, ...] = ()
    #: The engine chose this ending, not the workflow.
    is_imposed: bool = False
    #: Some undos failed or were cut short, and `reason` names them.
    has_undos_left: bool = False
    #: Those of an async method that has returned, with its result.
    changes: Changes | None = None
    #: A child has ended with undos left, or with such a child of its own.
    has_owing_child: bool = False
    #: For the next run: what the UUIDs of the branch that continued would have followed from.
    lineage: bytes | None = None

    @property
    def owes_undos(self) -> bool:
        """Another attempt would then build on what this one has left half undone."""
        return self.has_undos_left or self.has_owing_child


class WaitStarted(_Event, tag=30):
    """`wait_until`."""

    call: int
    line: str
    timeout: float | None = None


class WaitEnded(_Event, tag=31):
    call: int
    line: str


class UpdateCompleted(_Event, tag=32):
    key: str
    name: str
    line: str
    value: Payload = b""
    failure: Failure | None = None


class ActorsCalled(_Event, tag=33):
    """A tell is settled once its message is taken, and a lock once it is granted.

    A `CancelCall` gives a lock up. Of any other call it ends only the wait.
    """

    call: int
    line: str
    #: That of the method, or else the same as `kind`.
    name: str
    kind: Literal["ask", "tell", "atomic", "lock"]
    calls: list[MethodCall]
    #: As for an activity. The keys of an async method's calls follow from these.
    occurrence: int = 0
    digest: bytes = b""
    delay: float = 0.0
    is_undo: bool = False
    #: Its method has run and failed, and is to be redriven.
    is_again: bool = False


class WorkflowTold(_Event, tag=34):
    """It starts an instance that has no parent, and is settled once that exists."""

    call: int
    line: str
    name: str
    arguments: Payload
    version: int
    delay: float
    #: None if the id is to follow from the run's.
    id: str | None
    occurrence: int = 0
    digest: bytes = b""


# Marks. Replay does not compare them.


class Listening(_Event, tag=40):
    """Whether a branch is blocked on a receive, so that waits can be shown without code."""

    call: int
    active: bool


class Held(_Event, tag=41):
    #: The input had gone ahead of those that were held already, and stays there.
    is_first: bool = False


class Released(_Event, tag=42):
    pass


class PatchMarked(_Event, tag=43):
    name: str
    line: str
    is_deprecated: bool = False


class Redriven(_Event, tag=44):
    """The run's timeouts, and the deadlines of these calls, count from here."""

    calls: tuple[int, ...]


class Undoing(_Event, tag=45):
    """The run's undos begin here."""


class Matched(_Event, tag=46):
    """Whether a failure's class, stored as "home name", was the one that `matches` asked about."""

    stored: str
    is_same: bool


class Hastened(_Event, tag=47):
    """The back-off before the run ends here."""


class Delivered(_Event, tag=48):
    """A value reached the workflow in another form than it was stored in."""

    #: 0 for the run's arguments, a signal's number, an update's key, or minus a call's position.
    key: int | str
    #: Plain data, as it was once validated. Replay reads this in its place.
    value: Payload = b""
    #: The workflow had no annotation for an object, and so got plain data.
    is_stripped: bool = False
    #: If the validated form cannot be stored, its `sketch`, which a replay must give again.
    sketch: Payload = b""


class Validated(_Event, tag=51):
    """A worker has validated the plain arguments of a call. A redrive passes on this form."""

    call: int
    arguments: Payload


class Recalled(_Event, tag=52):
    """As `Delivered`, by a step that a bug or a redrive has undone.

    The step validates the data anew. It takes this form only if a check has lapsed meanwhile.
    """

    key: int | str
    value: Payload


class SignalReturned(_Event, tag=49):
    """A failure cut its handler short before that had any effect, so it is unread again."""

    signal: int
    name: str


class SignalWanted(_Event, tag=50):
    """The step needs the backlog's oldest signal of this name, from number `first` to `last`."""

    name: str
    line: str
    first: int
    last: int


# Metadata comes out of a step like a command, but is stored beside the history.


class ProgressSet(_Event):
    value: Payload


class TagsSet(_Event):
    tags: dict[str, Tag | None]


class MemoSet(_Event):
    memo: dict[str, bytes]


class Published(_Event):
    stream: str
    value: Payload


class Noted(_Event):
    text: str
    #: What has happened, with none of the user's data, for a log that may not have `text`.
    gist: str = ""


Settlement = CallCompleted | CallFailed | CallCancelled
Input = (
    Started
    | Settlement
    | TimerFired
    | SignalReceived
    | SignalQueued
    | SignalRead
    | CancelRequested
    | UpdateAccepted
    | UndosRedriven
)
#: Commands that may have a timer.
Timed = TimerStarted | ReceiveStarted | WaitStarted
#: Commands that stay open until they are settled.
Opening = ActivityScheduled | ChildScheduled | Timed | SignalSent | ActorsCalled | WorkflowTold
Command = (
    Opening
    | ValueRecorded
    | CancelCall
    | SignalTaken
    | SignalSetAside
    | WaitEnded
    | UpdateCompleted
    | Closed
)
Metadata = ProgressSet | TagsSet | MemoSet | Published | Noted
#: The marks that the workflow's steps make.
Mark = Listening | PatchMarked | Undoing | Matched | Delivered | SignalReturned | SignalWanted
Output = Command | Mark | Metadata
Event = (
    Created | Input | Command | Mark | Held | Released | Redriven | Hastened | Validated | Recalled
)

INPUTS = frozenset(Input.__args__)
COMMANDS = frozenset(Command.__args__)


def is_one_way(command: object) -> bool:
    """Whether a call has no result, so that it has had its effect unless it is refused."""
    if isinstance(command, ActorsCalled):
        return command.kind == "tell"
    return isinstance(command, SignalSent | WorkflowTold)


def recalled(undone: Iterable[object]) -> list[Recalled]:
    marks = (each for each in undone if isinstance(each, Delivered))
    return [Recalled(each.key, each.value) for each in marks if each.value]


class Entry(msgspec.Struct, array_like=True, gc=False):
    """The events that one commit added to a run, and the time on both clocks."""

    version: int
    wall: float
    elapsed: float
    events: list[Event]
