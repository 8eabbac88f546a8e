"""Hands stored values to workflow code, so that it gets the same ones on every replay.

Plain data under an annotation is validated, which may depend on the clock or make up an id. So its
validated form goes in the history. And an object that now has no annotation would arrive as plain
data, so the history says whether it did the first time.
"""

from __future__ import annotations

import contextlib
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.events import Delivered
from durable_actors.model.values import Parameters, Shape, Walk
from durable_actors.workflow.run import Run

Reader = Shape | Parameters


def deliver(run: Run, key: int | str, reader: Reader, data: bytes, what: str) -> Any:
    """The value in `data`. Raises `BadValue` if today's code cannot give it as it was."""
    past, walk = run.past, Walk()
    if past is None:
        value = reader.unpack(data, what, walk)
        if not (walk.has_validated or walk.stripped):
            return value
        packed = repacked(reader, value, run.max_value_size) if walk.has_validated else b""
        run.outputs.append(Delivered(key, packed, bool(walk.stripped)))
        return reader.unpack(packed, what) if packed else value
    if (mark := past.delivered.get(key)) is not None:
        run.outputs.append(mark)
    value = reader.unpack((mark and mark.value) or data, what, walk)
    if walk.stripped and not (mark and mark.is_stripped):
        raise BadValue(
            f"{what}: it holds an object of {walk.stripped}, which would now arrive as plain "
            "data. Put its annotation back."
        )
    return value


def repacked(reader: Reader, value: Any, most: int) -> bytes:
    """A value that was just validated, or nothing if that form of it cannot be stored."""
    with contextlib.suppress(BadValue):
        if len(packed := reader.repack(value)) <= most:
            return packed
    return b""
