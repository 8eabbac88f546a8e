"""Turns the words after a workflow's name into a call of it."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterable
from decimal import Decimal
from inspect import Parameter, Signature
from typing import Any

import click

from durable_actors.cli.exits import suggestion
from durable_actors.cli.parsing.conversion import Misread, packed, packed_unchecked
from durable_actors.cli.rendering import phrases
from durable_actors.model.errors import BadValue
from durable_actors.model.values import joined
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import Workflow

_NEGATIVE = re.compile(r"-([\d.]|inf(inity)?$|$)", re.IGNORECASE)


class TakesArguments(click.Command):
    """A command for which `-5` is an argument, while a mistyped option is still an error."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a line that is being completed
            return super().parse_args(ctx, args)
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        known = {name: option for option in options for name in option.opts}
        words = iter(args)
        for word in words:
            name, equals, _ = word.partition("=")
            if word == "--":
                break
            if name in known:
                if not equals and not known[name].is_flag:
                    next(words, None)
            elif word.startswith("-") and not _NEGATIVE.match(word):
                hint = suggestion(name, known) or "; put -- before an argument that starts with -"
                raise click.UsageError(f"there is no option {name}{hint}")
        return super().parse_args(ctx, args)


def call_of(workflow: Workflow[..., Any], words: Iterable[str], checks: bool = True) -> Call[Any]:
    """Raises `BadValue`. Without `checks`, the call is only good for finding an earlier one."""
    pack = packed if checks else packed_unchecked
    parameters = workflow.parameters
    signature = parameters.signature
    positional, keywords = _split(signature, words)
    try:
        bound = signature.bind(*positional, **keywords)
    except TypeError as error:
        usage = " ".join(map(_usage, signature.parameters.values())) or "no arguments"
        raise BadValue(f"{workflow}: {error}; it takes {usage}") from None

    def read(name: str, text: str) -> bytes:
        try:
            return pack(text, parameters.annotation(name), parameters.shape(name))
        except Misread as error:
            shown = phrases.brief(repr(text))
            raise BadValue(f"argument {name} of {workflow}: {shown} {error}") from None

    for name, given in bound.arguments.items():
        if isinstance(given, tuple):
            bound.arguments[name] = tuple(read(name, text) for text in given)
        elif isinstance(given, dict):
            bound.arguments[name] = {key: read(name, text) for key, text in given.items()}
        else:
            bound.arguments[name] = read(name, given)
    call = Call[Any](workflow, joined(bound.args, bound.kwargs), __file__, 0)
    call.used = True  # if a later check refuses it, that error is the only thing to say
    return call


def json_value(word: str) -> object:
    """Raises `BadValue`. Text is not guessed at: a mistyped object would be sent as a string."""
    try:
        return json.loads(word, parse_float=_unrounded)
    except BadValue:
        raise
    except (ValueError, RecursionError) as error:
        shown = phrases.brief(repr(word))
        if word.lstrip().startswith(("{", "[", '"')):
            raise BadValue(f"{shown} is not JSON: {error}") from None
        if meant := {"True": "true", "False": "false", "None": "null"}.get(word):
            raise BadValue(f"{shown} is not JSON; did you mean {meant}?") from None
        quoted = phrases.brief(shlex.quote(phrases.value(word)))
        raise BadValue(f"{shown} is not JSON; for text, write {quoted}") from None


def _unrounded(text: str) -> float:
    """The receiver's annotation is not known here, and may be `Decimal`."""
    number = float(text)
    with contextlib.suppress(ArithmeticError):
        # Many tools write a float with 17 digits, more than it needs.
        if Decimal(text) in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
            return number
    shown = phrases.brief(text)
    raise BadValue(f'{shown} would be rounded; write "{shown}" for a Decimal, or else {number!r}')


def _split(signature: Signature, words: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    takes_any = Parameter.VAR_KEYWORD in kinds.values()
    positional: list[str] = []
    keywords: dict[str, str] = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.replace("-", "_")
        is_parameter = kinds.get(name) in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if not equals or not (is_parameter or (takes_any and name.isidentifier())):
            positional.append(word)
        elif name in keywords:
            raise BadValue(f"argument {name} is given twice")
        else:
            keywords[name] = text
    return positional, keywords


def _usage(parameter: Parameter) -> str:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return f"[{parameter.name.upper()}...]"
    if parameter.kind is Parameter.VAR_KEYWORD:
        return "[NAME=VALUE...]"
    by_name = parameter.kind is Parameter.KEYWORD_ONLY
    word = f"{parameter.name}=VALUE" if by_name else parameter.name.upper()
    return word if parameter.default is Parameter.empty else f"[{word}]"
