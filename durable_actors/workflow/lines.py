"""Finds the line of the user's code that a command, wait or fault belongs to."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

from durable_actors.model.limits import printable

PACKAGE = __name__.partition(".")[0]
UNKNOWN = "an unknown line"


@lru_cache(maxsize=4096)
def line(file: str, number: int) -> str:
    return f"{printable(os.path.basename(file))}:{number}"


def of_caller() -> str:
    """The line that called the function that calls this."""
    frame = sys._getframe(2)
    return line(frame.f_code.co_filename, frame.f_lineno)


def of_stack(frame: FrameType | None) -> str:
    return _first_of_user(walk_stack(frame)) if frame else UNKNOWN


def of_error(error: BaseException) -> str:
    return _first_of_user(reversed(list(walk_tb(error.__traceback__))))


def of_suspended(coroutine: Any) -> str:
    """The line at which a coroutine or generator waits."""
    return _first_of_user(reversed([(frame, frame.f_lineno) for frame in frames_of(coroutine)]))


def frames_of(coroutine: Any) -> Iterator[FrameType]:
    """The frames of a suspended coroutine or generator, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def package_that_raised(error: BaseException) -> str | None:
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return package_of(frames[-1]) if frames else None


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    """A line in an installed package will do only if the application has none, or is one itself."""
    library, installed = os.path.dirname(os.__file__), None
    for frame, number in frames:
        package, file = package_of(frame), frame.f_code.co_filename
        # A user's module may share a name with the standard library's, so ask the path too.
        standard = package in sys.stdlib_module_names and file.startswith((library, "<frozen"))
        if package == PACKAGE and frame.f_code.co_name == "_confine":
            break  # the step began here, so the frames beyond belong to its host
        if package != PACKAGE and not standard:
            if "-packages" not in file:
                return line(file, number)
            installed = installed or line(file, number)
    return installed or UNKNOWN
