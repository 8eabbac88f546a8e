"""A client's use of its codec: large values leave a request, and return to an answer."""

from __future__ import annotations

from typing import Any

from durable_actors.model import requests
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec, mismatch
from durable_actors.model.requests import Request
from durable_actors.model.values import ANY, Walk
from durable_actors.workflow.registry import Registry

_MASK = "(encoded)"


def needs_offloading(codec: Codec, request: Request[Any]) -> bool:
    return request.traits.offloads and encoding.has_large(codec, request)


def check_named_starts(codec: Codec, request: Request[Any], registry: Registry) -> None:
    """An engine reads no blob when it accepts a start, so whoever has the code checks it here."""
    for new in request.instances if isinstance(request, requests.Start) else ():
        known = None if new.home else registry.workflow(new.workflow, new.version)
        if known is not None and encoding.has_large(codec, new):
            known.parameters.unpack(new.arguments, walk=Walk(is_first=True))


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
