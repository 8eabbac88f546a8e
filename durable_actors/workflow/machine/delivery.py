"""Hands stored values to workflow code, so that it gets the same ones on every replay.

Plain data under an annotation is validated, which may depend on the clock or make up an id. So its
validated form goes in the history, or else a sketch of it. And an object that now has no
annotation would arrive as plain data, so the history says whether it did the first time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.events import Delivered
from durable_actors.model.values import (
    ANY,
    UNTYPED,
    Parameters,
    Shape,
    Walk,
    check_whole,
    divergence,
    sketch,
)
from durable_actors.workflow.run import BaseRun

Unpacker = Shape | Parameters


def deliver(
    run: BaseRun,
    key: int | str,
    unpacker: Unpacker,
    data: bytes,
    what: str,
    is_own: bool = False,
    was_expected: Callable[[str], bool] | None = None,
) -> Any:
    """The value in `data`. Raises `BadValue` if today's code cannot give it as it was.

    With `is_own`, its classes are not taken for a client's own; see `Walk`. With `was_expected`,
    it has waited while its type changed, so it must arrive whole. That function tells from a
    class's name whether the old type may have had it.
    """
    past = run.past
    walk = Walk(past is None, is_own, run.rules == 1)
    if past is None:
        try:
            value = unpacker.unpack(data, what, walk)
        except BadValue:
            if (form := (run.recalled or {}).get(key)) is None:
                raise
            value = unpacker.unpack(
                form, what, Walk(is_replay=True, is_typed=True, may_strip=False)
            )
            run.outputs.append(Delivered(key, form))
            return value
        if not (walk.has_validated or walk.stripped):
            return value
        if was_expected is not None:
            _check_whole(unpacker, data, value, what, walk.stripped, was_expected)
        packed = validated(unpacker, data, value, run.max_value_size) if walk.has_validated else b""
        drawn = (
            repacked(ANY, sketch(value), run.max_value_size)
            if walk.has_validated and not packed
            else b""
        )
        run.outputs.append(Delivered(key, packed, bool(walk.stripped), drawn))
        return unpacker.unpack(packed, what) if packed else value
    if (mark := past.delivered.get(key)) is not None:
        run.outputs.append(mark)
    walk.may_strip = mark is not None and mark.is_stripped
    # A mark with no value may stand for a validated form that could not be stored.
    walk.is_replay = mark is None or bool(mark.value)
    walk.is_typed = walk.is_replay and past.version > 1
    value = unpacker.unpack(data := (mark and mark.value) or data, what, walk)
    if walk.has_validated and past.version > 1:
        _check_repeatable(unpacker, data, value)
    if mark is not None and mark.sketch:
        _check_sketch(ANY.unpack(mark.sketch), value, what)
    return value


def validated(unpacker: Unpacker, data: bytes, value: Any, most: int) -> bytes:
    """The form of `data` that has just been validated, or nothing if that cannot be stored."""
    if not (packed := repacked(unpacker, value, most)):
        _check_repeatable(unpacker, data, value)
    return packed


def repacked(unpacker: Unpacker, value: Any, most: int) -> bytes:
    with contextlib.suppress(BadValue):
        if len(packed := unpacker.repack(value)) <= most:
            return packed
    return b""


def _check_whole(
    unpacker: Unpacker,
    data: bytes,
    value: Any,
    what: str,
    stripped: str,
    was_expected: Callable[[str], bool],
) -> None:
    if stripped and was_expected(stripped):
        raise BadValue(
            f"{what}: found {stripped}, which would now arrive as plain data. "
            "Put its annotation back."
        )
    check_whole((ANY if isinstance(unpacker, Shape) else UNTYPED).unpack(data), value, what)


def _check_sketch(first: dict[bytes, str], value: Any, what: str) -> None:
    for digest in sorted(first.keys() - sketch(value).keys()):
        raise BadValue(
            f"{what}{first[digest]}: validating the plain data no longer gives what it did, and "
            "that form could not be stored. Put the field, or its default, back as it was."
        )


def _check_repeatable(unpacker: Unpacker, data: bytes, value: Any) -> None:
    if (path := divergence(value, unpacker.unpack(data))) is None:
        return
    try:
        unpacker.repack(value)
    except BadValue as error:
        cure = f"That form cannot be stored: {error}"
    else:
        cure = "That form is not stored. Pass that field, or give it a constant default."
    raise BadValue(f"value{path}: it differs each time that the plain data is validated. {cure}")
