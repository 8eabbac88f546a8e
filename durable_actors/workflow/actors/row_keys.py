"""The keys of a table's rows, as bytes that sort as the keys do. The spelling is stored."""

from __future__ import annotations

from typing import Any

from durable_actors.model.actors.changes import MAX_ROW_KEY_BYTES
from durable_actors.model.errors import BadValue

_END, _NEGATIVE, _INT, _BYTES, _STR, _TUPLE = (bytes([code]) for code in range(6))
#: A zero within a text. No other byte that may follow a zero is as high.
_ZERO = b"\0\xff"


def encode(key: object) -> bytes:
    if len(code := _encode(key, 0)) > MAX_ROW_KEY_BYTES:
        raise _too_long()
    return code


def _encode(key: Any, depth: int) -> bytes:
    kind = type(key)
    if kind is int:
        if (size := (key.bit_length() + 7) // 8) > 255:
            raise _too_long()
        if key >= 0:
            return _INT + bytes([size]) + int.to_bytes(key, size)
        return _NEGATIVE + bytes([255 - size]) + int.to_bytes(key + 256**size, size)
    if kind is str:
        return _STR + str.encode(key, "utf-8", "surrogatepass").replace(_END, _ZERO) + _END
    if kind is bytes:
        return _BYTES + bytes.replace(key, _END, _ZERO) + _END
    if kind is not tuple:
        raise BadValue(
            f"a table's key is an int, str, bytes or tuple of those, not {kind.__name__}"
        )
    if depth > MAX_ROW_KEY_BYTES // 2:
        raise _too_long()
    return _TUPLE + b"".join([_encode(each, depth + 1) for each in key]) + _END


def _too_long() -> BadValue:
    return BadValue(f"a table's key may take {MAX_ROW_KEY_BYTES} bytes; use a shorter one")


def decode(code: bytes) -> Any:
    return _decode(code, 0)[0]


def _decode(code: bytes, start: int) -> tuple[Any, int]:
    """The key that begins at `start`, and where it ends."""
    tag, start = code[start : start + 1], start + 1
    if tag in (_INT, _NEGATIVE):
        size = code[start] if tag == _INT else 255 - code[start]
        number = int.from_bytes(code[start + 1 : start + 1 + size])
        return number if tag == _INT else number - 256**size, start + 1 + size
    if tag == _TUPLE:
        parts = []
        while code[start]:
            part, start = _decode(code, start)
            parts.append(part)
        return tuple(parts), start + 1
    end = code.index(_END, start)
    while code.startswith(_ZERO, end):
        end = code.index(_END, end + 2)
    data = code[start:end].replace(_ZERO, _END)
    return data if tag == _BYTES else data.decode("utf-8", "surrogatepass"), end + 1
