"""The types that say which fields of events, rows and requests hold the user's data.

Any `bytes` field does, so a codec encodes a new one unless its type says `EngineBytes`. A `str` is
taken for a name, and stays readable, unless its type says `UserText`. A test lists every `str`
that is stored so, and fails for a new one.
"""

from __future__ import annotations

from enum import Enum, IntEnum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints


class Secrecy(IntEnum):
    CLEAR = 0
    #: A codec encodes it.
    PRIVATE = 1
    #: A codec also offloads it, if it is large.
    PAYLOAD = 2


#: Packed arguments, or a packed result or signal.
Payload = Annotated[bytes, Secrecy.PAYLOAD]
#: Text that may quote the user's data, as an error's message does.
UserText = Annotated[str, Secrecy.PRIVATE]
EngineBytes = Annotated[bytes, Secrecy.CLEAR]

_SCALARS = (NoneType, int, float, str, bytes, Enum)
_GROUPS = (Union, UnionType, list, tuple, dict)


@cache
def secrecy_of(struct: Any) -> dict[str, Secrecy]:
    """By field. That of a container is that of its items."""
    hints = get_type_hints(struct, include_extras=True)
    return {name: _secrecy(hints[name]) for name in struct.__struct_fields__}


@cache
def fields_with(struct: Any, least: Secrecy) -> list[tuple[str, Secrecy]]:
    """Those that are at `least` so secret, or that may hold a struct, whose fields may be."""
    hints = get_type_hints(struct)
    pairs = secrecy_of(struct).items()
    return [(name, its) for name, its in pairs if its >= least or not _is_flat(hints[name])]


def _is_flat(annotation: Any) -> bool:
    if get_origin(annotation) is Literal or annotation is ...:
        return True
    if parts := get_args(annotation):
        return get_origin(annotation) in _GROUPS and all(map(_is_flat, parts))
    return isinstance(annotation, type) and issubclass(annotation, _SCALARS)


def _secrecy(annotation: Any) -> Secrecy:
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return next((part for part in parts if type(part) is Secrecy), _secrecy(parts[0]))
    bare = Secrecy.PRIVATE if annotation is bytes else Secrecy.CLEAR
    return max(map(_secrecy, parts), default=bare)
