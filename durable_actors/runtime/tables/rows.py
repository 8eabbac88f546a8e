"""What is stored beside the histories."""

from __future__ import annotations

import msgspec

from durable_actors.model.events import ActivityScheduled
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import CatchUpPolicy, Firing, Overlap, Status
from durable_actors.model.labels import Tag, tag_text
from durable_actors.model.payloads.fields import EngineBytes, Payload, UserText
from durable_actors.model.requests import HandlerResult, Ref
from durable_actors.model.timetable import Timetable
from durable_actors.runtime.clock import Now

#: The name of an index: its kind, and up to two words.
Term = tuple[str, str, str]


class CallRef(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One call of one run of one instance."""

    number: int
    run: int
    call: int


class MethodRef(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Ties an instance to the actor whose async method it runs."""

    number: int
    actor: str
    id: str
    #: That of the state which it began with, or 0 if the actor had none.
    revision: int
    #: That of the class which it began under.
    version: int
    #: The actor still needs it, if only to redrive it, so no retention or filter purges it.
    is_kept: bool = True


class Meta(msgspec.Struct, array_like=True):
    now: Now
    last_number: int


class Record(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True):
    """An instance. A change makes a new record, which is how its actor knows to store it."""

    id: str
    workflow: str
    run_id: str
    created: float
    status: Status = Status.RUNNING
    run: int = 1
    #: The oldest run whose history is kept.
    oldest_run: int = 1
    #: An engine must look at it on opening: it has activities to hand out, or is blocked.
    busy: bool = False
    closed: float | None = None
    #: The uptime at which it was closed with nothing left running. Retention counts from then.
    done_at: float | None = None
    calls_done: int = 0
    attempts: int = 1
    #: Its alarms on the engine clock and the wall clock. Either may be early, never late.
    due: float | None = None
    due_wall: float | None = None
    parent: CallRef | None = None
    parent_id: str | None = None
    reason: UserText = ""
    #: The fingerprint of the code that was too slow, if that is why it is blocked.
    slow_code: EngineBytes | None = None
    #: The uptime at which cleanup after a cancel is cut short.
    cleanup_until: float | None = None
    #: Signals left at the close, by name.
    unread: dict[str, int] = {}
    set_aside: dict[str, int] = {}
    notes: list[UserText] = []
    version: int = 1
    is_paused: bool = False
    tags: dict[str, Tag] = {}
    memo: dict[str, bytes] = {}
    #: The number of the schedule that started it.
    schedule: int | None = None
    #: For a redrive, the sends that were open when it closed: those whose outcome is still on
    #: its way, each with the run that it is addressed to, and those that have been refused since.
    sends_in_transit: dict[int, int] = {}
    sends_refused: list[int] = []
    #: Only the background check has blocked it, so no engine need look at it on opening.
    is_blocked_by_check: bool = False
    #: Names the table with the signal keys of the instances that it has replaced.
    legacy: int | None = None
    #: Names the table of its backlog, once it has had one.
    backlog: int | None = None
    #: It was started paused, and nobody has paused or resumed it since.
    is_unreleased: bool = False
    method: MethodRef | None = None
    #: Once its run may be part of a deadlock: the calls that it awaits, by goal; see `waits.py`.
    awaited: dict[int, list[int]] | None = None
    #: Its run has been cancelled or has timed out, and is cleaning up.
    is_stopping: bool = False

    def ref(self, number: int) -> Ref:
        return Ref(number, self.created)

    def terms(self) -> set[Term]:
        """What it can be found by."""
        if not self.id:
            return set()
        terms = {("status", str(self.status), ""), ("workflow", self.workflow, "")}
        if self.tags:
            terms.update(("tag", name, tag_text(value)) for name, value in self.tags.items())
        return terms


class Schedule(msgspec.Struct, array_like=True):
    number: int
    id: str
    workflow: str
    arguments: Payload
    timetable: Timetable
    overlap: Overlap
    catch_up: CatchUpPolicy
    #: When it was created.
    anchor: float
    #: Every nominal time up to this one has been dealt with.
    last: float
    is_paused: bool = False
    due: float | None = None
    #: The numbers of its open instances, and the nominal times that wait for those to close.
    running: list[int] = []
    queued: list[float] = []
    recent: list[Firing] = []
    #: A few spans, in order, that cover every nominal time that has fired by the clock.
    spent: list[tuple[float, float]] = []
    #: Random bytes, from which its runs' ids and salts follow. Format 1 has none.
    seed: bytes = b""
    #: For the `Created` of each instance: a digest of the classes that took the arguments.
    expected: EngineBytes = b""


class KeptResult(HandlerResult):
    """The outcome of an update that had a key."""

    #: When it ended. Format 1 has none.
    uptime: float | None = None


class Origin(msgspec.Struct, array_like=True):
    """What an instance was started with. It outlives the first run's history."""

    workflow: str
    arguments: Payload


class PendingActivity(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """An activity call that has not ended, and the state of its attempts.

    It is state, not history, so a week of retries adds no event. The usual one, which
    succeeds at once, is never stored: its history says all there is to say.
    """

    run: int
    run_id: str
    command: ActivityScheduled
    #: When it was scheduled, on the engine clock.
    since: float
    attempt: int = 1
    #: When it may next be queued, on the engine clock.
    not_before: float | None = None
    #: The uptime at which its `queue_timeout` runs out.
    queue_until: float | None = None
    #: A recorded delivery is under way, so it is lost if the engine dies now.
    is_out: bool = False
    losses: int = 0
    failure: Failure | None = None
    checkpoint: bytes | None = None
    #: It was asked to stop, so it is not tried again.
    is_cancelling: bool = False
    is_stored: bool = False
    #: Those of its run.
    rules: int = 1
    #: The id of the task for `attempt`, once it has been worked out.
    task: EngineBytes = b""
    #: If its arguments were plain data: the form in which a worker has validated them.
    validated: bytes | None = None
    #: How often a worker with other code has given it back.
    refusals: int = 0
