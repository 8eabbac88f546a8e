"""Lets a page, which is built on a thread, make requests of any kind of engine or client."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from durable_actors.client.access import ask, has_reader_key
from durable_actors.client.faces import Exchanges
from durable_actors.client.instances import AsyncInstances, Instances
from durable_actors.hosts.reader import Reader
from durable_actors.model.requests import Request

A = TypeVar("A")

#: An engine or client, or a function that opens one for the length of a request.
Source = Instances | AsyncInstances | Callable[[], AbstractContextManager[Instances]]


class Access:
    """The engine, for one request. `read_only` says why nothing can be changed, if so."""

    def __init__(self, ask: Callable[[Request[Any]], Any], read_only: str) -> None:
        self._ask = ask
        self.read_only = read_only

    def ask(self, request: Request[A]) -> A:
        answer: A = self._ask(request)
        return answer

    def carry_out(self, steps: Exchanges[A]) -> A:
        """A client's operation that takes several requests, none of which waits."""
        try:
            exchange = next(steps)
            while True:
                exchange = steps.send(self._ask(exchange.request))
        except StopIteration as end:
            result: A = end.value
            return result


@contextlib.contextmanager
def access(source: Source, loop: asyncio.AbstractEventLoop) -> Iterator[Access]:
    """Call this on a thread other than the loop's."""
    if isinstance(source, AsyncInstances):
        # An `AsyncEngine` may open at its first use, which must be on its loop.
        async def ask_on_loop(request: Request[Any]) -> Any:
            return await ask(source, request)

        yield Access(
            lambda request: asyncio.run_coroutine_threadsafe(ask_on_loop(request), loop).result(),
            _why_read_only(source),
        )
    elif isinstance(source, Instances):
        yield Access(partial(ask, source), _why_read_only(source))
    else:
        with source() as opened:
            yield Access(partial(ask, opened), _why_read_only(opened))


def _why_read_only(source: Instances | AsyncInstances) -> str:
    if isinstance(source, Reader):
        return "no engine is running"
    return "the key has the role 'reader'" if has_reader_key(source) else ""
