"""Measures roughly how much memory an object keeps alive."""

from __future__ import annotations

import gc
import sys
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType

import msgspec

#: These belong to the program, or lead out to the whole process.
_NOT_OWNED = (type, ModuleType, CodeType, FrameType, TracebackType)
#: Of a larger container, only about this many items are looked at, and stand for the rest.
_SAMPLE = 100
_MOST_OBJECTS = 20_000


def deep_size(root: object, shared: tuple[type, ...]) -> int | None:
    """Objects of the `shared` types are left out. None if it would take too long to tell."""
    seen: dict[int, object] = {}
    waiting: list[tuple[object, float]] = [(root, 1.0)]
    total, skipped = 0.0, _NOT_OWNED + shared
    while waiting:
        item, count = waiting.pop()
        if id(item) in seen or issubclass(type(item), skipped):
            continue
        if len(seen) == _MOST_OBJECTS:
            return None
        seen[id(item)] = item
        total += count * _own_size(item)
        if parts := _parts_of(item):
            # An odd stride does not take only the keys of a dict, or only its values.
            sample = parts[:: len(parts) // _SAMPLE | 1]
            waiting += ((part, count * len(parts) / len(sample)) for part in sample)
    return int(total)


def _own_size(item: object) -> int:
    try:
        return sys.getsizeof(item)
    except Exception:  # from a class's own `__sizeof__`
        return 0


def _parts_of(item: object) -> list[object] | tuple[object, ...]:
    if type(item) is FunctionType:
        return item.__closure__ or ()  # and not its module's globals
    if issubclass(type(item), msgspec.Struct):  # the collector does not know all of these
        return [getattr(item, name, None) for name in item.__struct_fields__]  # type: ignore[attr-defined]
    return gc.get_referents(item)
