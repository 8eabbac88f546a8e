"""Trees, and the msgpack bytes that store them.

A tree is a value spelled with only what msgpack has:

    None, bool, int, float, str, bytes, list    themselves
    dict whose keys are all str                 itself
    any other dict                              [PAIRS, key, value, key, value, ...]
    tuple, set, frozenset                       [TUPLE, item, ...] and so on
    datetime, Decimal and other leaves          an extension with a payload (see `leaves`)

A marker such as TUPLE is an extension with no payload, so no value can be taken for one.
Items follow their marker instead of being packed inside it, which keeps the whole value
one pass for the parser however deeply it nests.

The codes are stored, so they never change.
"""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.msgpack import Ext

#: Types that stand for themselves in a tree and hold nothing else.
ATOMS: frozenset[type] = frozenset({type(None), bool, int, float, str, bytes})

TUPLE, SET, FROZENSET, PAIRS = 1, 2, 3, 4
BIG_INT, RAW_STR = 8, 9

_KINDS: dict[int, type] = {TUPLE: tuple, SET: set, FROZENSET: frozenset, PAIRS: dict}
_MARKERS = {kind: Ext(code, b"") for code, kind in _KINDS.items()}

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_scan = msgspec.msgpack.Decoder(msgspec.Raw).decode


def encode(tree: object) -> bytes:
    try:
        return _encode(tree)
    except (OverflowError, UnicodeEncodeError):
        # Huge ints and surrogates are too rare to look for in every value.
        return _encode(_escape(tree))


def decode(data: bytes) -> Any:
    """The tree in `data`. Raises one of `MALFORMED` if there is none."""
    # The decoder allocates whatever length a header claims. The scan allocates nothing,
    # and proves that everything claimed is really there.
    _scan(data)
    return _decode(data)


MALFORMED = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)


def _escape(tree: Any) -> Any:
    """Replace the ints and strs that msgpack cannot hold with extensions."""
    kind = type(tree)
    if kind is int and not -(2**63) <= tree < 2**64:
        return Ext(BIG_INT, tree.to_bytes(tree.bit_length() // 8 + 1, "big", signed=True))
    if kind is str:
        try:
            tree.encode()
        except UnicodeEncodeError:
            return Ext(RAW_STR, tree.encode("utf-8", "surrogatepass"))
    if kind is list or kind is tuple:
        return list(map(_escape, tree))
    if kind is dict:
        return join_pairs(list(map(_escape, tree)), list(map(_escape, tree.values())))
    return tree


def join_items(kind: type, items: list[Any]) -> list[Any]:
    return items if kind is list else [_MARKERS[kind], *items]


def join_pairs(keys: list[Any], values: list[Any]) -> Any:
    if {str}.issuperset(map(type, keys)):
        tree = dict(zip(keys, values, strict=True))
        if len(tree) == len(keys):
            return tree
    return [_MARKERS[dict], *(part for pair in zip(keys, values, strict=True) for part in pair)]


def kind_of(tree: Any) -> type:
    """The container type that `tree` spells, or else its own type."""
    if type(tree) is list and tree and type(tree[0]) is Ext:
        return _KINDS.get(tree[0].code, list)
    return type(tree)


def split_items(kind: type, tree: list[Any]) -> list[Any]:
    return tree if kind is list else tree[1:]


def split_pairs(tree: Any) -> tuple[list[Any], list[Any]]:
    """Keys and values. Damaged bytes can leave the last key without a value."""
    if type(tree) is dict:
        return list(tree), list(tree.values())
    return tree[1::2], tree[2::2]
