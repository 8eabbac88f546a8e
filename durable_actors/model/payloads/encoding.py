"""Applies a codec to the fields of events, rows, requests and answers.

A field is plain, *encoded* (it went through `encode`) or a *pointer* (it went through `put` too).
Each form keeps the field's type, so the engine can keep accounts of, and pass on, what it cannot
read. A packed value never begins as the other two do, since msgpack has no use for 0xC1.

A value that is stored as a delta, and of which some part cannot be decoded here, is *patched*: it
has the base and each patch, so that it can be passed on to whoever has all the keys.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import hashlib
import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec.structs import force_setattr

from durable_actors.model.errors import CodecFailed
from durable_actors.model.limits import printable
from durable_actors.model.payloads import deltas, outages
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.payloads.fields import Secrecy, fields_with
from durable_actors.model.payloads.homes import NoEngine
from durable_actors.model.payloads.outages import Outage

T = TypeVar("T")

_ENCODED, _POINTER, _ENCODED_TEXT = b"\xc1sealed:", b"\xc1pointer:", "\x00sealed:"
_PATCHED = b"\xc1patched:"


class _Pointer(msgspec.Struct, array_like=True):
    reference: str
    #: Of the plain value, and encoded, so that two values can be compared without fetching them.
    digest: bytes


def _pointer(field: bytes) -> _Pointer:
    return msgspec.msgpack.decode(field[len(_POINTER) :], type=_Pointer)


def rewrite(
    item: T,
    change: Callable[[Any], Any],
    least: Secrecy = Secrecy.PRIVATE,
    secrecy: Secrecy = Secrecy.PAYLOAD,
) -> T:
    """A copy of `item`, with `change` applied to the bytes and texts that are at `least` so secret.

    `secrecy` is that of the field which holds `item`.
    """
    new: Any = item
    if isinstance(item, (bytes, str)):
        new = change(item) if secrecy >= least and item else item
    elif isinstance(item, msgspec.Struct):
        for name, its in fields_with(type(item), least):
            old = getattr(item, name)
            if old is not None and (field := rewrite(old, change, least, its)) is not old:
                new = copy.copy(item) if new is item else new
                force_setattr(new, name, field)
    elif isinstance(item, dict):
        fields = {key: rewrite(old, change, least, secrecy) for key, old in item.items()}
        new = item if all(fields[key] is old for key, old in item.items()) else fields
    elif isinstance(item, (list, tuple)):
        parts = [rewrite(old, change, least, secrecy) for old in item]
        if any(part is not old for part, old in zip(parts, item, strict=True)):
            new = type(item)(parts)
    return new  # type: ignore[no-any-return]


def _find(item: object, test: Callable[[Any], bool], least: Secrecy = Secrecy.PRIVATE) -> list[Any]:
    found = []

    def look(field: T) -> T:
        if test(field):
            found.append(field)
        return field

    rewrite(item, look, least)
    return found


def is_encoded(field: bytes | str) -> bool:
    if isinstance(field, str):
        return field.startswith(_ENCODED_TEXT)
    return field.startswith((_ENCODED, _POINTER, _PATCHED))


def may_be_in(data: bytes) -> bool:
    """A quick test of whether a message can have a field that is encoded."""
    return any(mark in data for mark in (_ENCODED[1:], _POINTER, _PATCHED))


def patched(base: bytes, patch: bytes) -> bytes:
    if not (is_encoded(base) or is_encoded(patch)):
        return deltas.patched(base, patch)
    return _PATCHED + msgspec.msgpack.encode([*(_parts(base) or [base]), patch])


def _parts(field: bytes | str) -> list[bytes]:
    if isinstance(field, bytes) and field.startswith(_PATCHED):
        with contextlib.suppress(msgspec.MsgspecError):  # it fails where it is read
            return msgspec.msgpack.decode(field[len(_PATCHED) :], type=list[bytes])
    return []


def _is_pointer(field: bytes | str) -> bool:
    return isinstance(field, bytes) and field.startswith(_POINTER)


def encoded_fields(item: object) -> list[bytes | str]:
    return _find(item, is_encoded)


def references(item: object) -> set[str]:
    found = set()
    for field in _find(item, _is_pointer):
        with contextlib.suppress(msgspec.MsgspecError):  # it fails where it is read
            found.add(_pointer(field).reference)
    return found


def renamed(item: T, rename: Callable[[str], str]) -> T:
    """`item` with other references in its pointers."""

    def change(field: Any) -> Any:
        with contextlib.suppress(msgspec.MsgspecError):  # it fails where it is read
            if _is_pointer(field):
                old = _pointer(field)
                if (reference := rename(old.reference)) != old.reference:
                    return _POINTER + msgspec.msgpack.encode(_Pointer(reference, old.digest))
        return field

    return rewrite(item, change)


def _call(step: Callable[[Any], T], argument: object) -> T:
    try:
        return step(argument)
    except NoEngine as error:
        raise error.cause from None
    except (Outage, CodecFailed):
        raise
    except Exception as error:
        raise CodecFailed(printable(f"the codec failed: {error}")) from error


def _transfer(step: Callable[[Any], T], argument: object) -> T:
    """Call a codec's `put`, `get` or `delete`."""
    try:
        return step(argument)
    except (NoEngine, CodecFailed, *outages.FINAL):
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise Outage(printable(f"the codec failed to reach its blobs: {problem}")) from error


def encoded(codec: Codec, item: T) -> T:
    def encode(field: bytes | str) -> bytes | str:
        if parts := _parts(field):
            return _PATCHED + msgspec.msgpack.encode(list(map(encode, parts)))
        if is_encoded(field):
            return field
        if isinstance(field, bytes):  # a delta's patch is encoded already
            return field if field.startswith(deltas.PREFIX) else _ENCODED + codec.encode(field)
        return _ENCODED_TEXT + base64.b64encode(codec.encode(field.encode())).decode()

    return rewrite(item, lambda field: _call(encode, field))


def decoded(codec: Codec, item: T) -> T:
    """Without I/O. What cannot be decoded stays encoded, and fails only whoever needs it."""

    def decode(field: bytes | str) -> bytes | str:
        try:
            return field if _is_pointer(field) else plain(codec, field)
        except CodecFailed:
            parts = _parts(field)
            return _PATCHED + msgspec.msgpack.encode(list(map(decode, parts))) if parts else field

    return rewrite(item, decode)


def plain(codec: Codec, field: bytes | str) -> bytes | str:
    def decode(field: bytes | str) -> bytes | str:
        if isinstance(field, str):
            return codec.decode(base64.b64decode(field[len(_ENCODED_TEXT) :])).decode()
        if parts := _parts(field):
            opened = (codec.decode(p[len(_ENCODED) :]) if is_encoded(p) else p for p in parts)
            return reduce(deltas.patched, opened)
        if _is_pointer(field):
            return codec.decode(_transfer(codec.get, _pointer(field).reference))
        return codec.decode(field[len(_ENCODED) :])

    return _call(decode, field) if is_encoded(field) else field


def fetched(codec: Codec, item: T) -> T:
    """`item` with every field plain. It may wait for I/O, and through a short outage."""
    return rewrite(item, lambda field: outages.patiently(partial(plain, codec, field)))


def _is_large(codec: Codec, field: bytes) -> bool:
    return codec.threshold is not None and len(field) > codec.threshold and not is_encoded(field)


def has_large(codec: Codec, item: object) -> bool:
    return bool(_find(item, lambda field: _is_large(codec, field), Secrecy.PAYLOAD))


class Offloading(Generic[T]):
    """Puts the large values of an item. After an outage, it goes on from where it was."""

    def __init__(self, codec: Codec, item: T) -> None:
        self._codec, self._item = codec, item
        #: For the large values that were put, in the order in which they are met.
        self._pointers: list[bytes] = []
        self._taker: Callable[[set[str]], None] | None = None
        self._lock = threading.Lock()

    def hand_over(self, taker: Callable[[set[str]], None]) -> None:
        """Give `taker` the blobs that were made, and any that a `run` under way will make."""
        with self._lock:
            self._taker, made = taker, references(self._pointers)
        if made:
            taker(made)

    def run(self) -> T:
        """The item with pointers for its large values. It may wait for I/O."""
        done = self._pointers[::-1]

        def pointer_to(value: bytes) -> bytes:
            if not _is_large(self._codec, value):
                return value
            return done.pop() if done else _call(self._put, value)

        return rewrite(self._item, pointer_to, Secrecy.PAYLOAD)

    def _put(self, value: bytes) -> bytes:
        codec = self._codec
        digest = codec.encode(hashlib.sha256(value).digest())
        reference = _transfer(codec.put, codec.encode(value))
        pointer = _POINTER + msgspec.msgpack.encode(_Pointer(reference, digest))
        with self._lock:
            self._pointers.append(pointer)
            taker = self._taker
        if taker is not None:
            taker({reference})
        return pointer


def offloaded(codec: Codec, item: T) -> T:
    """`item` with pointers for its large values. It may wait, through a short outage too."""
    offloading = Offloading(codec, item)
    try:
        return outages.patiently(offloading.run)
    except BaseException:
        with contextlib.suppress(CodecFailed):  # the search for stray blobs finds them then
            offloading.hand_over(partial(delete, codec))
        raise


def delete(codec: Codec, unused: set[str]) -> None:
    """Each reference leaves the set once its blob is gone, so this can be tried again."""
    for reference in list(unused):
        _call(partial(_transfer, codec.delete), reference)
        unused.remove(reference)


def may_point(data: bytes) -> bool:
    """A quick test of a worker's report: whether its result could be a pointer."""
    return data.find(_POINTER, 0, 2 * len(_POINTER)) >= 0


def same(codec: Codec | None, compare: Callable[[bytes, bytes], bool], a: bytes, b: bytes) -> bool:
    """Compare without I/O. A value that was offloaded equals only its very bytes."""
    if codec is None or not (is_encoded(a) or is_encoded(b)):
        return compare(a, b)

    def digest(field: bytes) -> bytes:
        if _is_pointer(field):
            return codec.decode(_pointer(field).digest)
        return hashlib.sha256(cast(bytes, plain(codec, field))).digest()

    return _call(digest, a) == _call(digest, b)


def size_limit(codec: Codec | None, max_value_size: int) -> int:
    """The limit on a value that is offloaded if it is large."""
    return max_value_size if codec is None or codec.threshold is None else 2**32 - 1
