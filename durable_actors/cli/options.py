"""The options that commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta

import click
from click.core import ParameterSource

from durable_actors.cli.conversion import Misread, convert
from durable_actors.cli.output import Output
from durable_actors.cli.place import Place
from durable_actors.model.limits import seconds


def store_command(
    name: str | None = None, cls: type[click.Command] = click.Command
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command with `--store` and `--json`. It is called with the `Output` and `store`."""

    def decorate(fn: Callable[..., None]) -> click.Command:
        command = click.command(name, cls)(click.pass_obj(fn))
        command.params += [
            click.Option(
                ["--store"],
                default="state",
                show_default=True,
                metavar="DIR",
                help="The store's folder.",
            ),
            # `main` has already seen it.
            click.Option(
                ["--json"], is_flag=True, expose_value=False, help="Print one JSON document."
            ),
        ]
        return command

    return decorate


def engine_command(
    name: str | None = None, cls: type[click.Command] = click.Command
) -> Callable[[Callable[..., None]], click.Command]:
    """A `store_command` that also takes `--address` and `--key-file`, all three as `place`."""

    def decorate(fn: Callable[..., None]) -> click.Command:
        @functools.wraps(fn)
        def placed(
            output: Output, store: str, address: str | None, key_file: str | None, **rest: object
        ) -> None:
            source = click.get_current_context().get_parameter_source("store")
            if address is not None and source is not ParameterSource.DEFAULT:
                raise click.UsageError("give --store or --address, not both")
            fn(output, Place(store, address, key_file), **rest)

        command = store_command(name, cls)(placed)
        command.params += [
            click.Option(["--address"], metavar="tcp://HOST:PORT", help="An engine that listens."),
            click.Option(["--key-file"], metavar="FILE", help="The key for --address."),
        ]
        return command

    return decorate


def _grace(context: click.Context, option: click.Parameter, text: str) -> float:
    try:
        return seconds(convert(text, timedelta), "--grace")
    except Misread as error:
        raise click.BadParameter(f"{text!r} {error}") from None


grace_option = click.option(
    "--grace",
    default="10s",
    show_default=True,
    metavar="DURATION",
    callback=_grace,
    help="How long running activities get to finish on Ctrl-C or SIGTERM.",
)
