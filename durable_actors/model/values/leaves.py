"""Standard types that msgpack lacks, each as one extension.

The codes and payloads are stored, so they never change. `wire` owns the codes below 16.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID

from msgspec.msgpack import Ext

from durable_actors.model.values import wire
from durable_actors.model.values.shape import Misfit, damaged

_MICROSECOND = timedelta(microseconds=1)
_SPAN = struct.Struct(">iII")
# No dots: a key becomes a file path, and must stay inside the time zone database.
_ZONE_KEY = re.compile(r"[A-Za-z0-9_+-]{1,64}(/[A-Za-z0-9_+-]{1,64}){0,4}")


def _write_text(value: object) -> bytes:
    return str(value).encode("utf-8", "surrogatepass")


def _read_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _write_zone(zone: tzinfo | None) -> str:
    """Nothing if naive, else `@key` or `microseconds[ name]`."""
    if zone is None:
        return ""
    if type(zone) is not timezone:
        from zoneinfo import ZoneInfo  # costs milliseconds to import, and few need it

        if type(zone) is ZoneInfo and _ZONE_KEY.fullmatch(zone.key or ""):
            return f"@{zone.key}"
    try:
        # Only a zone whose offset never changes can answer without a date.
        offset, name = zone.utcoffset(None), zone.tzname(None)
    except Exception:
        offset = name = None
    if offset is None:
        raise Misfit(
            f"its time zone, of type {type(zone).__name__}, cannot be stored",
            "Use datetime.timezone, or a zoneinfo.ZoneInfo made from a key",
        )
    if name is None or name == timezone(offset).tzname(None):
        return str(offset // _MICROSECOND)
    return f"{offset // _MICROSECOND} {name}"


def _read_zone(text: str) -> tzinfo | None:
    if not text:
        return None
    if text[0] == "@" and _ZONE_KEY.fullmatch(text, 1):
        from zoneinfo import ZoneInfo

        try:
            return ZoneInfo(text[1:])
        except Exception:
            raise Misfit(
                "its time zone is not known on this host", "Install or update tzdata"
            ) from None
    microseconds, named, name = text.partition(" ")
    offset = int(microseconds) * _MICROSECOND
    return timezone(offset, name) if named else timezone(offset)


def _write_clock(value: datetime | time) -> bytes:
    local = value.replace(tzinfo=None).isoformat()
    return _write_text(f"{local} {value.fold} {_write_zone(value.tzinfo)}")


def _read_clock(kind: type[datetime] | type[time], data: bytes) -> datetime | time:
    local, fold, zone = _read_text(data).split(" ", 2)
    return kind.fromisoformat(local).replace(fold=int(fold), tzinfo=_read_zone(zone))


class _Leaf(NamedTuple):
    code: int
    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]


_LEAVES: dict[type, _Leaf] = {
    datetime: _Leaf(16, _write_clock, lambda data: _read_clock(datetime, data)),
    date: _Leaf(17, _write_text, lambda data: date.fromisoformat(data.decode())),
    time: _Leaf(18, _write_clock, lambda data: _read_clock(time, data)),
    timedelta: _Leaf(
        19,
        lambda span: _SPAN.pack(span.days, span.seconds, span.microseconds),
        lambda data: timedelta(*_SPAN.unpack(data)),
    ),
    Decimal: _Leaf(20, _write_text, lambda data: Decimal(data.decode())),
    UUID: _Leaf(21, lambda uuid: uuid.bytes, lambda data: UUID(bytes=data)),
    type(Path()): _Leaf(22, _write_text, lambda data: Path(_read_text(data))),
    PurePosixPath: _Leaf(23, _write_text, lambda data: PurePosixPath(_read_text(data))),
    PureWindowsPath: _Leaf(24, _write_text, lambda data: PureWindowsPath(_read_text(data))),
}
_READERS: dict[int, Callable[[bytes], Any]] = {
    wire.BIG_INT: lambda data: int.from_bytes(data, "big", signed=True),
    wire.RAW_STR: _read_text,
    **{leaf.code: leaf.read for leaf in _LEAVES.values()},
}

LEAF_TYPES = frozenset(_LEAVES)


def dump_leaf(value: object) -> Ext:
    leaf = _LEAVES[type(value)]
    return Ext(leaf.code, leaf.write(value))


def load_leaf(tree: Ext) -> Any:
    try:
        return _READERS[tree.code](bytes(tree.data))
    except (KeyError, ValueError, ArithmeticError, struct.error):
        raise damaged() from None
