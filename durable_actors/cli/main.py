"""The entry point: the list of commands, and the one place where errors become exit codes."""

from __future__ import annotations

import os
import sys
from itertools import takewhile
from typing import NoReturn

import click

from durable_actors.cli import completion, exits, interrupts
from durable_actors.cli.bundle import bundle
from durable_actors.cli.check import check
from durable_actors.cli.groups import Sections
from durable_actors.cli.history import export, history, runs
from durable_actors.cli.keys import key
from durable_actors.cli.listing import list_instances
from durable_actors.cli.messages import query, send, update
from durable_actors.cli.output import Output
from durable_actors.cli.results import result, stream
from durable_actors.cli.run import run
from durable_actors.cli.schedules import schedule
from durable_actors.cli.serve import serve
from durable_actors.cli.show import show
from durable_actors.cli.start import start
from durable_actors.cli.status import status
from durable_actors.cli.steering import pause, redrive, resume, retry
from durable_actors.cli.stopping import cancel, purge, terminate
from durable_actors.cli.telemetry import tell, tell_error
from durable_actors.cli.ui import ui
from durable_actors.cli.upkeep import backup, compact, restore, salvage, verify
from durable_actors.cli.worker import worker
from durable_actors.cli.workers import workers

_SECTIONS = {
    "Run": (run, start, schedule, serve, worker),
    "Look": (status, list_instances, show, history, runs, result, stream, export, ui),
    "Talk to an instance": (send, query, update),
    "Step in": (pause, resume, retry, redrive, cancel, terminate, purge),
    "Deploy": (check, workers, key, bundle, completion.completion),
    "Look after the store": (verify, backup, restore, compact, salvage),
}


@click.group(cls=Sections, sections=_SECTIONS)
@click.version_option(package_name="durable-actors", message="%(prog)s %(version)s")
def commands() -> None:
    """Run durable workflows, and look into their store. Options follow the command."""


def main() -> NoReturn:
    if (code := completion.answer(commands)) is not None:
        sys.exit(code)
    arguments = sys.argv[1:]
    # Known before parsing, so that a mistake in the command line is reported as JSON too.
    output = Output(as_json="--json" in takewhile("--".__ne__, arguments))
    interrupts.install()
    try:
        code = _invoke(arguments or ["--help"], output)
        output.flush()
    except BrokenPipeError:
        # Python flushes the streams once more as it exits, and would complain then.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        code = exits.Code.CLOSED_PIPE
    sys.exit(code)


def _invoke(arguments: list[str], output: Output) -> int:
    try:
        with commands.make_context("durable-actors", arguments, obj=output) as context:
            commands.invoke(context)
    except click.exceptions.Exit as finished:
        return finished.exit_code
    except BrokenPipeError:
        raise
    except exits.EXPECTED as error:
        report = exits.report(error)
        if isinstance(error, exits.Interrupted):
            tell(report.message)
        else:
            tell_error(report.message, report.frames)
        if output.as_json:
            output.document(output.subject | {"error": report.document})
        return report.code
    return 0
