"""How an operation that is written once becomes a sync method and an async one.

An operation is a generator with no I/O. It yields each request and is sent the answer:

    @operation
    def runs(self) -> Exchanges[list[RunInfo]]:
        return (yield from ask(requests.ListRuns(self._ref)))

A class that derives from a class of operations and from `SyncFace` or `AsyncFace` gets an ordinary
method for each, which drives the generator over the object's channel. These are real functions, so
`help`, `inspect`, mocks and `super()` treat them like any other.
"""

from __future__ import annotations

import functools
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from types import FunctionType, GenericAlias
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from durable_actors.client.channels import AsyncChannel, Channel, Exchange
from durable_actors.model.requests import Request

P = ParamSpec("P")
T = TypeVar("T")
Sync_co = TypeVar("Sync_co", covariant=True)
Async_co = TypeVar("Async_co", covariant=True)
if TYPE_CHECKING:
    import typing_extensions

    #: A result. It is `Any` if no argument decides it, as when a query is named by a string.
    R = typing_extensions.TypeVar("R", default=Any)
else:
    R = TypeVar("R")

#: An operation that returns a `T`.
Exchanges = Generator[Exchange, Any, T]
#: An operation whose caller iterates. Between its requests it yields pages of `T`.
Paging = Generator[Exchange | Iterable[T], Any, None]
Awaited = Coroutine[Any, Any, T]


def ask(request: Request[T]) -> Exchanges[T]:
    answer: T = yield Exchange(request, None)
    return answer


def ask_within(request: Request[T], timeout: float | None) -> Exchanges[T | None]:
    """The answer, or None if it has not come in time."""
    answer: T | None = yield Exchange(request, timeout)
    return answer


class ClientOperation(Generic[Sync_co, Async_co]):
    """A generator function, with the types of the two methods that are made of it."""

    def __init__(self, steps: Callable[..., Any], is_paged: bool = False) -> None:
        self.steps = steps
        self.is_paged = is_paged

    if TYPE_CHECKING:  # At run time, the faces have replaced it with functions.

        @overload
        def __get__(self, face: SyncFace, owner: Any, /) -> Sync_co: ...
        @overload
        def __get__(self, face: AsyncFace, owner: Any, /) -> Async_co: ...
        @overload
        def __get__(self, face: None, owner: Any, /) -> Callable[..., Any]: ...
        def __get__(self, face: object, owner: Any, /) -> object: ...


def operation(
    steps: Callable[Concatenate[Any, P], Exchanges[R]],
) -> ClientOperation[Callable[P, R], Callable[P, Awaited[R]]]:
    return ClientOperation(steps)


def paged_operation(
    steps: Callable[Concatenate[Any, P], Paging[T]],
) -> ClientOperation[Callable[P, Iterator[T]], Callable[P, AsyncIterator[T]]]:
    """It runs up to its first request when it is called, so bad arguments are refused at once."""
    return ClientOperation(steps, is_paged=True)


class SyncFace:
    """Turns the operations that a class inherits into methods that block."""

    _channel: Channel

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _add_methods(cls, _sync_method, Iterator, "Handle")


class AsyncFace:
    """Turns the operations that a class inherits into methods that are awaited."""

    _channel: AsyncChannel

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _add_methods(cls, _async_method, AsyncIterator, "AsyncHandle")


def _resume(steps: Generator[Any, Any, Any], answer: object = None) -> Any:
    """What the operation gives next: a request to send, a page, or its result."""
    try:
        return steps.send(answer)
    except StopIteration as end:
        return end.value


def _sync_method(function: Callable[..., Any], is_paged: bool) -> Callable[..., Any]:
    def drive(self: SyncFace, steps: Exchanges[Any], step: object) -> Any:
        try:
            while isinstance(step, Exchange):
                step = _resume(steps, self._channel.perform(step))
        except BaseException:
            steps.close()
            raise
        return step

    def items(self: SyncFace, steps: Exchanges[Any], step: object) -> Iterator[Any]:
        while (page := drive(self, steps, step)) is not None:
            yield from page
            step = _resume(steps)

    return _started(function, items if is_paged else drive)


def _async_method(function: Callable[..., Any], is_paged: bool) -> Callable[..., Any]:
    async def drive(self: AsyncFace, steps: Exchanges[Any], step: object) -> Any:
        try:
            while isinstance(step, Exchange):
                step = _resume(steps, await self._channel.perform(step))
        except BaseException:
            steps.close()
            raise
        return step

    async def items(self: AsyncFace, steps: Exchanges[Any], step: object) -> AsyncIterator[Any]:
        while (page := await drive(self, steps, step)) is not None:
            for item in page:
                yield item
            step = _resume(steps)

    async def method(self: AsyncFace, /, *args: Any, **kwargs: Any) -> Any:
        steps = function(self, *args, **kwargs)
        return await drive(self, steps, _resume(steps))

    return _started(function, items) if is_paged else method


def _started(function: Callable[..., Any], driver: Callable[..., Any]) -> Callable[..., Any]:
    """A method that runs the operation up to its first request, and then hands it to a driver."""

    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        steps = function(self, *args, **kwargs)
        return driver(self, steps, _resume(steps))

    return method


def _add_methods(cls: type, make_method: Callable[..., Any], iterator: type, handle: str) -> None:
    for base in cls.__bases__:
        for name, member in vars(base).items():
            if not isinstance(member, ClientOperation) or name in vars(cls):
                continue
            # Each face has its own copy, so that signatures and errors speak of the public method.
            old = member.steps
            new = FunctionType(
                old.__code__, old.__globals__, name, old.__defaults__, old.__closure__
            )
            new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, f"{cls.__name__}.{name}"
            result = re.sub(r"^\w+\[(.*)\]$", r"\1", old.__annotations__["return"])
            result = re.sub(r"\bHandle\b", handle, result)
            returns = GenericAlias(iterator, result) if member.is_paged else result
            new.__annotations__ = old.__annotations__ | {"return": returns}
            setattr(cls, name, functools.wraps(new)(make_method(new, member.is_paged)))
