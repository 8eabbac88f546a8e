"""`show`: the state of one instance."""

from __future__ import annotations

from collections.abc import Iterator

from durable_actors.cli.lookup import find
from durable_actors.cli.parsing.options import engine_command, id_argument
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import advice, documents, phrases
from durable_actors.cli.rendering.output import Output
from durable_actors.hosts.reader import Reader
from durable_actors.model.failures.failure import WorkflowFailed
from durable_actors.model.info import Info, Status, Wait

_MAX_WAITS = 20


@engine_command()
@id_argument
def show(output: Output, place: Place, instance_id: str) -> None:
    """Show why an instance waits or how it ended, and what to do."""
    result = failure = None
    with place.reader() as reader:
        handle = find(reader, instance_id)
        info = handle.info()
        if info.status in (Status.COMPLETED, Status.FAILED):
            try:
                result = handle.result()
            except WorkflowFailed as error:
                failure = error.failure
    if output.as_json:
        output.document(documents.fields(info) | {"result": result, "failure": failure})
        return
    for label, text in _facts(info, result):
        output.line(f"{label:<13}{text}")
    retried = (wait.last_failure for wait in info.waiting_on if wait.last_failure)
    output.tracebacks(failure or next(retried, None))
    for step in advice.steps(info, place, has_engine=not isinstance(reader, Reader)):
        output.line()
        output.line(step.why)
        for command in step.commands:
            output.line(f"  {command}")


def _facts(info: Info, result: object) -> Iterator[tuple[str, str]]:
    yield "Instance", info.id
    yield "Workflow", info.workflow
    yield "Version", str(info.version)
    yield "Status", phrases.status(info)
    if info.reason:
        yield "Reason", info.reason
    if info.parent_id:
        yield "Parent", info.parent_id
    yield "Run", str(info.run)
    yield "Created", phrases.relative(info.created)
    if info.closed:
        yield "Closed", phrases.relative(info.closed)
    if info.deadline:
        yield "Times out", phrases.relative(info.deadline)
    yield "Calls done", f"{info.calls_done:,}"
    if info.progress is not None:
        yield "Progress", phrases.text(info.progress)
    for label, named in (("Tag", info.tags), ("Memo", info.memo)):
        for name, value in named.items():
            yield label, f"{name}={phrases.text(value)}"
    # In a wide fan-out, the few that are in trouble must not be the ones left out.
    waits = sorted(info.waiting_on, key=lambda wait: wait.last_failure is None)
    for wait in waits[:_MAX_WAITS]:
        yield from _wait(wait)
    if (more := len(info.waiting_on) - _MAX_WAITS) > 0:
        yield "Waiting for", f"{more:,} more, which --json lists"
    for label, counts in (("Unread", info.unread_signals), ("Set aside", info.set_aside_signals)):
        for name, count in counts.items():
            meant = advice.near_miss(name, info)
            hint = f", which looks like a misspelling of {meant!r}" if meant else ""
            yield label, f"{count:,} of signal {name!r}{hint}"
    for note in info.notes:
        yield "Note", note
    if info.status is Status.COMPLETED:
        yield "Result", phrases.value(result)


def _wait(wait: Wait) -> Iterator[tuple[str, str]]:
    yield "Waiting for", phrases.subject(wait) + (f" at {wait.line}" if wait.line else "")
    if wait.detail:
        yield "", wait.detail
    if wait.deadline:
        label = "  Due" if wait.kind in ("timer", "start") else "  Deadline"
        yield label, phrases.relative(wait.deadline)
    if wait.last_failure:
        yield "  Last error", phrases.brief(str(wait.last_failure))
    if wait.next_attempt:
        yield "  Attempt", f"{wait.attempt} is due at {phrases.relative(wait.next_attempt)}"
    elif wait.attempt and wait.attempt > 1:
        yield "  Attempt", str(wait.attempt)
