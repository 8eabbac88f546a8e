"""The options that commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import click
from click.core import ParameterSource

from durable_actors.cli.parsing import completion, moments, times
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.conversion import Misread, convert
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.output import Output
from durable_actors.model.errors import BadValue
from durable_actors.model.limits import seconds

_STORE, _ADDRESS = "DURABLE_ACTORS_STORE", "DURABLE_ACTORS_ADDRESS"
_PERIODS = {"hourly": "1h", "daily": "1d", "weekly": "1w"} | {
    unit: f"1 {unit}" for unit in ("second", "minute", "hour", "day", "week")
}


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
                envvar=_STORE,
                show_envvar=True,
                shell_complete=completion.folders,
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
    """A `store_command` that also takes `--address` and `--key-file`, all three as `place`.

    One that has no APP of its own takes `--app`, whose settings are in `place` too.
    """

    def decorate(fn: Callable[..., None]) -> click.Command:
        has_app = "app_name" in inspect.signature(fn).parameters

        @functools.wraps(fn)
        def placed(
            output: Output, store: str, address: str | None, key_file: str | None, **rest: object
        ) -> None:
            place = _place(store, address, key_file)
            if not has_app and (app_name := rest.pop("app_name")):
                place = _with_app(place, str(app_name))
            fn(output, place, **rest)

        command = store_command(name, cls)(placed)
        command.params += [
            click.Option(
                ["--address"],
                envvar=_ADDRESS,
                show_envvar=True,
                metavar="tcp://HOST:PORT",
                help="An engine that listens.",
            ),
            click.Option(
                ["--key-file"],
                envvar="DURABLE_ACTORS_KEY_FILE",
                show_envvar=True,
                shell_complete=completion.files,
                metavar="FILE",
                help="The key for --address.",
            ),
        ]
        if not has_app:
            command.params.append(
                click.Option(
                    ["--app", "app_name"],
                    envvar="DURABLE_ACTORS_APP",
                    show_envvar=True,
                    shell_complete=completion.files,
                    metavar="APP",
                    help="Use its settings, as a store with a codec needs.",
                )
            )
        return command

    return decorate


def _place(store: str, address: str | None, key_file: str | None) -> Place:
    """What is typed wins over the environment."""
    source = click.get_current_context().get_parameter_source
    given = {"store": store, "address": address, "key_file": key_file}
    typed = [name for name in given if source(name) is ParameterSource.COMMANDLINE]
    if "store" in typed:
        if "address" in typed:
            raise click.UsageError("give --store or --address, not both")
        address = None
    elif address and "address" not in typed and source("store") is ParameterSource.ENVIRONMENT:
        raise click.UsageError(f"{_STORE} and {_ADDRESS} are both set; give --store or --address")
    if address is None and "key_file" not in typed:
        key_file = None
    words = [word for name in typed for word in (f"--{name.replace('_', '-')}", str(given[name]))]
    return Place(store, address, key_file, tuple(words))


def _with_app(place: Place, name: str) -> Place:
    source = click.get_current_context().get_parameter_source("app_name")
    typed_app = name if source is ParameterSource.COMMANDLINE else None
    return replace(place, settings=App.load(name).settings, typed_app=typed_app)


def _duration(text: str) -> float:
    words = _PERIODS.get(text.strip().lower(), text.strip().removeprefix("in "))
    try:
        return seconds(convert(words, timedelta), "it")
    except Misread as error:
        raise click.BadParameter(f"{text!r} {error}") from None
    except BadValue as error:
        raise click.BadParameter(str(error)) from None


def _moment(text: str) -> datetime:
    try:
        return moments.parse_moment(text, datetime.now(UTC))
    except times.Ambiguous as error:
        raise click.BadParameter(f"{text!r} is ambiguous; {error}") from None
    except (ValueError, ArithmeticError):
        examples = "2h, yesterday, 14:30 or 2030-01-31"
        raise click.BadParameter(f"{text!r} is not a time such as {examples}") from None


def _type(name: str, parse: Callable[[str], object]) -> Callable[[str], object]:
    """Click takes a function for a type, and shows its name in the help."""

    def read(text: str) -> object:
        return parse(text)

    read.__name__ = name
    return read


#: In seconds.
DURATION = _type("duration", _duration)
MOMENT = _type("when", _moment)

id_argument = click.argument("instance_id", metavar="ID", shell_complete=completion.ids)
optional_id_argument = click.argument(
    "instance_id", metavar="[ID]", required=False, shell_complete=completion.ids
)
app_argument = click.argument("app_name", metavar="APP", shell_complete=completion.files)
run_option = click.option("--run", type=int, metavar="N", help="An earlier run, counted from 1.")
timeout_option = click.option("--timeout", type=DURATION, help="Stop waiting after this long.")

queue_option = click.option(
    "--queue",
    "queues",
    multiple=True,
    metavar="Q",
    help="Serve this queue in place of 'default', or with '*' all. May repeat.",
)

grace_option = click.option(
    "--grace",
    default="10s",
    show_default=True,
    type=DURATION,
    help="How long running activities get to finish on Ctrl-C or SIGTERM.",
)
