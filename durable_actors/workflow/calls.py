"""A call that has been described and not yet made."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Generator
from enum import Enum
from numbers import Number
from typing import Any, Generic, NoReturn, TypeVar

from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import Refused
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.run import CURRENT, Halt

T_co = TypeVar("T_co", covariant=True)
#: To compare a call with one of these can only mean that its `await` was forgotten.
_RESULTS = (str, bytes, Number, Enum, list, dict)


class Call(Generic[T_co]):
    """An activity, workflow or method with its arguments, as they were when it was called.

    Nothing runs until a workflow awaits it, or passes it to its context, or a client
    starts it.
    """

    __slots__ = ("_handling", "_run", "arguments", "definition", "file", "line", "target", "used")

    #: Only the call of a method has this.
    target: Address

    def __init__(self, definition: Definition, arguments: bytes, file: str, line: int) -> None:
        self.definition = definition
        self.arguments = arguments
        self.file = file
        self.line = line
        self.used = False
        self._run = run = CURRENT.get(None)
        #: The error that was being handled when it was made, and later when it is awaited.
        self._handling = handled = None if run is None else sys.exception()
        if handled is not None and run is not None:
            run.check_error(handled)

    @property
    def name(self) -> str:
        """The stored name of its activity, workflow or method."""
        return self.definition.name

    def __await__(self) -> Generator[Any, Any, T_co]:
        self.used = True
        run = CURRENT.get(None)
        if run is None:
            raise Refused(
                f"{self!r} can be awaited only in a workflow. Elsewhere, pass a workflow's call "
                "to engine.start() and a method's to engine.ask(), and call an activity's plain "
                "function, which is its .fn"
            )
        if run.disabled:
            raise Halt
        self._handling = sys.exception()
        result: T_co = yield self
        return result

    __iter__ = __await__

    def __bool__(self) -> NoReturn:
        self.used = True
        raise TypeError(f"{self!r} has not run, so it is neither true nor false; await it first")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _RESULTS) and self._run is not None and self._run.step_rules > 1:
            self.used = True
            raise TypeError(f"{self!r} has not run, so it has no result to compare; await it first")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<call of {self.definition}>"

    def __del__(self) -> None:
        if not self.used and not (self._run and (self._run.disabled or self._run.past)):
            if self._run is not None and self._run.dropped is not None:
                return self._run.dropped.append((str(self.definition), self.file, self.line))
            message = f"the call of {self.definition} was never awaited or started"
            warnings.warn_explicit(message, RuntimeWarning, self.file, self.line)
