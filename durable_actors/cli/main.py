"""The entry point: the list of commands, and the one place where errors become exit codes."""

from __future__ import annotations

import os
import sys
from itertools import takewhile
from typing import NoReturn

import click

from durable_actors.cli import exits
from durable_actors.cli.commands.actors import actor
from durable_actors.cli.commands.administration import pause, redrive, resume, retry
from durable_actors.cli.commands.bundle import bundle
from durable_actors.cli.commands.check import check
from durable_actors.cli.commands.history import export, history, runs
from durable_actors.cli.commands.keys import key
from durable_actors.cli.commands.listing import list_instances
from durable_actors.cli.commands.messages import query, send, update
from durable_actors.cli.commands.results import result, stream
from durable_actors.cli.commands.run import run
from durable_actors.cli.commands.schedules import schedule
from durable_actors.cli.commands.serve import serve
from durable_actors.cli.commands.show import show
from durable_actors.cli.commands.start import start
from durable_actors.cli.commands.status import status
from durable_actors.cli.commands.stopping import cancel, purge, terminate
from durable_actors.cli.commands.ui import ui
from durable_actors.cli.commands.upkeep import backup, compact, restore, salvage, verify
from durable_actors.cli.commands.worker import worker
from durable_actors.cli.commands.workers import workers
from durable_actors.cli.parsing import completion
from durable_actors.cli.parsing.groups import Sections
from durable_actors.cli.processes import interrupts
from durable_actors.cli.processes.telemetry import tell, tell_error
from durable_actors.cli.rendering.output import Output

_SECTIONS = {
    "Run": (run, start, schedule, serve, worker),
    "Look": (status, list_instances, show, history, runs, result, stream, export, ui),
    "Talk to an instance": (send, query, update),
    "Actors": (actor,),
    "Step in": (pause, resume, retry, redrive, cancel, terminate, purge),
    "Deploy": (check, workers, key, bundle, completion.completion),
    "Look after the store": (verify, backup, restore, compact, salvage),
}


@click.group(cls=Sections, sections=_SECTIONS)
@click.version_option(package_name="durable-actors", message="%(prog)s %(version)s")
def commands() -> None:
    """Run durable workflows and actors, and look into their store. Options follow the command."""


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
