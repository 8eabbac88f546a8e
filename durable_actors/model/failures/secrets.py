"""Keeps secrets out of a failure.

There are two passes. The first goes over all that an exception holds, stored or not, and learns
each value that stands under a secret's name, in a structure or in a text. The second takes those
values out of what is stored, wherever they stand. It goes by pieces of a value, because a message
often quotes one in part: cut short, or as one cookie out of a header.

Both take time in proportion to what they are given.
"""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from pathlib import PurePath
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any
from urllib.parse import quote_plus, unquote
from uuid import UUID

from durable_actors.model.failures.labelled import Span, quoted_spans, secret_spans
from durable_actors.model.redaction import is_secret

HIDDEN = "(hidden)"

#: A shorter secret is too likely to stand in a message by chance, unless it is in quotes.
_SHORTEST = 6
#: Any run of this many characters of a secret is hidden.
_PIECE = 10
#: With more than this to remember, every text is hidden whole.
_MOST_PIECES = 200_000
#: An object may make up its parts without end, or lead to all of a program's data. So this many
#: are looked at. The exception's own lists and dicts have no bound.
_MOST_OBJECTS = 100_000
#: How far in objects of any class are looked at. Beyond lies all that a program has.
_DEEPEST_OBJECT = 4
_DEEPEST = 100
_SEQUENCES = (list, tuple, set, frozenset, deque)
_BYTES = (bytes, bytearray)
_ATOMS = frozenset({int, float, bool, type(None)})
#: The value of one cookie in a header.
_PART = re.compile(r'=\s*+"?([^\s;,"]++)')


class Secrets:
    """Those that one exception holds."""

    def __init__(self) -> None:
        self._pieces: set[str] = set()
        self._lengths: set[int] = set()
        self._is_full = False
        self._room = 0

    def learn(self, error: BaseException, clean: type) -> None:
        """Go over an error, its members and its causes, even one that `from None` has hidden.

        Objects of the class `clean` have been through this before.
        """
        queue: deque[tuple[Any, bool, bool, int]] = deque([(error, False, True, 0)])
        seen: dict[tuple[int, bool], object] = {}
        errors_left = parts_left = _MOST_OBJECTS
        while queue and not self._is_full:
            value, is_hidden, is_own, depth = queue.popleft()
            if (id(value), is_hidden) in seen or type(value) is clean:
                continue
            seen[id(value), is_hidden] = value  # kept alive, so that its id stays its own
            if issubclass(type(value), BaseException) and errors_left:
                errors_left, is_own, depth = errors_left - 1, True, 0
            elif type(value) not in (dict, *_SEQUENCES, *_BYTES):
                is_own = False
            with contextlib.suppress(BaseException):  # an object may misbehave in any way
                for name, part in self._parts(value, is_hidden, depth):
                    if not is_own and (parts_left := parts_left - 1) < 0:
                        break
                    hides = is_hidden or (name is not None and is_secret(name, part))
                    if hides or type(part) not in _ATOMS:
                        queue.append((part, hides, is_own, depth + 1))

    def text(self, text: str, limit: int) -> str:
        """`text` without secrets. Of a long one, only `limit` characters at each end are kept."""
        return self.known(_ends(_blanked(text, secret_spans(text)), limit))

    def known(self, text: str) -> str:
        """`text` without what has been learnt. It is for code, where `token=name` is no secret."""
        if self._is_full:
            return HIDDEN
        spans = (
            (start, start + length)
            for length in self._lengths
            for start in range(len(text) - length + 1)
            if text[start : start + length] in self._pieces
        )
        return _blanked(text, spans)

    def data(self, value: Any, room: int) -> Any:
        """`value` without secrets. Raises if it is sure to take more than `room` bytes."""
        self._room = room
        return self._cleaned(value, 0)

    def _parts(self, value: Any, is_hidden: bool, depth: int) -> Iterator[tuple[object, object]]:
        """What a value holds, each with its name if it has one. A text is learnt from at once."""
        if isinstance(value, _BYTES):
            yield None, value.decode(errors="replace")
            if is_hidden:
                yield from ((None, form) for form in (value.decode("latin-1"), str(value)[2:-1]))
        elif isinstance(value, str):
            self._learn_text(value, is_hidden)
        elif isinstance(value, int | UUID | PurePath):
            self._learn_text(str(value), is_hidden)
        elif type(value) is dict:
            yield from _entries(value, is_hidden)
        elif type(value) in _SEQUENCES:
            yield from _items(value)
        else:
            yield from _fields(value, is_hidden, depth)

    def _learn_text(self, text: str, is_hidden: bool) -> None:
        if is_hidden:
            self._remember(text)
        for start, end in secret_spans(text):
            value = text[start:end]
            inner = [value[a:b] for a, b in quoted_spans(value)] if value[-1] in ")]}" else []
            for each in inner or [value]:
                self._remember(each)

    def _remember(self, secret: str) -> None:
        if self._is_full or secret == HIDDEN or not secret:
            return
        # The last word of "Bearer abc" may be quoted without the first.
        forms = {secret, *secret.split()[-1:], *_PART.findall(secret)}
        forms |= {repr(secret)[1:-1], quote_plus(secret, errors="replace"), unquote(secret)}
        for form in forms:
            if len(self._pieces) + len(form) > _MOST_PIECES:
                self._is_full = True
                return
            if len(form) >= _SHORTEST:
                self._lengths.add(length := min(len(form), _PIECE))
                self._pieces.update(form[n : n + length] for n in range(len(form) - length + 1))
        if len(secret) < _SHORTEST:
            self._lengths.add(len(secret) + 2)
            self._pieces.update((f"'{secret}'", f'"{secret}"'))

    def _cleaned(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._room -= len(value) if kind is str or kind in _BYTES else 1
        if self._room < 0 or depth > _DEEPEST:
            raise OverflowError
        if kind is dict:
            return {
                self._cleaned(key, depth + 1): self._cleaned(each, depth + 1)
                for key, each in value.items()
                if not is_secret(_name_in(value, key), each)
            }
        if kind in _SEQUENCES:
            return kind(
                HIDDEN if _is_option(before) else self._cleaned(item, depth + 1)
                for before, item in pairwise(chain([None], value))
                if not _is_secret_pair(item)
            )
        if kind in _BYTES:
            return kind(self._cleaned_text(value.decode("latin-1")), "latin-1")
        if kind is str:
            return self._cleaned_text(value)
        if self._pieces and isinstance(value, int | UUID | PurePath):
            return value if self.known(str(value)) == str(value) else HIDDEN
        return value

    def _cleaned_text(self, text: str) -> str:
        return self.known(_blanked(text, secret_spans(text)))


def attributes(value: object) -> dict[str, Any]:
    """Stored attributes only. A property could do anything."""
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            # An AttributeError's `obj` is whatever the code was working on, secrets and all.
            if isinstance(slot, MemberDescriptorType) and slot is not AttributeError.obj:
                part = getattr(value, name, None)
                if part is not None:
                    found[name] = part
    return found | getattr(value, "__dict__", {})


def _entries(mapping: Mapping[Any, Any], is_hidden: bool) -> Iterator[tuple[object, object]]:
    for key, each in mapping.items():
        yield _name_in(mapping, key), each
        if not is_hidden and type(key) is not str:
            yield None, key


def _name_in(mapping: Mapping[Any, Any], key: object) -> object:
    """In `{"name": "Cookie", "value": ...}`, a value's name is another value."""
    is_value = type(key) is str and key == "value"
    return mapping.get("name", mapping.get("key")) if is_value else key


def _items(items: Any) -> Iterator[tuple[object, object]]:
    is_pair, before = _is_pair(items), None
    for item in items:
        yield before if is_pair or _is_option(before) else None, item
        before = item


def _is_pair(value: Any) -> bool:
    """A name and its value. The first line of two may hold a secret, and is no name."""
    return type(value) in (tuple, list) and len(value) == 2 and _is_name(value[0])


def _is_secret_pair(value: Any) -> bool:
    return _is_pair(value) and is_secret(*value)


def _is_option(value: object) -> bool:
    return type(value) is str and value.startswith("-") and _is_name(value) and is_secret(value)


def _is_name(value: object) -> bool:
    text = value.decode("latin-1") if type(value) is bytes else value
    return isinstance(text, str) and "=" not in text and ":" not in text


def _fields(value: Any, is_hidden: bool, depth: int) -> Iterable[tuple[object, object]]:
    """The parts of anything but a built-in container."""
    if isinstance(value, BaseException):
        return _parts_of_error(value)
    if isinstance(value, Mapping):
        return _entries(value, is_hidden)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=False)
    if isinstance(value, _SEQUENCES):
        return _items(value)
    for kind in ("__dataclass_fields__", "__struct_fields__", "__pydantic_fields__"):
        if (names := getattr(type(value), kind, None)) is not None:
            return ((name, getattr(value, name, None)) for name in names)
    if depth > _DEEPEST_OBJECT or callable(value) or isinstance(value, ModuleType | FrameType):
        return ()
    # Not all that a `tokenizer` leads to is a secret.
    parts = attributes(value).items()
    return [each for each in parts if not is_hidden or isinstance(each[1], (str, *_BYTES))]


def _parts_of_error(error: BaseException) -> Iterator[tuple[object, object]]:
    yield from ((None, part) for part in (error.args, error.__cause__, error.__context__))
    yield from attributes(error).items()
    # A property is read only if its name says that the message may quote a secret from it.
    for name in filter(is_secret, {name for base in type(error).__mro__ for name in vars(base)}):
        yield name, _read(getattr, error, name)
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        # Its message cuts long inputs short, and may cut a value's name off.
        for each in islice(error.errors(), _MOST_OBJECTS):
            names = [] if each["type"] == "missing" else each["loc"]
            yield next((n for n in names if is_secret(n, each["input"])), None), each["input"]
    yield None, _read(str, error)


def _read(read: Any, *arguments: object) -> object:
    with contextlib.suppress(BaseException):
        return read(*arguments)
    return None


def _ends(text: str, limit: int) -> str:
    return text if len(text) <= 2 * limit else f"{text[:limit]} ... {text[-limit:]}"


def _blanked(text: str, spans: Iterable[Span]) -> str:
    parts, position = list[str](), 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += text[position:start], HIDDEN
        position = max(position, end)
    return "".join(parts) + text[position:]
