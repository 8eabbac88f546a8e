"""A client's use of its codec: large values leave a request, and return to an answer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from durable_actors.model import requests
from durable_actors.model.errors import BadValue, CodecFailed
from durable_actors.model.lazy import asyncio
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec, mismatch
from durable_actors.model.requests import NewInstance, Request
from durable_actors.model.values import ANY, Walk
from durable_actors.workflow.machine import validated
from durable_actors.workflow.registry import Registry

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")

_MASK = "(encoded)"
_MOST_TRANSFERS = 64


class TransferPool:
    """An async client's blob I/O. On the loop's few threads, an outage would stall the app."""

    @cached_property
    def _threads(self) -> Executor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_MOST_TRANSFERS, "durable-transfer")

    def _begin(self, transfer: Callable[[], T]) -> Future[T]:
        return self._threads.submit(copy_context().run, transfer)

    async def run(self, transfer: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._begin(transfer))

    async def offload(self, codec: Codec, request: T, transfer: Callable[[], T]) -> T:
        """If this is cancelled, the request is never sent, so its new blobs are deleted."""
        future = self._begin(transfer)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not future.cancel():
                self._threads.submit(_take_back, codec, request, future)
            raise


def _take_back(codec: Codec, request: T, offloaded: Future[T]) -> None:
    if offloaded.exception() is None:
        made = encoding.references(offloaded.result()) - encoding.references(request)
        with contextlib.suppress(CodecFailed):  # the search for stray blobs finds them then
            encoding.delete(codec, made)


def needs_offloading(codec: Codec, request: Request[Any]) -> bool:
    return request.traits.offloads and encoding.has_large(codec, request)


def with_checked_starts(codec: Codec, request: Request[Any], registry: Registry) -> Request[Any]:
    """An engine reads no blob when it accepts a start, so whoever has the code checks it here."""
    if not isinstance(request, requests.Start):
        return request
    return replace(request, instances=[_checked(codec, new, registry) for new in request.instances])


def _checked(codec: Codec, new: NewInstance, registry: Registry) -> NewInstance:
    known = None if new.home else registry.workflow(new.workflow, new.version)
    if known is None or not encoding.has_large(codec, new):
        return new
    try:
        arguments = known.parameters.unpack(new.arguments, walk=(walk := Walk(is_first=True)))
        if walk.has_validated:
            most = encoding.size_limit(codec, 0)
            return replace(
                new, validated=validated(known.parameters, new.arguments, arguments, most)
            )
    except BadValue as error:
        # Only the engine knows whether this repeats a start from before a check lapsed.
        return replace(new, refusal=str(error))
    return new


def needs_fetching(request: Request[Any], answer: object) -> bool:
    return request.traits.fetches and bool(encoding.encoded_fields(answer))


def masked(request: Request[Any], answer: object, codec_name: str = "") -> object:
    """The answer for a reader that lacks the store's codec, and may not know its name."""
    if needs_fetching(request, answer):
        return requests.Rejection("Refused", mismatch(codec_name, None))

    def mask(field: bytes | str) -> bytes | str:
        if not encoding.is_encoded(field):
            return field
        return _MASK if isinstance(field, str) else ANY.pack(_MASK)

    return encoding.rewrite(answer, mask)
