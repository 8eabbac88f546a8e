"""`@activity` and `@workflow`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from durable_actors.model.limits import check_count
from durable_actors.model.options import (
    ActivityLimits,
    ActivityOptions,
    VersionedOptions,
    WorkflowOptions,
    exception_classes,
)
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition, with_function

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

#: The return annotation of a workflow that is written as a generator.
Flow = Generator[Any, Any, T]


class _Callable(Definition, Generic[P, T_co]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        frame = sys._getframe(1)
        arguments = self.parameters.pack(args, kwargs)
        return Call(self, arguments, frame.f_code.co_filename, frame.f_lineno)


class Activity(_Callable[P, T_co]):
    """A function that may do anything. It runs at least once, on a worker."""

    kind = "activity"
    decorator_options = frozenset(ActivityLimits.__annotations__)
    call_options = frozenset(ActivityOptions.__annotations__)
    #: A method that has no object yet: workflows can call it, and workers cannot run it.
    is_unbound = False

    def run_by(self, fn: Callable[..., Any]) -> Activity[P, T_co]:
        """A stand-in with this one's name, options and types, for a worker to run `fn` instead."""
        other = with_function(self, fn)
        other.is_unbound = False
        return other

    def __set_name__(self, owner: type, attribute: str) -> None:
        if isinstance(self._fn, MethodType | staticmethod) or not _is_defined_in(self._fn, owner):
            return
        self.is_unbound, self._skip = True, 1
        inherited = (vars(base).get(attribute) for base in owner.__mro__[1:])
        interface = next((found for found in inherited if isinstance(found, Activity)), None)
        if not self._name_given:
            self.name = interface.name if interface else f"{owner.__name__}.{attribute}"
        if interface:
            self.implements = (interface.source, *interface.implements)
            self.options = interface.options.overlaid(
                self._given, self.decorator_options, str(self)
            )

    def __get__(
        self: Activity[Concatenate[Any, Q], T_co], target: object, owner: type | None = None
    ) -> Activity[Q, T_co]:
        unchanged: Any = self
        if target is None or not self.is_unbound:
            return unchanged  # type: ignore[no-any-return]
        bound: Activity[Q, T_co] = copy.copy(unchanged)
        bound.parameters = self.parameters
        bound._fn, bound.is_unbound = self.fn.__get__(target, owner), False
        return bound


class Workflow(_Callable[P, T_co]):
    """A deterministic function whose progress is stored. Its first parameter is a `Context`."""

    kind = "workflow"
    decorator_options = frozenset(WorkflowOptions.__annotations__)
    call_options = decorator_options | {"id"}
    #: Errors that fail an instance although they would count as bugs.
    fail_on: tuple[type[BaseException], ...] = ()

    def __init__(
        self, fn: Callable[..., Any] | None, name: str | None, given: Mapping[str, Any]
    ) -> None:
        options = dict(given)
        version, fail_on = options.pop("version", 1), options.pop("fail_on", None) or ()
        super().__init__(fn, name, options)
        if fn is None:
            return
        self.version = check_count(version, f"the version of {self}", 1)
        self.fail_on = exception_classes(fail_on, f"the fail_on of {self}")
        if inspect.isasyncgenfunction(fn):
            raise TypeError(f"{self} mixes `async def` and `yield`; use one or the other")
        try:
            inspect.signature(fn).bind_partial(None)
        except TypeError:
            raise TypeError(f"{self} needs a first parameter, for its Context") from None

    @functools.cached_property
    def is_suspendable(self) -> bool:
        """Whether calling the function runs none of its code."""
        return inspect.iscoroutinefunction(self.fn) or inspect.isgeneratorfunction(self.fn)


def _is_defined_in(fn: Any, owner: type) -> bool:
    """Tell a method from an activity that a class only refers to."""
    return bool(getattr(fn, "__qualname__", "").rpartition(".")[0] == owner.__qualname__)


class _MakesActivity(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Awaitable[T]], /) -> Activity[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Activity[P, T]: ...


class _MakesWorkflow(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T] | Flow[T]], /
    ) -> Workflow[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], T], /) -> Workflow[P, T]: ...


class _ActivityDecorator:
    """Make a function or method an activity, bare or with options.

    >>> @activity(retry=Retry(attempts=5), timeout=600)
    ... def flash(device: str) -> None: ...
    """

    @overload
    def __call__(
        self,
        fn: Callable[P, Awaitable[T]],
        /,
        *,
        name: str | None = None,
        **options: Unpack[ActivityLimits],
    ) -> Activity[P, T]: ...
    @overload
    def __call__(
        self, fn: Callable[P, T], /, *, name: str | None = None, **options: Unpack[ActivityLimits]
    ) -> Activity[P, T]: ...
    @overload
    def __call__(
        self, *, name: str | None = None, **options: Unpack[ActivityLimits]
    ) -> _MakesActivity: ...
    def __call__(self, *fn: Any, name: str | None = None, **options: Any) -> Any:
        if not fn:
            return functools.partial(self, name=name, **options)
        return Activity(fn[0], name, options)

    def named(self, name: str) -> Activity[..., Any]:
        """An activity whose code cannot be imported here."""
        return Activity(None, name, {})


class _WorkflowDecorator:
    """Make a function a workflow, bare or with options.

    >>> @workflow
    ... async def rollout(ctx: Context, device: str) -> None:
    ...     await flash(device)
    """

    @overload
    def __call__(
        self,
        fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T] | Flow[T]],
        /,
        *,
        name: str | None = None,
        **options: Unpack[VersionedOptions],
    ) -> Workflow[P, T]: ...
    @overload
    def __call__(
        self,
        fn: Callable[Concatenate[Any, P], T],
        /,
        *,
        name: str | None = None,
        **options: Unpack[VersionedOptions],
    ) -> Workflow[P, T]: ...
    @overload
    def __call__(
        self, *, name: str | None = None, **options: Unpack[VersionedOptions]
    ) -> _MakesWorkflow: ...
    def __call__(self, *fn: Any, name: str | None = None, **options: Any) -> Any:
        if not fn:
            return functools.partial(self, name=name, **options)
        return Workflow(fn[0], name, options)

    def named(self, name: str) -> Workflow[..., Any]:
        """A workflow whose code cannot be imported here."""
        return Workflow(None, name, {})


activity = _ActivityDecorator()
workflow = _WorkflowDecorator()
