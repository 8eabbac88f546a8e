"""Rows to columns and back. Checking and converting a column is one call into C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from durable_actors.model.values.shape import Shape, Walk, deeper

MOST_COLUMNS = 64


def dump_columns(shapes: Sequence[Shape], rows: Any, depth: int, walk: Walk) -> list[Any]:
    depth, columns = deeper(depth), zip(*rows, strict=True)
    return [
        shape.dump_list(list(column), depth, walk)
        for shape, column in zip(shapes, columns, strict=True)
    ]


def load_rows(
    shapes: Sequence[Shape], names: Sequence[str], tree: list[Any], depth: int, walk: Walk
) -> Any:
    """The rows of a table as dicts, or None if it has an odd number of columns."""
    if not 0 < len(names) <= MOST_COLUMNS:
        return None
    depth, columns = deeper(depth), zip(shapes, tree[1:], strict=True)
    loaded = [shape.load_list(column, depth, walk) for shape, column in columns]
    return _dict_maker(len(names))(zip(*loaded, strict=True), *names)


@lru_cache
def _dict_maker(width: int) -> Callable[..., Any]:
    """A dict display is four times as quick as `dict(zip(...))`. The code is made of numbers."""
    keys, cells = ("".join(f"{letter}{n}, " for n in range(width)) for letter in "kc")
    pairs = ", ".join(f"k{n}: c{n}" for n in range(width))
    return eval(f"lambda rows, {keys}: [{{{pairs}}} for {cells} in rows]")  # type: ignore[no-any-return]
