"""Judges what deployed code does to instances.

The code marks in its history each site at which a release may have a bug, and its updates show
their arithmetic. So a history alone tells which variants can replay it, without the engine's help.
"""

from durable_actors.model import events
from durable_actors.model.info import Status
from durable_actors.model.values import ANY
from durable_actors.runtime.turn.room import NO_ROOM
from tests.simulation.blobs import OUTAGE
from tests.simulation.violation import require

_ONLY_BUGGY = "only buggy code blocks"


def fits(run, release):
    """Whether the release can replay the run."""
    variant = release[run.workflow]
    return variant.bug not in run.marks and run.amount in (None, variant.amount)


def may_block(run, release):
    """A bug that the run has yet to reach can block it only by way of an input that is kept."""
    has_input = run.held > 0 or run.mailbox.wanted is not None
    return not fits(run, release) or (release[run.workflow].bug is not None and has_input)


def _is_hindered(reason):
    """It is not the code that stands in the way. Such a block ends with its cause."""
    return OUTAGE in reason or NO_ROOM in reason


def on_update_completed(run, event):
    if event.failure is None:
        _, balance = ANY.unpack(event.value)
        run.amount, run.credits = run.amount or balance, run.credits + 1
        is_steady = balance == run.credits * run.amount
        require(is_steady, "a deploy rewrites no balance", run.id, run.amount, balance)


def check_step(run, release, step):
    """`step` is one input and all that followed from it. They are in the run's accounts by now."""
    own = [
        event
        for event in step
        if isinstance(event, events.Output) and not getattr(event, "is_imposed", False)
    ]
    if own and (bug := release[run.workflow].bug) in run.marks:
        for kind, check in [
            (events.Undoing, "a bug runs no undo"),
            (events.Closed, "a bug fails no instance"),
            (events.SignalTaken, "a bug consumes no signal"),
            (object, "a bug's step is undone"),
        ]:
            require(not any(isinstance(event, kind) for event in own), check, run.id, bug, step)


def check_record(run, release, before, record):
    """For a record that has been written. An earlier release's block may linger for a while."""
    if record.status is Status.BLOCKED and (before is None or before.reason != record.reason):
        require(
            may_block(run, release) or _is_hindered(record.reason), _ONLY_BUGGY, record, release
        )


def check_refusal(runs, release, answer):
    """For a caller who is told that an instance is blocked, which may have closed since."""
    is_buggy = any(may_block(run, release) for run in runs)
    require(is_buggy or _is_hindered(repr(answer)), _ONLY_BUGGY, answer, release)


def check_statuses(oracle, release):
    """For an engine that has had its time for background work, and has gone to sleep."""
    for number, record in oracle.records.items():
        run = oracle.histories.runs[number][-1]
        if _is_hindered(record.reason):
            continue
        if record.status is Status.BLOCKED:
            require(may_block(run, release), "what is fixed is unmarked", record, release)
        elif record.status.is_open and not oracle.holdings.has_blobs(number, record.run):
            require(fits(run, release), "what cannot be replayed is marked", record, release)
