"""Keeps `continue_as_new` from losing what a running handler goes on to change.

A call fixes its arguments when it is made, but the run ends only once its handlers have. So a
workflow may give a function, and its call is then made again at the end. If it gives the call
itself, the variables that the arguments were made of are watched, and a change to one is a bug. So
is a change to one that the function knows only by an earlier copy.

Which variables those are is read from the code. That sees no further than the function which
continues and its callers, so a run also leaves a note if it has fixed its arguments early.
"""

from __future__ import annotations

import dis
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from durable_actors.workflow import lines
from durable_actors.workflow.calls import Call

_VARIABLES = frozenset([*dis.haslocal, *dis.hasfree])
_PLAIN = (bool, bytes, float, int, str, type(None))


class _Mention(NamedTuple):
    """A variable in the code, with the attributes that are read from it."""

    path: list[str]
    line: int
    is_written: bool
    #: It leads to an await, whose result is no copy of it.
    is_awaited: bool = False


class _Place(NamedTuple):
    """A call that is being made. The frame's variables can be read after it has ended."""

    frame: FrameType
    offset: int


class Handover:
    def __init__(
        self, call: Call[Any], frame: FrameType, given: object, make: Callable[[], Call[Any]] | None
    ) -> None:
        """`frame` has passed `given` to `continue_as_new`. `make` calls it, if it is a function."""
        self.call, self.make, self._given = call, make, given if make else None
        self.line = lines.line(frame.f_code.co_filename, frame.f_lineno)
        frames = takewhile(
            lambda each: lines.package_of(each[0]) != lines.PACKAGE, walk_stack(frame)
        )
        self._places = [_Place(each, each.f_lasti) for each, _ in frames]
        self._free: tuple[str, ...] = (
            given.__code__.co_freevars if type(given) is FunctionType else ()
        )
        #: A handler has been running since the call was made.
        self.is_watched = False
        self._before: list[tuple[FrameType, list[str], bytes]] = []

    def watch(self) -> None:
        """Call this before a handler goes on."""
        if not self.is_watched:
            self._before = [(*each, _picture(*each)) for each in self._sources()]
        self.is_watched = True

    def changed(self) -> str | None:
        """The first of the watched values that is no longer as it was."""
        paths = (path for frame, path, old in self._before if _picture(frame, path) != old)
        return ".".join(next(paths, ())) or None

    def _sources(self) -> Iterator[tuple[FrameType, list[str]]]:
        """A caller counts if it has passed on a copy, such as a number, that leads to the call."""
        passed: set[int] | None = None
        for frame, offset in self._places:
            direct, earlier = _trace(
                frame, offset, self._free if passed is None else (), self._given
            )
            paths = [*direct, *earlier]
            if passed is not None:  # of an object that is passed on, the callee says what counts
                yield from ((frame, path) for path in paths if not _is_among(frame, path, passed))
            else:  # a function reads its own variables again, but not what they were copied from
                again = [[name] for name in self._free]
                yield from ((frame, each) for each in direct if each not in again)
                yield from ((frame, each) for each in earlier)
            code, variables = frame.f_code, frame.f_locals
            given = {name: variables.get(name) for name in code.co_varnames[: _arity(code)]}
            if not any(path[0] in given and isinstance(given[path[0]], _PLAIN) for path in paths):
                return
            objects = (each for each in given.values() if not isinstance(each, _PLAIN))
            passed = {*(passed or ()), *map(id, objects)}


def _arity(code: CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount


def _is_among(frame: FrameType, path: list[str], ids: set[int]) -> bool:
    with suppress(Exception):
        value = _value(frame, path)
        return id(value.__self__ if isinstance(value, MethodType) else value) in ids
    return False


def _is_function(frame: FrameType, path: list[str], function: object) -> bool:
    with suppress(Exception):
        value = _value(frame, path)
        return type(value) is type(function) and value == function
    return False


def _value(frame: FrameType, path: list[str]) -> object:
    return reduce(getattr, path[1:], frame.f_locals.get(path[0]))


def _trace(
    frame: FrameType, offset: int, more: tuple[str, ...], function: object
) -> tuple[list[list[str]], list[list[str]]]:
    """What the call at `offset` reads, besides `function`, and what was read to work that out."""
    code, variables = frame.f_code, frame.f_locals
    first_line = [*code.co_positions()][offset // 2][0] or 0
    statements = [
        [each for each in statement if not _is_ours(variables.get(each.path[0]))]
        for statement in _statements(code, offset)
    ]
    direct = [each.path for part in statements for each in part if each.line >= first_line]
    if isinstance(function, FunctionType | MethodType):
        direct = [path for path in direct if not _is_function(frame, path, function)]
    direct, earlier = direct + [[name] for name in more], list[list[str]]()
    # What is the function's own, and no argument, only it can fill, as by `append`.
    own = set(code.co_varnames[_arity(code) :]) - set(code.co_cellvars)
    own = {name for name in own if not isinstance(variables.get(name), _PLAIN)}

    def sets_a_source(each: _Mention) -> bool:
        if each.line >= first_line or not (each.is_written or each.path[0] in own):
            return False
        length = 1 if each.is_written else None
        return any(each.path[: len(path)] == path[:length] for path in (*direct, *earlier))

    for statement in reversed(statements):
        if any(map(sets_a_source, statement)):
            earlier += (each.path for each in statement if not (each.is_written or each.is_awaited))
    return direct, earlier


def _statements(code: CodeType, end: int) -> list[list[_Mention]]:
    """The variables in each statement up to the offset `end`.

    What comes before the first await only sets the state up, and is no copy of it.
    """
    has_awaited = False
    statements: list[list[_Mention]] = [[]]
    path: list[str] = []
    for each in takewhile(lambda each: each.offset <= end, dis.get_instructions(code)):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(each.argval)
        elif each.opcode in _VARIABLES and each.opname != "MAKE_CELL":
            line = (each.positions and each.positions.lineno) or 0
            # Since Python 3.13, one instruction may stand for two.
            for name in each.argval if isinstance(each.argval, tuple) else [each.argval]:
                statements[-1].append(_Mention(path := [name], line, "STORE" in each.opname))
        elif each.opname != "EXTENDED_ARG":
            path = []
        if each.opname == "YIELD_VALUE":
            statements = statements if has_awaited else statements[-1:]
            statements[-1] = [mention._replace(is_awaited=True) for mention in statements[-1]]
            has_awaited = True
        elif each.opname.startswith(("STORE", "POP_TOP", "POP_JUMP")):
            statements.append([])
    return statements


def _picture(frame: FrameType, path: list[str]) -> bytes:
    picture = io.BytesIO()
    with suppress(Exception):  # what was pickled up to there still counts
        _Camera(picture).dump(_value(frame, path))
    return picture.getvalue()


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

    def reducer_override(self, value: Any) -> Any:
        try:
            value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:  # such as a generator or a lock
            return int, (id(value),)
        return NotImplemented
