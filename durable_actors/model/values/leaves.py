"""Standard types that msgpack lacks, each as one extension. The payloads never change."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

import msgspec
from msgspec.msgpack import Ext

from durable_actors.model.values import wire
from durable_actors.model.values.shape import Misfit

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
    if zone is None or zone is UTC:
        return "0" if zone else ""
    # By name, since `zoneinfo` costs milliseconds to import, and few need it.
    if type(zone).__module__ == "zoneinfo" and _ZONE_KEY.fullmatch(
        key := getattr(zone, "key", "") or ""
    ):
        return f"@{key}"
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


@lru_cache(maxsize=256)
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


#: By identity, since zones of one offset are equal whatever their names. Each is kept alive.
_ZONES: dict[int, tuple[str, tzinfo | None]] = {}


def _remember(zone: tzinfo | None) -> tuple[str, tzinfo | None]:
    if len(_ZONES) > 256:
        _ZONES.clear()
    return _ZONES.setdefault(id(zone), (_write_zone(zone), zone))


def _write_clock(value: datetime | time) -> bytes:
    zone = _ZONES.get(id(value.tzinfo)) or _remember(value.tzinfo)
    # Its own `isoformat` would work out the offset, which takes longer than all the rest.
    if isinstance(value, datetime):
        local = f"{date.isoformat(value)}T{value.time().isoformat()}"
    else:
        local = value.replace(tzinfo=None).isoformat()
    return f"{local} {value.fold} {zone[0]}".encode("utf-8", "surrogatepass")


def _read_clock(kind: Any, data: bytes) -> Any:
    text, fold, zone = data.decode("utf-8", "surrogatepass").split(" ", 2)
    local = kind.fromisoformat(text)
    if kind is datetime and fold == "0":
        return datetime.combine(local, local.time(), _read_zone(zone))  # quicker than `replace`
    return local.replace(fold=int(fold), tzinfo=_read_zone(zone))


#: In the order of their codes, from 16.
_LEAVES: dict[type, tuple[Callable[[Any], bytes], Callable[[bytes], Any]]] = {
    datetime: (_write_clock, partial(_read_clock, datetime)),
    date: (_write_text, lambda data: date.fromisoformat(data.decode())),
    time: (_write_clock, partial(_read_clock, time)),
    timedelta: (
        lambda span: _SPAN.pack(span.days, span.seconds, span.microseconds),
        lambda data: timedelta(*_SPAN.unpack(data)),
    ),
    Decimal: (_write_text, lambda data: Decimal(data.decode())),
    UUID: (lambda uuid: uuid.bytes, lambda data: UUID(bytes=data)),
    type(Path()): (_write_text, lambda data: Path(_read_text(data))),
    PurePosixPath: (_write_text, lambda data: PurePosixPath(_read_text(data))),
    PureWindowsPath: (_write_text, lambda data: PureWindowsPath(_read_text(data))),
}
_WRITERS = {kind: (code, write) for code, (kind, (write, _)) in enumerate(_LEAVES.items(), 16)}
_READERS: dict[int, Callable[[bytes], Any]] = {
    wire.BIG_INT: lambda data: int.from_bytes(data, "big", signed=True),
    wire.RAW_STR: _read_text,
    **{code: read for code, (_, read) in enumerate(_LEAVES.values(), 16)},
}

LEAF_TYPES = frozenset(_LEAVES)


def readers(kinds: frozenset[type]) -> dict[int, Callable[[bytes], Any]]:
    """By their codes."""
    return {code: _READERS[code] for kind, (code, _) in _WRITERS.items() if kind in kinds}


def dump_leaf(value: object) -> Ext:
    code, write = _WRITERS[type(value)]
    return Ext(code, write(value))


def load_leaf(tree: Any) -> Any:
    return _READERS[tree.code](tree.data)


def from_json(cls: Any, data: Any) -> Any:
    if data and (issubclass(cls, PurePath) or cls is os.PathLike):
        return (Path if cls is os.PathLike else cls)(data)
    return msgspec.convert(data, cls)


def dump_decimals(values: list[Decimal]) -> list[Ext]:
    return [Ext(wire.DECIMALS, " ".join([f"{value!s}" for value in values]).encode())]


def load_decimals(tree: list[Any]) -> list[Decimal]:
    return [*map(Decimal, tree[0].data.decode().split())]
