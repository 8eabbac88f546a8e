"""How each error ends a command: its exit code, its one line and its JSON."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import NamedTuple

import click

from durable_actors.model import errors
from durable_actors.model.failures import failure


class Code(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    REFUSED = 4
    LOCKED = 5
    STORE_FAULT = 6
    BLOCKED = 7
    STOPPED = 8
    BAD_APP = 9
    STILL_OPEN = 10
    CLOSED_PIPE = 141


class BadApp(errors.DurableError):
    """APP could not be loaded. `frames` is the user's part of the traceback, if there is one."""

    def __init__(self, message: str, frames: str = "") -> None:
        super().__init__(message)
        self.frames = frames


class StillOpen(errors.DurableError):
    """The wait for an answer has ended, and the work goes on."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM came."""

    def __init__(self, signal: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal = signal


#: Anything else is a fault of ours, and keeps its traceback.
EXPECTED = (errors.DurableError, click.ClickException, Interrupted, OSError)

_CODES: dict[type[BaseException], Code] = {
    failure.WorkflowFailed: Code.FAILED,
    failure.ActorFailed: Code.FAILED,
    failure.QueryFailed: Code.FAILED,
    failure.UpdateFailed: Code.FAILED,
    StillOpen: Code.STILL_OPEN,
    errors.BadValue: Code.BAD_INPUT,
    click.ClickException: Code.BAD_INPUT,
    errors.NotFound: Code.NOT_FOUND,
    errors.StoreLocked: Code.LOCKED,
    errors.StoreDamaged: Code.STORE_FAULT,
    errors.StoreFull: Code.STORE_FAULT,
    errors.Unreachable: Code.STORE_FAULT,
    OSError: Code.STORE_FAULT,
    errors.Blocked: Code.BLOCKED,
    errors.WorkflowCancelled: Code.STOPPED,
    errors.WorkflowTerminated: Code.STOPPED,
    BadApp: Code.BAD_APP,
}


class Report(NamedTuple):
    code: int
    message: str
    frames: str
    document: dict[str, object]


def report(error: BaseException) -> Report:
    kind, message = type(error).__name__, str(error)
    if isinstance(error, click.ClickException):
        kind, message = "UsageError", error.format_message().replace("\n\t", " ")
    if isinstance(error, Interrupted):
        code = 128 + error.signal
    else:
        code = next((_CODES[base] for base in type(error).__mro__ if base in _CODES), Code.REFUSED)
    document: dict[str, object] = {"type": kind, "message": message}
    if isinstance(error, failure.Failed):
        document["failure"] = error.failure
    return Report(code, message, error.frames if isinstance(error, BadApp) else "", document)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped name, or nothing if no name is close."""
    names = {name.casefold(): name for name in known}
    word = typed.casefold()
    close = get_close_matches(word, names, 1) or [name for name in names if name.startswith(word)]
    return f"; did you mean {names[close[0]]!r}?" if close and word else ""


def choices(typed: str, known: Collection[str]) -> str:
    """Like `suggestion`, but it also lists all the names."""
    return f" (it has {', '.join(sorted(known)) or 'none'}){suggestion(typed, known)}"
