"""The options that commands share."""

from __future__ import annotations

from collections.abc import Callable

import click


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
