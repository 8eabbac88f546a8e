"""Keeps what is named like a secret out of what is stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

HIDDEN = "(hidden)"

_SECRET = re.compile(r"(?i)authori[sz]ation|cookie|passw(?:or)?d|secret|token|api[-_. ]?key")
#: A header as it is written in a request or on a command line.
_HEADER_LINE = re.compile(
    r"(?im)^((?:(?:proxy-)?authorization|(?:set-)?cookie|api-key|"
    r"(?:\w{1,20}-){1,5}(?:password|secret|token|api-?key)):[ \t]*)(\S[^\r\n]*)"
)
_NAME = r"[\w.-]{0,40}(?:authori[sz]ation|cookie|passw(?:or)?d|secret|token|api[-_.]?key)"
#: A secret within a text: a quoted header, a member of a JSON object, or a parameter or option.
_INLINE = (
    re.compile(rf"""(?i)(['"]{_NAME}:[ \t]*)([^'"\r\n]+)"""),
    re.compile(rf"""(?i)(['"]{_NAME}['"][ \t]*:[ \t]*['"])([^'"\r\n]+)"""),
    re.compile(rf"""(?i)((?:^|[?&]|(?<![\w-])--){_NAME}=)([^&\s'"]+)"""),
)
#: A shorter text is too likely to stand in a message by chance.
_SHORTEST = 6
_MOST_ITEMS = 20_000
_MOST_SECRETS = 1_000
_DEEPEST = 100
#: How far in objects of any class are looked at. Beyond lies all that a program has.
_DEEPEST_OBJECT = 3


def is_secret(name: object, value: object = None) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str) or not _SECRET.search(name):
        return False
    # A language model's `max_tokens` is a count.
    return not (isinstance(value, int) and "tokens" in name.lower())


class Redactor:
    """Takes secrets out of data, and then out of any text that quotes them."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._room = _MOST_ITEMS

    def data(self, value: Any, depth: int = 0) -> Any:
        """`value` without its secret entries, pairs and header lines. Raises if it is too large."""
        self._room -= 1
        if self._room < 0 or depth > _DEEPEST:
            raise OverflowError
        kind = type(value)
        if kind is dict:
            if self.takes(value.get("name", value.get("key")), value.get("value")):
                value = {key: each for key, each in value.items() if key != "value"}
            return dict(self._pairs(value.items(), depth))
        if kind in (list, tuple, set, frozenset):
            return kind(
                self.data(item, depth + 1)
                for item in value
                if not (type(item) in (tuple, list) and len(item) == 2 and self.takes(*item))
            )
        if kind is bytes:
            return self.data(value.decode("latin-1")).encode("latin-1")
        if kind is str:
            for pattern in (_HEADER_LINE, *_INLINE) if _SECRET.search(value) else ():
                value = pattern.sub(self._header_line, value)
            return self.text(value)
        if (fields := _fields(value, depth <= _DEEPEST_OBJECT)) is not None:
            self._pairs(fields, depth)  # it is not stored, but a message may quote it
        return value

    def takes(self, name: object, value: object) -> bool:
        """Whether this is a secret, which is then remembered."""
        if not is_secret(name, value):
            return False
        left = [value]
        for each in islice(left, _MOST_ITEMS):  # which grows
            if isinstance(each, list | tuple | set | frozenset):
                left += islice(each, _MOST_ITEMS - min(len(left), _MOST_ITEMS))
            elif len(left) < _MOST_ITEMS and (fields := _fields(each)):
                left += (part for _, part in fields)
            self._remember(each.decode("latin-1") if isinstance(each, bytes) else each)
        return True

    def text(self, text: str) -> str:
        for secret in sorted(self._found, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text

    def renew(self) -> None:
        """Allow for another value as large as the largest."""
        self._room = _MOST_ITEMS

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[tuple[Any, Any]]:
        return [
            (key, self.data(each, depth + 1)) for key, each in pairs if not self.takes(key, each)
        ]

    def _header_line(self, found: re.Match[str]) -> str:
        self._remember(found[2])
        return found[1] + HIDDEN

    def _remember(self, secret: object) -> None:
        if isinstance(secret, str) and len(self._found) < _MOST_SECRETS:
            # The last word of "Bearer abc" may be quoted without the first.
            forms = secret, repr(secret)[1:-1], *secret.split()[-1:]
            self._found.update(form for form in forms if len(form) >= _SHORTEST)


def _fields(value: Any, of_any_class: bool = False) -> list[tuple[Any, Any]] | None:
    """The named parts of a mapping, a named tuple, a dataclass, a model or another object."""
    if isinstance(value, Mapping):
        return list(islice(value.items(), _MOST_ITEMS))
    if isinstance(value, tuple):
        return list(zip(getattr(value, "_fields", ()), value, strict=False))
    for kind in ("__dataclass_fields__", "__struct_fields__", "__pydantic_fields__"):
        if (names := getattr(type(value), kind, None)) is not None:
            return [(name, getattr(value, name, None)) for name in names]
    if of_any_class and not (callable(value) or isinstance(value, ModuleType)):
        return list(getattr(value, "__dict__", {}).items())
    return None
