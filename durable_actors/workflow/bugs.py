"""Tells a bug, which blocks an instance until its code is fixed, from a failure, which ends it.

A typo in a deploy must not refund orders. So an error of a class that only a mistake in the code
raises is a *bug*, unless the workflow lists it in `fail_on`, or has *dealt with* it by starting an
activity, a child or a send while handling it.

What is known of an error is noted on the error itself, so that it goes when the error does.
"""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import FrozenInstanceError
from decimal import ConversionSyntax, DivisionByZero, InvalidOperation
from opcode import opname
from types import TracebackType

from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.failures.classes import OURS, name_of
from durable_actors.model.failures.failure import MAX_CHAIN, ActivityFailed, Failure, leaves
from durable_actors.model.limits import printable
from durable_actors.model.values import findings
from durable_actors.workflow import lines

#: Only these classes themselves: a user's subclass of one is meant to be raised. Some are what
#: Python raises for the same mistakes in a `Decimal`, a frozen dataclass, a module or a pattern.
BUGS = frozenset(
    {
        AssertionError,
        AttributeError,
        DivisionByZero,
        FrozenInstanceError,
        ImportError,
        IndentationError,
        IndexError,
        KeyError,
        MemoryError,
        ModuleNotFoundError,
        NameError,
        NotImplementedError,
        RecursionError,
        SyntaxError,
        TabError,
        TypeError,
        UnboundLocalError,
        ZeroDivisionError,
        re.error,
    }
)

_BUG_NAMES = frozenset(each.__name__ for each in BUGS)
#: What Python itself says of mistakes for which it has no class of their own.
_SLIPS = re.compile(
    "format (code|character|specifier)|in format string|incomplete format|(size|mutated) during "
    "iteration|already awaited|raised StopIteration|bad directive|in struct format",
    re.IGNORECASE,
)
_BAD_ASSIGNMENTS = ("frozen_instance", "frozen_field", "no_such_attribute")
_BAD_KEYWORDS = ("missing", "extra_forbidden", "unexpected_keyword_argument")

_RECORDED = "_durable_recorded"
_CALLS, _DEALT_WITH, _WAITED = "_durable_calls", "_durable_dealt_with", "_durable_waited"


def is_bug(error: BaseException, run_id: str, fail_on: tuple[type[BaseException], ...]) -> bool:
    return not isinstance(error, fail_on) and all(
        _is_mistake(leaf)
        and not isinstance(leaf, fail_on)
        and vars(leaf).get(_DEALT_WITH) != run_id
        for leaf in leaves(error)
    )


def slip_behind(refusal: BadValue) -> BaseException | None:
    """The error with which a class's own validation broke down, if that is why a value is refused.

    A `raise` or an `assert` there is meant to refuse it, whatever the error's class.
    """
    cause: BaseException = refusal
    while cause.__context__ is not None and type(cause) not in BUGS:
        cause = cause.__context__
    if (last := _innermost(cause)) is None or type(cause) not in BUGS:
        return None
    package = lines.package_of(last.tb_frame)
    is_users = package not in (lines.PACKAGE, "pydantic") and package not in sys.stdlib_module_names
    is_meant = _operation_at(last) == "RAISE_VARARGS"
    return cause if is_users and not is_meant else None


def _is_mistake(error: BaseException) -> bool:
    if type(error) in (BadValue, Refused):
        # Neither the user's own, nor the engine's answer to a call that was made.
        return lines.package_that_raised(error) == lines.PACKAGE and _CALLS not in vars(error)
    return type(error) in BUGS or _RECORDED in vars(error) or _stands_for_bug(error)


def _stands_for_bug(error: BaseException) -> bool:
    """One class may stand for bad data and for a mistake, such as a misspelt field."""
    if type(error) is InvalidOperation:
        return any(type(each) is list and ConversionSyntax not in each for each in error.args)
    if found := findings(error):
        is_misspelt = _is_written_out(error) and any(
            each["type"] in _BAD_KEYWORDS and len(each["loc"]) == 1 for each in found
        )
        return is_misspelt or all(each["type"] in _BAD_ASSIGNMENTS for each in found)
    if type(error).__module__.startswith("pydantic"):
        if type(error).__name__ == "PydanticUserError":  # the model is defined wrongly
            return True
        return error.__cause__ is not None and type(error.__cause__) in BUGS
    if (
        type(error) not in (ValueError, RuntimeError, struct.error)
        or (last := _innermost(error)) is None
    ):
        return False
    is_pythons = lines.package_of(last.tb_frame) in sys.stdlib_module_names
    if (is_pythons or _operation_at(last) != "RAISE_VARARGS") and _SLIPS.search(str(error)):
        return True
    if lines.package_of(last.tb_frame) == "pydantic":
        return "object has no field" in str(error)
    return _operation_at(last).startswith(("UNPACK_", "FORMAT_"))


def _is_written_out(error: BaseException) -> bool:
    """Whether it comes from making a model with keywords that the code spells, not with `**`."""
    place = error.__traceback__
    while place is not None and (inner := place.tb_next) is not None:
        if lines.package_of(inner.tb_frame) == "pydantic":
            is_making = inner.tb_frame.f_code.co_name == "__init__"
            return is_making and _operation_at(place) in ("CALL", "CALL_KW", "PRECALL")
        place = inner
    return False


def _innermost(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last


def _operation_at(place: TracebackType) -> str:
    return opname[place.tb_frame.f_code.co_code[place.tb_lasti]]


def note_recorded(
    error: ActivityFailed, fail_on: tuple[type[BaseException], ...], step: object
) -> None:
    """A function given to `ctx.record` is workflow code, so its bug is one of the workflow.

    That is judged by the stored failure, which is all that a replay has. `step` stands for the
    live step in which it ran.
    """
    failure = error.failure
    is_ours = failure.homes[:1] == (OURS,) and failure.type in (BadValue.__name__, Refused.__name__)
    is_mistake = is_ours or (failure.type in _BUG_NAMES and not failure.homes)
    if is_mistake and not any(name_of(each) in failure.bases for each in fail_on):
        vars(error)[_RECORDED] = step


def deal_with(error: BaseException, run_id: str) -> None:
    """Make `error` an ordinary one, and so too those that were being handled when it was raised."""
    link: BaseException | None = error
    for _ in range(MAX_CHAIN):
        if link is not None:
            for leaf in filter(_is_mistake, leaves(link)):
                vars(leaf)[_DEALT_WITH] = run_id
            link = link.__context__


def note_wait(error: BaseException, line: str) -> None:
    """The workflow waits for something while it handles `error`, so that step will be stored."""
    for leaf in filter(_is_mistake, leaves(error)):
        vars(leaf).setdefault(_WAITED, line)


def describe(error: BaseException, fallback_line: str, step: object) -> str:
    """The reason of an instance that `error` blocks in `step`."""
    first = next(leaves(error))
    line = lines.of_error(first)
    where = fallback_line if line == lines.UNKNOWN else line
    cure = "Fix the code and the instance carries on"
    if waited := vars(first).get(_WAITED):
        cure = (
            f"It has since waited for {waited}, which is in its history, so have the fixed code "
            "do that first unless ctx.patched(...), and the instance carries on"
        )
    if vars(first).get(_RECORDED, step) is not step:
        cure = "That failure is in its history, so catch it and record again, and it carries on"
    failure = first.failure if isinstance(first, ActivityFailed) else Failure.of(first)
    return printable(
        f"the workflow has a bug at {where}: {str(failure).removesuffix('.')}. {cure}; "
        f"to have it fail instead, add {failure.type} to the workflow's fail_on"
    )


def blame(error: BaseException, calls: list[int]) -> None:
    """Note which calls an error stands for, so that a redrive knows where to begin."""
    vars(error)[_CALLS] = calls


def failed_calls(error: BaseException) -> tuple[int, ...]:
    """The calls behind an error, behind the one that it was raised from, or behind its members."""
    return tuple(sorted(set(_blamed(error))))


def _blamed(error: BaseException) -> Iterator[int]:
    link: BaseException | None = error
    for _ in range(MAX_CHAIN):
        if link is None:
            return
        if calls := [call for each in (link, *leaves(link)) for call in vars(each).get(_CALLS, ())]:
            yield from calls
            return
        link = link.__context__ if link.__cause__ is None else link.__cause__
