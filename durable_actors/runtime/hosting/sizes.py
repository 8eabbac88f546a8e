"""Measures roughly how much memory an actor's code keeps alive.

That is too slow to do for each step. In between, memory is guessed from the packed bytes that the
code has seen, by a ratio that each measurement teaches for all that run the same code.
"""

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
#: Bytes in memory for each packed byte: the first guess, the least and the most. Whatever is
#: measured beyond the most is taken to be shared, as a large global object is.
_USUAL, _LEAST, _MOST = 4.0, 2.0, 32.0
#: What any run's frames and tasks take.
_FIXED = 4_000


class Scale:
    """Weighs one run."""

    __slots__ = ("_code", "_ratios", "_seen", "_size")

    def __init__(self, ratios: dict[str, float], code: str) -> None:
        self._ratios, self._code = ratios, code
        self._size = self._seen = 0

    def guess(self, seen: int) -> int:
        return self._size + int((seen - self._seen) * self._ratios.get(self._code, _USUAL))

    def measure(self, root: object, shared: tuple[type, ...], seen: int) -> None:
        size = deep_size(root, shared)
        size = self.guess(seen) if size is None else max(size - _FIXED, 0)
        self._size, self._seen = int(min(size, _MOST * seen)), seen
        before = self._ratios.get(self._code, _USUAL)
        self._ratios[self._code] = max(self._size / max(seen, 1), 0.9 * before, _LEAST)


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
