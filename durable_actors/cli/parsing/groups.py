"""Groups of commands: their help, and what a mistyped command gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import click

from durable_actors.cli.exits import suggestion

#: What other tools call them.
_SYNONYMS = {
    "signal": "send",
    "describe": "show",
    "info": "show",
    "ls": "list",
    "ps": "list",
    "logs": "history",
    "kill": "terminate",
    "stop": "cancel",
    "delete": "purge",
    "rm": "purge",
}


class Suggesting(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        option = args[0].partition("=")[0] if args else ""
        if option in ("--store", "--address", "--key-file", "--json") and not ctx.resilient_parsing:
            raise click.UsageError(
                f"options follow the command: {ctx.command_path} COMMAND {option}"
            )
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in self.commands and not ctx.resilient_parsing:
            if (
                name in getattr(self.commands.get("actor"), "commands", ())
                and name not in _SYNONYMS
            ):
                raise click.UsageError(
                    f"there is no command {name!r}; did you mean 'actor {name}'?"
                )
            meant = _SYNONYMS[name] if _SYNONYMS.get(name) in self.commands else name
            hint = suggestion(meant, self.commands) or f"; `{ctx.command_path} --help` lists them"
            raise click.UsageError(f"there is no command {name!r}{hint}")
        return super().resolve_command(ctx, args)


class Sections(Suggesting):
    """Its help lists the commands under headings."""

    def __init__(self, *, sections: Mapping[str, Sequence[click.Command]], **rest: Any) -> None:
        commands = [command for section in sections.values() for command in section]
        super().__init__(commands=commands, **rest)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, section in self._sections.items():
            offered = [each for each in section if each.name in self.commands]
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{each.name:<{width}}", each.get_short_help_str(200)) for each in offered]
                )
