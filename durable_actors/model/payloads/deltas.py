"""A byte string as the differences from an earlier one.

It is made for values that grow, shrink or change in a few places, and gives up quickly on the rest.
All comparing and searching happens in C.
"""

from __future__ import annotations

import msgspec

#: New bytes, or the start and end of a stretch of the base.
Piece = bytes | tuple[int, int]

#: Begins a stored delta. No packed value does.
PREFIX = b"\xc1delta:"

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Piece]).decode

_PROBE = 32
#: How far from the last match the next is looked for, beyond the difference in length.
_WINDOW = 32 * 1024
_MOST_PROBES = 512


#: A value's length, and a few of its bytes. It is enough to tell most unrelated values.
Sketch = tuple[int, list[bytes]]


def _samples(length: int) -> range:
    return range(length // 12, length, length // 6 + 1)


def sketch(base: bytes) -> Sketch:
    return len(base), [base[start : start + _PROBE] for start in _samples(len(base))]


def resembles(base: Sketch, value: bytes) -> bool:
    length, probes = base
    reach = _WINDOW + abs(len(value) - length)
    return any(
        value.find(probe, max(start - reach, 0), start + reach) >= 0
        for start, probe in zip(_samples(length), probes, strict=True)
    )


def diff(base: bytes, value: bytes) -> bytes | None:
    """The *patch* that gives `value`, or None unless a quarter of it is found in `base`."""
    spans: list[tuple[int, int, int]] = []
    view, reach = memoryview(base), _WINDOW + abs(len(value) - len(base))
    done = position = cursor = 0
    for _ in range(_MOST_PROBES):
        if len(probe := value[position : position + _PROBE]) < _PROBE:
            break
        ahead = cursor + position - done  # where it would be if the new bytes replaced old ones
        found = base.find(probe, cursor, cursor + reach)
        if found < 0 and ahead > cursor + reach - _PROBE:
            found = base.find(probe, max(ahead - _WINDOW, 0), ahead + _WINDOW)
        if found < 0:
            found = base.find(probe, max(cursor - _WINDOW, 0), cursor + _PROBE)
        if found < 0:
            position += max(position - done, _PROBE)
            continue
        before = _common_end(view[:found], value, done, position)
        after = _common_start(view[found:], value, position)
        spans.append((position - before, found - before, before + after))
        done = position = position + after
        cursor = found + after
    if 4 * sum(length for _, _, length in spans) < len(value):
        return None
    pieces: list[Piece] = []
    done = 0
    for position, start, length in spans:
        pieces += (value[done:position], (start, start + length))
        done = position + length
    return encode([piece for piece in (*pieces, value[done:]) if piece])


def patched(base: bytes, patch: bytes) -> bytes:
    view = memoryview(base)
    return b"".join([p if isinstance(p, bytes) else view[p[0] : p[1]] for p in _decode(patch)])


def _common_start(base: memoryview, value: bytes, position: int) -> int:
    """How many bytes of `base` stand in `value` from `position` on."""
    low, high = 0, min(len(base), len(value) - position)
    while low < high:
        middle = (low + high + 1) // 2
        if value.startswith(base[low:middle], position + low):
            low = middle
        else:
            high = middle - 1
    return low


def _common_end(base: memoryview, value: bytes, start: int, end: int) -> int:
    """How many of the last bytes of `base` are also the last of `value[start:end]`."""
    low, high = 0, min(len(base), end - start)
    while low < high:
        middle = (low + high + 1) // 2
        if value.startswith(base[len(base) - middle : len(base) - low], end - middle):
            low = middle
        else:
            high = middle - 1
    return low
