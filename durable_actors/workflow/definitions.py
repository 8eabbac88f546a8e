"""What activities and workflows have in common: a name, options, and the types of their values."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from durable_actors.model.limits import check_name
from durable_actors.model.options import NO_OPTIONS
from durable_actors.model.values import ANY, UNTYPED, Parameters, Shape, result_shape
from durable_actors.model.values.scope import innermost
from durable_actors.workflow import lines

D = TypeVar("D", bound="Definition")


class Definition:
    """An activity or a workflow. One that was made by name has no function."""

    kind: ClassVar[str]
    #: The options that the decorator takes, and those that `ctx.call` takes.
    decorator_options: ClassVar[frozenset[str]]
    call_options: ClassVar[frozenset[str]]
    #: Only workflows have versions. One that was made by name has 0, which means the latest.
    version = 0
    #: The sources of the methods that it overrides.
    implements: tuple[Any, ...] = ()
    __isabstractmethod__ = False

    def __init__(
        self, fn: Callable[..., Any] | None, name: str | None, given: Mapping[str, Any]
    ) -> None:
        if fn is not None:
            if not callable(fn) or isinstance(fn, Definition):
                raise TypeError(
                    f"@{self.kind} takes a plain function, not {type(fn).__name__}; "
                    f"options go by keyword, as in @{self.kind}(name=...)"
                )
            functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
            self.__isabstractmethod__ = getattr(fn, "__isabstractmethod__", False)
        self._fn = fn
        #: The function that was written, beneath any wrapper. A copy or a mock keeps it.
        self.source: Any = None if fn is None else innermost(fn)
        self._name_given = name is not None
        self._given = given
        self._skip = 1 if self.kind == "workflow" else 0
        self.name = check_name(_own_name(fn) if name is None else name, f"the {self.kind}'s name")
        self.options = NO_OPTIONS.overlaid(given, self.decorator_options, str(self))

    @property
    def fn(self) -> Callable[..., Any]:
        """The plain function."""
        if self._fn is None:
            raise AttributeError(f"{self} was made by name, so it has no function")
        return self._fn

    @property
    def is_named(self) -> bool:
        return self._fn is None

    @property
    def line(self) -> str:
        code = getattr(self.source, "__code__", None)
        return lines.line(code.co_filename, code.co_firstlineno) if code else lines.UNKNOWN

    @functools.cached_property
    def parameters(self) -> Parameters:
        return UNTYPED if self._fn is None else Parameters(self._fn, self.name, self._skip)

    @functools.cached_property
    def result(self) -> Shape:
        return ANY if self._fn is None else result_shape(self._fn, flow=self.kind == "workflow")

    @functools.cached_property
    def result_label(self) -> str:
        return f"the result of {self}"

    def __repr__(self) -> str:
        return f"{self.kind} {self.name!r}"


def with_function(original: D, fn: Callable[..., Any]) -> D:
    """A copy that keeps the name, options and types of `original`, and runs `fn` instead."""
    other = copy.copy(original)
    other.parameters, other.result, other._fn = original.parameters, original.result, fn
    return other


def _own_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.ismethod(fn):
        owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
        return f"{owner.__name__}.{fn.__name__}"
    if not hasattr(fn, "__name__"):
        return type(fn).__name__
    scope = getattr(fn, "__qualname__", "").split(".")[-2:-1]
    return ".".join([*(name for name in scope if name != "<locals>"), fn.__name__])
