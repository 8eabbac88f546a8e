"""Refuses a value whose shared parts would be copied without end.

A part that is held in two places is stored twice. So a few dozen objects that refer to each other
in layers can stand for billions, which would fill the memory long before their size is known.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from durable_actors.model.values.shape import TooManyCopies, Walk

#: Only a value that is so deep is looked at, so that most cost nothing.
DEEP = 10
#: It is refused if it has so many parts, and also so many times those that are in memory.
_MOST_PARTS, _MOST_TIMES = 5_000_000, 100


def check(walk: Walk) -> None:
    walk.is_measured, counts = True, dict[int, int]()
    held = 0

    def count(value: Any) -> int:
        nonlocal held
        if (known := counts.get(id(value))) is not None:
            return known
        if not (parts := [*_parts(value)]):
            return 1
        counts[id(value)], held = 1, held + len(parts)  # a cycle is refused for its depth
        counts[id(value)] = total = 1 + sum(map(count, parts))
        return total

    if count(walk.root) > max(_MOST_PARTS, _MOST_TIMES * held):
        raise TooManyCopies


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque | dict):
        return value.values() if isinstance(value, dict) else value
    kind = type(value)
    fields = getattr(kind, "__pydantic_fields__", None) or getattr(kind, "__dataclass_fields__", {})
    # What a hook has put in a field may be stored as links.
    given = (name for name, field in fields.items() if getattr(field, "init", True) is not False)
    return [getattr(value, name, None) for name in given]
