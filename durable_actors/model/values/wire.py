"""Trees, and the msgpack bytes that store them. `docs/store-format.md` shows every kind of tree.

A tree is a value spelled with only what msgpack has. A container that msgpack lacks is a list that
begins with a marker, which is an extension. Items follow their marker and are not packed inside
it, so that the whole value is one pass for the parser. The codes are stored, so they never change.
"""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.msgpack import Ext
from msgspec.structs import replace

#: Types that stand for themselves in a tree and hold nothing else.
ATOMS: frozenset[type] = frozenset({type(None), bool, int, float, str, bytes})

TUPLE, SET, FROZENSET, PAIRS, RECORD, TABLE, NAMED = range(1, 8)
BIG_INT, RAW_STR, DECIMALS, DECIMAL = 8, 9, 10, 20
_LEAVES = "datetime date time timedelta Decimal UUID Path PurePosixPath PureWindowsPath"
LEAF_NAMES = {BIG_INT: "int", RAW_STR: "str", **dict(enumerate(_LEAVES.split(), 16))}
#: Hidden cells: a model's extra fields, and the plain data to validate if nothing else will do.
EXTRA, WHOLE = "*", "!"
#: The name of a link, and the start of that of a hidden cell whose attribute has links.
LINKED = "&"
#: Names that a whole value may have: it has passed its annotation's checks, or a person wrote it.
CHECKED, RAW = "=", "?"


class Marked:
    """The kind of a tree that was an object of some class."""


class Header(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True):
    """Says what the cells of a record, or the columns of a table, are. Dicts have no `name`."""

    name: str
    fields: tuple[str, ...]
    unset: tuple[str, ...] = ()
    #: Attributes that are not fields. Their cells come last.
    hidden: tuple[str, ...] = ()
    #: Something that the class derives is not stored, so its hook has to run again.
    is_partial: bool = False
    is_root: bool = False
    #: The other members of its union that it could be taken for, if its class were gone.
    rivals: tuple[str, ...] = ()
    #: Hidden attributes that a model counts among its set fields.
    also_set: tuple[str, ...] = ()
    #: Hidden attributes that the class declared or derived, as against those that were put on it.
    own: tuple[str, ...] = ()
    #: What the class's hooks set in other ways than by name on the object; see `hooks.py`.
    indirect: tuple[str, ...] = ()


_CONTAINERS: dict[int, type] = {TUPLE: tuple, SET: set, FROZENSET: frozenset, PAIRS: dict}
_MARKERS: dict[type, Ext] = {kind: Ext(code, b"") for code, kind in _CONTAINERS.items()}
_KINDS = _CONTAINERS | {RECORD: Marked, NAMED: Marked}

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_scan = msgspec.msgpack.Decoder(msgspec.Raw).decode
read_header = lru_cache(maxsize=256)(msgspec.msgpack.Decoder(Header).decode)

#: What reading bytes that nobody packed can raise.
MALFORMED = (msgspec.DecodeError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)


def encode(tree: object) -> bytes:
    try:
        return _encode(tree)
    except (OverflowError, UnicodeEncodeError):
        # Huge ints and surrogates are too rare to look for in every value.
        return _encode(_escape(tree))


def decode(data: bytes) -> Any:
    # The decoder allocates whatever length a header claims. The scan allocates nothing,
    # and proves that everything claimed is really there.
    if len(data) > 4:  # or it could claim little
        _scan(data)
    return _decode(data)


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


def marker(code: int, header: Header) -> Ext:
    return Ext(code, _encode(header))


def named(name: str, tree: Any) -> list[Any]:
    return [Ext(NAMED, name.encode()), tree]


def join_items(kind: type, items: list[Any]) -> list[Any]:
    return [_MARKERS[kind], *items]


def join_pairs(keys: list[Any], values: list[Any]) -> Any:
    if {str}.issuperset(map(type, keys)):
        return dict(zip(keys, values, strict=True))
    return [_MARKERS[dict], *(part for pair in zip(keys, values, strict=True) for part in pair)]


def code_of(tree: Any) -> int:
    """That of the extension that a list begins with, or 0."""
    return tree[0].code if type(tree) is list and tree and type(tree[0]) is Ext else 0


def kind_of(tree: Any) -> type:
    """The container type that `tree` spells, or else its own type."""
    if type(tree) is list and tree and type(tree[0]) is Ext:
        return _KINDS.get(tree[0].code, list)
    return type(tree)


def class_name(tree: Any) -> str:
    """The name in a tree's mark, without what is in brackets. It is empty if there is no mark."""
    if code_of(tree) == RECORD:
        return read_header(tree[0].data).name.partition("[")[0]
    return str(tree[0].data.decode()).partition("[")[0] if code_of(tree) == NAMED else ""


def detail(tree: Any) -> str:
    """What follows the bracket in the name of a tree that is `named`."""
    return str(tree[0].data.decode()).partition("[")[2] if code_of(tree) == NAMED else ""


def rows(tree: list[Any]) -> list[Any]:
    """The trees of a list's items, however compactly it is stored."""
    if (code := code_of(tree)) == DECIMALS:
        return [Ext(DECIMAL, text) for text in tree[0].data.split()]
    if code != TABLE:
        return tree
    header, cells = read_header(tree[0].data), zip(*map(rows, tree[1:]), strict=True)
    if header.name:
        return [[Ext(RECORD, tree[0].data), *row] for row in cells]
    return [dict(zip(header.fields, row, strict=True)) for row in cells]


def with_rivals(tree: Any, rivals: set[str]) -> Any:
    """`tree`, whose outermost objects say that they are of none of these classes."""
    if rivals and type(tree) is dict:
        return {key: with_rivals(part, rivals) for key, part in tree.items()}
    if not rivals or type(tree) is not list:
        return tree
    if (code := code_of(tree)) == NAMED and tree[0].data.count(b"[") > 1:  # an enum's member
        parts = [*tree[0].data.decode().split("[", 3), ""]
        return named("[".join([*parts[:3], " ".join([parts[3], *sorted(rivals)])]), tree[1])
    if code in (RECORD, TABLE) and (header := read_header(tree[0].data)).name:
        return [marker(code, replace(header, rivals=(*header.rivals, *sorted(rivals)))), *tree[1:]]
    return [with_rivals(part, rivals) for part in tree]


def unmarked(tree: list[Any]) -> Any:
    """The plain data that a marked tree stands for. Marks further in stay."""
    if code_of(tree) == NAMED:
        return tree[1]
    header = read_header(tree[0].data)
    cells = dict(zip(header.fields + header.hidden, tree[1:], strict=True))
    if header.is_root or WHOLE in cells:
        return cells[WHOLE if WHOLE in cells else "root"]
    return {name: cells[name] for name in header.fields} | cells.get(EXTRA, {})
