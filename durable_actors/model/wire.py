"""Requests and answers as bytes, for clients in other processes."""

from __future__ import annotations

import functools
import operator
import typing
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from durable_actors.model import actor_requests, labels, requests
from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.events import Headers
from durable_actors.model.interceptors import check_headers
from durable_actors.model.limits import check_name
from durable_actors.model.payloads.codec import mismatch
from durable_actors.model.requests import Rejection, Request

RECEIPT_BYTES = 12


def _kinds(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield from _kinds(kind) if kind.__subclasses__() else [kind]


class _Envelope(msgspec.Struct, array_like=True, omit_defaults=True):
    request: msgspec.Raw
    #: Made by the client for a request that changes something, so that a repeat is known.
    receipt: bytes | None = None
    headers: Headers = None


class _CodedEnvelope(_Envelope):
    #: The name of the client's codec.
    codec: str | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode_envelope = msgspec.msgpack.Decoder(_CodedEnvelope).decode
_decode_request: Callable[[msgspec.Raw], Any] = msgspec.msgpack.Decoder(
    functools.reduce(operator.or_, _kinds(Request))
).decode
_decode_rejected = msgspec.msgpack.Decoder(Rejection).decode


def encode_request(request: Request[Any], receipt: bytes | None, codec: str | None = None) -> bytes:
    if codec is not None:
        return _encode(_CodedEnvelope(msgspec.Raw(_encode(request)), receipt, codec=codec))
    return _encode(_Envelope(msgspec.Raw(_encode(request)), receipt))


def decode_request(data: bytes, codec: str | None = None) -> tuple[Request[Any], bytes | None]:
    """Raises only `BadValue`, or `Refused` for a write that was made without `codec`."""
    try:
        envelope = _decode_envelope(data)
        request: Request[Any] = _decode_request(envelope.request)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadValue(f"the engine cannot read the request: {str(error)[:200]}") from None
    if envelope.receipt is not None and len(envelope.receipt) != RECEIPT_BYTES:
        raise BadValue(f"the request's id must have {RECEIPT_BYTES} bytes")
    _check(request)
    if envelope.codec != codec and not request.traits.is_read:
        raise Refused(mismatch(codec, envelope.codec and envelope.codec[:255]))
    return request, envelope.receipt


def _check(request: Request[Any]) -> None:
    """What a client of ours has checked already, and what types alone cannot say."""
    if isinstance(request, requests.PurgeMatching):
        request = request.filter
    if isinstance(request, requests.Browse):
        _check(request.filter)
        check_name(request.prefix or "none", "the start of an id")
    _check_actors(request)
    signal = getattr(request, "signal", None)
    names = [getattr(request, field, None) for field in ("id", "key", "name", "signal_key")]
    if isinstance(request, requests.Start):
        ids = {new.id for new in request.instances}
        if len(ids) < len(request.instances) or (signal is not None and len(ids) != 1):
            raise BadValue("a start needs distinct ids, and exactly one if it has a signal")
        names += [*ids, *request.memo, *(new.workflow for new in request.instances)]
        labels.check_label(labels.memo_size(request.memo), "the memo")
    if isinstance(request, requests.DrainWorkers) and request.id is request.build is None:
        raise BadValue("a drain needs a worker's id or a build label")
    for carrier in (request, signal):
        check_headers(getattr(carrier, "headers", None))
    labels.check_tags(getattr(request, "tags", {}))
    for name in [*names, signal.name if signal else None]:
        if name is not None:
            check_name(name, "a name in the request")


def _check_actors(request: Request[Any]) -> None:
    names = [getattr(request, field, None) for field in ("actor", "table")]
    if isinstance(request, actor_requests.Messaging):
        is_ask = isinstance(request, actor_requests.AskActor)
        if len(request.calls) > 1 and (not request.is_atomic if is_ask else request.key):  # type: ignore[attr-defined]
            raise BadValue("an ask, and a tell that has a key, need exactly one call")
        names += {name for call in request.calls for name in (call.actor, call.id, call.method)}
    elif isinstance(request, actor_requests.ReadActor):
        names += (request.call.actor, request.call.id, request.call.method)
    elif isinstance(request, actor_requests.AwaitAnswer):
        names += (name for address in request.actors for name in address)
    elif isinstance(request, actor_requests.ListActors | actor_requests.BrowseActors):
        names += (request.prefix or None, request.start)
    for name in names:
        if name is not None:
            check_name(name, "a name in the request")


def encode_answer(answer: object) -> bytes:
    return (b"!" if isinstance(answer, Rejection) else b"=") + _encode(answer)


def decode_answer(request: Request[Any], data: bytes) -> object:
    decode = _decode_rejected if data.startswith(b"!") else _answer_decoder(type(request))
    try:
        return decode(memoryview(data)[1:])
    except msgspec.MsgspecError as error:
        return Rejection("Unreachable", f"the engine's answer cannot be read: {error}")


@functools.cache
def _answer_decoder(kind: Any) -> Callable[[memoryview], Any]:
    (answer,) = typing.get_args(kind.__orig_bases__[0])
    return msgspec.msgpack.Decoder(answer).decode
