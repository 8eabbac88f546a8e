"""`@method`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Mapping
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from durable_actors.model.actors.changes import MAX_METHOD_BYTES, Address
from durable_actors.model.errors import BadValue
from durable_actors.model.options import MethodOptions
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import Flow, Workflow

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Method(Workflow[P, T_co]):
    """A message that an actor takes. Its first parameters are `self` and a `Context`."""

    kind = "method"
    decorator_options = frozenset(MethodOptions.__annotations__) - {"fail_on"}
    call_options = frozenset({"timeout"})
    #: The class that it belongs to, and its own name there.
    owner: type | None = None
    attribute = ""

    def __init__(
        self, fn: Callable[..., Any] | None, given: Mapping[str, Any], is_readonly: bool = False
    ) -> None:
        if "version" in given:
            raise TypeError("a method has no version=; give that to its class")
        if fn is not None and type(fn) is not FunctionType:
            raise TypeError(
                f"@method takes a plain function, not {type(fn).__name__}; "
                "options go by keyword, as in @method(readonly=True)"
            )
        super().__init__(fn, None if fn else "method", given)
        self._skip, self.is_readonly = 2, is_readonly
        self.is_async = inspect.iscoroutinefunction(self.source) or inspect.isgeneratorfunction(
            self.source
        )
        if fn is None:
            return
        try:
            inspect.signature(fn).bind_partial(None, None)
        except TypeError:
            raise TypeError(f"{self} needs a parameter after self, for its Context") from None
        if self.is_async and is_readonly:
            raise TypeError(f"{self} is read-only, so it must be a plain def")
        if given and not self.is_async:
            raise TypeError(f"{self} is one step, so it has no {min(given)}=; make it an async def")

    def of(
        self, owner: type | None, actor: str, attribute: str, is_by_name: bool
    ) -> Method[P, T_co]:
        """A copy for one class, since a subclass has actors and names of its own."""
        if len(attribute.encode()) > MAX_METHOD_BYTES:
            raise BadValue(f"the name of a method has at most {MAX_METHOD_BYTES} bytes")
        other = copy.copy(self)
        for cached in ("parameters", "result_label"):
            vars(other).pop(cached, None)
        other.owner, other.attribute, other.name = owner, attribute, f"{actor}.{attribute}"
        other._name_given = is_by_name
        return other

    def call(self, address: Address, /, *args: Any, **kwargs: Any) -> Call[T_co]:
        frame = sys._getframe(1)
        arguments = self.parameters.pack(args, kwargs)
        call: Call[T_co] = Call(self, arguments, frame.f_code.co_filename, frame.f_lineno)
        call.target = address
        return call

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        actor = self.name.rpartition(".")[0]
        raise TypeError(f"{self} needs an actor, as in {actor}.at(id).{self.attribute}(...)")

    @overload
    def __get__(self, actor: None, owner: type | None = None) -> Method[P, T_co]: ...
    @overload
    def __get__(self, actor: object, owner: type | None = None) -> Callable[P, Call[T_co]]: ...
    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        if actor is None:
            return self
        if type(actor) is not self.owner:  # by way of `super()`, so it is part of this message
            return self.fn.__get__(actor, owner)
        return functools.partial(self.call, actor.__dict__["_address"])


def method_of(call: object, owner: str) -> Method[..., Any]:
    """That of a call which `owner` has been given, and so has used."""
    if not isinstance(call, Call):
        is_uncalled = isinstance(call, Method | functools.partial)
        given = "a method that was not called" if is_uncalled else f"a {type(call).__name__}"
        raise TypeError(f"{owner} takes a call, as in Account.at(id).deposit(5), not {given}")
    call.used = True
    if not isinstance(call.definition, Method):
        raise TypeError(f"{owner} takes a call of an actor's method, not of {call.definition}")
    return call.definition


class _MakesMethod(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, Any, P], Coroutine[Any, Any, T] | Flow[T]], /
    ) -> Method[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, Any, P], T], /) -> Method[P, T]: ...


class _MethodDecorator:
    """Make a function of an `Actor` a message that it takes, bare or with options.

    A `def` is one step, whose changes commit together. An `async def` is a workflow that holds the
    actor until it ends, and takes a workflow's options. One that is `readonly` waits for nothing.

    >>> @method
    ... def deposit(self, ctx: Context, cents: int) -> None:
    ...     self.balance += cents
    """

    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, Any, P], Coroutine[Any, Any, T] | Flow[T]], /
    ) -> Method[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, Any, P], T], /) -> Method[P, T]: ...
    @overload
    def __call__(
        self, *, readonly: bool = False, **options: Unpack[MethodOptions]
    ) -> _MakesMethod: ...
    def __call__(self, *fn: Any, readonly: bool = False, **options: Any) -> Any:
        if not fn:
            return functools.partial(self, readonly=readonly, **options)
        return Method(fn[0], options, bool(readonly))


method = _MethodDecorator()
