"""`show`: the state of one instance."""

from __future__ import annotations

from collections.abc import Iterator

import click

from durable_actors.cli import documents, phrases
from durable_actors.cli.lookup import find
from durable_actors.cli.options import engine_command
from durable_actors.cli.output import Output
from durable_actors.cli.place import Place
from durable_actors.model.errors import WorkflowFailed
from durable_actors.model.failure import Failure
from durable_actors.model.info import Info, Status

_MAX_WAITS = 20


@engine_command()
@click.argument("instance_id", metavar="ID")
def show(output: Output, place: Place, instance_id: str) -> None:
    """Show what an instance waits for, or how it ended."""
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
    _tracebacks(output, failure)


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
    yield "Created", phrases.moment(info.created)
    if info.closed:
        yield "Closed", phrases.moment(info.closed)
    yield "Calls done", f"{info.calls_done:,}"
    if info.progress is not None:
        yield "Progress", phrases.text(info.progress)
    for label, named in (("Tag", info.tags), ("Memo", info.memo)):
        for name, value in named.items():
            yield label, f"{name}={phrases.text(value)}"
    for wait in info.waiting_on[:_MAX_WAITS]:
        yield "Waiting for", phrases.wait(wait)
    if (more := len(info.waiting_on) - _MAX_WAITS) > 0:
        yield "Waiting for", f"{more:,} more, which --json lists"
    for label, counts in (("Unread", info.unread_signals), ("Set aside", info.set_aside_signals)):
        for name, count in counts.items():
            yield label, f"{count:,} of signal {name!r}"
    for note in info.notes:
        yield "Note", note
    if info.status is Status.COMPLETED:
        yield "Result", phrases.value(result)


def _tracebacks(output: Output, failure: Failure | None) -> None:
    heading = "Failure"
    while failure is not None:
        output.line()
        output.line(f"{heading}: {failure}")
        output.lines(failure.traceback)
        heading, failure = "Caused by", failure.cause
