"""Keeps `continue_as_new` from losing what a running handler goes on to change.

A call fixes its arguments when it is made, but the run ends only once its handlers have. So a
workflow may give a function, and its call is then made again at the end. If it gives the call
itself, the variables that the arguments were made of are watched, and a change to one is a bug.
"""

from __future__ import annotations

import dis
import io
import pickle
from collections.abc import Callable
from functools import reduce
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from durable_actors.workflow import lines
from durable_actors.workflow.calls import Call

_VARIABLES = frozenset([*dis.haslocal, *dis.hasfree])


class _Mention(NamedTuple):
    """A variable in the code, with the attributes that are read from it."""

    path: list[str]
    line: int
    is_written: bool


class Handover:
    def __init__(
        self, call: Call[Any], frame: FrameType, make: Callable[[], Call[Any]] | None
    ) -> None:
        """`frame` is calling `continue_as_new`. Its variables can be read after it has ended."""
        self.call, self.make = call, make
        self._frame, self._offset = frame, frame.f_lasti
        #: A handler has been running since the call was made.
        self.is_watched = False
        self._before: list[tuple[list[str], object]] = []

    def watch(self) -> None:
        """Call this before a handler goes on."""
        if not self.is_watched and self.make is None:
            self._before = [(path, self._picture(path)) for path in self._sources()]
        self.is_watched = True

    def changed(self) -> str | None:
        """The first of the watched values that is no longer as it was."""
        changed = (".".join(path) for path, old in self._before if self._picture(path) != old)
        return next(changed, None)

    def _sources(self) -> list[list[str]]:
        """What the call reads, itself or through the variables that were worked out for it."""
        code, variables = self._frame.f_code, self._frame.f_locals
        first_line = [*code.co_positions()][self._offset // 2][0] or 0
        *earlier, last = _statements(code, self._offset)
        sources = [each for part in (*earlier, last) for each in part if each.line >= first_line]
        private = set(code.co_varnames) - set(code.co_cellvars)
        for statement in reversed(earlier):
            names = {each.path[0] for each in sources if not _is_ours(variables.get(each.path[0]))}
            if any(
                each.path[0] in names and (each.is_written or each.path[0] in private)
                for each in statement
            ):
                sources += statement
        return [each.path for each in sources if not _is_ours(variables.get(each.path[0]))]

    def _picture(self, path: list[str]) -> object:
        value, picture = self._frame.f_locals.get(path[0]), io.BytesIO()
        try:
            _Camera(picture).dump(reduce(getattr, path[1:], value))
        except Exception:  # what was pickled up to there still counts
            return picture.getvalue(), id(value)
        return picture.getvalue()


def _statements(code: CodeType, end: int) -> list[list[_Mention]]:
    """The variables in each statement from the last await up to the offset `end`."""
    statements: list[list[_Mention]] = [[]]
    path: list[str] = []
    for each in dis.get_instructions(code):
        if each.offset > end:
            break
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(each.argval)
        elif each.opcode in _VARIABLES and each.opname != "MAKE_CELL":
            line = (each.positions and each.positions.lineno) or 0
            # Since Python 3.13, one instruction may stand for two.
            for name in each.argval if isinstance(each.argval, tuple) else [each.argval]:
                statements[-1].append(_Mention(path := [name], line, "STORE" in each.opname))
        else:
            path = []
        if each.opname == "YIELD_VALUE":
            statements = [[]]
        elif each.opname.startswith(("STORE", "POP_TOP")):
            statements.append([])
    return statements


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == lines.PACKAGE and type(value) is not Call


class _Camera(pickle.Pickler):
    """Pickles a value only to compare it, so classes and functions need not be importable."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._functions: set[object] = set()

    def persistent_id(self, value: object) -> object:
        if isinstance(value, FunctionType) and value not in self._functions:
            self._functions.add(value)
            return id(value), [cell.cell_contents for cell in value.__closure__ or ()]
        is_shared = isinstance(value, type | ModuleType | FunctionType | Call) or _is_ours(value)
        return id(value) if is_shared else None
