"""Keeps secrets out of a failure.

There are two passes. The first goes over all that an exception holds, stored or not, and learns
each value that stands under a secret's name, in a structure or in a text, and looks like a secret.
The second leaves out what has such a name, and hides what was learnt wherever it stands whole. A
part of a secret may be an id, so it is hidden only where dots show that the secret was cut short.

Both take time in proportion to what they are given.
"""

from __future__ import annotations

import contextlib
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import PurePath
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any
from urllib.parse import quote_plus, unquote
from uuid import UUID

from durable_actors.model.failures.labelled import Span, quoted_spans, secret_spans
from durable_actors.model.failures.likeness import SHORTEST, Claim, claim_of, looks_secret
from durable_actors.model.redaction import is_secret

HIDDEN = "(hidden)"

#: A shorter secret is not looked for within a longer word or number.
_UNMISTAKABLE = 12
#: How much may be left of a secret that was cut short.
_LONGEST_STUMP = 256
#: An object may make up its parts without end, or lead to all of a program's data. So this many
#: are looked at. The exception's own lists and dicts have no bound.
_MOST_OBJECTS = 100_000
#: How far in objects of any class are looked at. Beyond lies all that a program has.
_DEEPEST_OBJECT = 4
_DEEPEST = 100
_SEQUENCES = (list, tuple, set, frozenset, deque)
_BYTES = (bytes, bytearray)
_ATOMS = frozenset({int, float, bool, type(None)})
#: One cookie in a header, or one parameter of an authorization.
_PART = re.compile(r'(?<![^\s;,])([^\s;,=]++)=\s*+"?([^\s;,"]++)')
_DOTS = re.compile(r" ?(?:\.\.\.|…) ?")
_VALUE_KEY = re.compile(r"(?i)(\w{0,40})value")
_NAME = re.compile(r"(?i)(?:api key|[^\s=:])++")


class Secrets:
    """Those that one exception holds."""

    def __init__(self) -> None:
        self._forms: set[str] = set()
        #: The lengths of the forms, by their first characters.
        self._lengths: dict[str, set[int]] = {}
        self._room = 0

    def learn(self, error: BaseException, clean: type) -> None:
        """Go over an error, its members and its causes, even one that `from None` has hidden.

        Objects of the class `clean` have been through this before.
        """
        queue: deque[tuple[Any, Claim, bool, int]] = deque([(error, Claim.NONE, True, 0)])
        seen: dict[tuple[int, Claim], object] = {}
        errors_left = parts_left = _MOST_OBJECTS
        while queue:
            value, claim, is_own, depth = queue.popleft()
            if (id(value), claim) in seen or type(value) is clean:
                continue
            seen[id(value), claim] = value  # kept alive, so that its id stays its own
            if issubclass(type(value), BaseException) and errors_left:
                errors_left, is_own, depth = errors_left - 1, True, 0
            elif type(value) not in (dict, *_SEQUENCES, *_BYTES):
                is_own = False
            with contextlib.suppress(BaseException):  # an object may misbehave in any way
                for name, part in self._parts(value, claim, depth):
                    if not is_own and (parts_left := parts_left - 1) < 0:
                        break
                    inner = claim_of(name, part, claim)
                    if inner or type(part) not in _ATOMS:
                        queue.append((part, inner, is_own, depth + 1))

    def text(self, text: str, limit: int) -> str:
        """`text` without secrets. Of a long one, only `limit` characters at each end are kept."""
        return self.known(_ends(_unlabelled(text), limit))

    def known(self, text: str) -> str:
        """`text` without what has been learnt. It is for code, where `token=name` is no secret."""
        if not self._forms:
            return text
        forwards, backwards = self._in_order
        ends = ((len(text) - b, len(text) - a) for a, b in _stumps(text[::-1], backwards))
        return _blanked(text, chain(self._whole(text), _stumps(text, forwards), ends))

    def data(self, value: Any, room: int) -> Any:
        """`value` without secrets. Raises if it is sure to take more than `room` bytes."""
        self._room = room
        return self._cleaned(value, 0)

    @cached_property
    def _in_order(self) -> tuple[list[str], list[str]]:
        return sorted(self._forms), sorted(form[::-1] for form in self._forms)

    def _whole(self, text: str) -> Iterator[Span]:
        for start in range(len(text)):
            for length in self._lengths.get(text[start : start + SHORTEST], ()):
                if (end := start + length) <= len(text) and text[start:end] in self._forms:
                    beside = text[start - 1 : start], text[end : end + 1]
                    if length >= _UNMISTAKABLE or not any(map(str.isalnum, beside)):
                        yield start, end

    def _parts(self, value: Any, claim: Claim, depth: int) -> Iterator[tuple[object, object]]:
        """What a value holds, each with its name if it has one. A text is learnt from at once."""
        if isinstance(value, _BYTES):
            yield None, value.decode(errors="replace")
            if claim:
                yield from ((None, form) for form in (value.decode("latin-1"), str(value)[2:-1]))
        elif isinstance(value, str):
            self._learn_text(value, claim)
        elif isinstance(value, int | UUID | PurePath):
            self._learn_text(str(value), claim)
        elif type(value) is dict:
            yield from _entries(value, claim)
        elif type(value) in _SEQUENCES:
            yield from _items(value)
        else:
            yield from _fields(value, claim, depth)
            for name, given in _rejected_inputs(value):
                yield name, given
                # The message quotes it away from its name, or cuts the name off.
                for key, each in given.items() if type(given) is dict else [(name, given)]:
                    if type(each) is str and claim_of(key) >= Claim.TOKEN:
                        self._add(repr(each))

    def _learn_text(self, text: str, claim: Claim) -> None:
        self._remember(text, claim)
        for (start, end), named in secret_spans(text):
            value = text[start:end]
            spans = list(quoted_spans(value)) if value[-1] in ")]}" else []
            inner = [value[a:b] for a, b in spans if ":" not in value[b : b + 2]]  # not the keys
            for each in inner if spans else [value]:
                self._remember(each, named)

    def _remember(self, value: str, claim: Claim) -> None:
        if claim <= Claim.MENTION:
            return
        found = [value.strip()]
        if len(words := value.split(maxsplit=2)) == 2:
            found.append(words[1])  # the last word of "Bearer abc" may be quoted alone
        found += (each for name, each in _PART.findall(value) if claim_of(name, each, Claim.SECRET))
        for secret in found:
            if secret != HIDDEN and looks_secret(secret, claim):
                encoded = quote_plus(secret, errors="replace")
                for form in {secret, repr(secret)[1:-1], encoded, unquote(secret)}:
                    self._add(form)

    def _add(self, form: str) -> None:
        if len(form) >= SHORTEST:
            self._forms.add(form)
            self._lengths.setdefault(form[:SHORTEST], set()).add(len(form))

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
        if self._forms and isinstance(value, int | UUID | PurePath):
            return value if self.known(str(value)) == str(value) else HIDDEN
        return value

    def _cleaned_text(self, text: str) -> str:
        return self.known(_unlabelled(text))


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


def _entries(mapping: Mapping[Any, Any], claim: Claim) -> Iterator[tuple[object, object]]:
    for key, each in mapping.items():
        yield _name_in(mapping, key), each
        if not claim and type(key) is not str:
            yield None, key


def _name_in(mapping: Mapping[Any, Any], key: object) -> object:
    """In `{"name": "Cookie", "value": ...}`, a value's name is another value.

    Those two keys may have capitals and a prefix, as `ParameterKey` and `ParameterValue` do.
    """
    if type(key) is str and (label := _VALUE_KEY.fullmatch(key)):
        for word in ("name", "key", "Name", "Key", "NAME", "KEY"):
            if _is_name(name := mapping.get(label[1] + word)):
                return name
    return key


def _items(items: Any) -> Iterator[tuple[object, object]]:
    is_pair, before = _is_pair(items) and is_secret(*items), None
    for item in items:
        yield before if is_pair or _is_option(before) else None, item
        before = item


def _is_pair(value: Any) -> bool:
    """A name and its value. The first line of two may hold a secret, and is no name."""
    return type(value) in (tuple, list) and len(value) == 2 and _is_name(value[0])


def _is_secret_pair(value: Any) -> bool:
    return _is_pair(value) and is_secret(*value)


def _is_option(value: object) -> bool:
    is_flag = type(value) is str and value.startswith("-") and _is_name(value)
    return is_flag and claim_of(value) is not Claim.NONE


def _is_name(value: object) -> bool:
    text = value.decode("latin-1") if type(value) is bytes else value
    return isinstance(text, str) and _NAME.fullmatch(text) is not None


def _fields(value: Any, claim: Claim, depth: int) -> Iterable[tuple[object, object]]:
    """The parts of anything but a built-in container."""
    if isinstance(value, BaseException):
        return _parts_of_error(value)
    if isinstance(value, Mapping):
        return _entries(value, claim)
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
    return [each for each in parts if not claim or isinstance(each[1], (str, *_BYTES))]


def _parts_of_error(error: BaseException) -> Iterator[tuple[object, object]]:
    yield from ((None, part) for part in (error.args, error.__cause__, error.__context__))
    yield from attributes(error).items()
    # A property is read only if its name says that the message may quote a secret from it.
    for name in filter(is_secret, {name for base in type(error).__mro__ for name in vars(base)}):
        yield name, _read(getattr, error, name)
    yield None, _read(str, error)


def _rejected_inputs(error: Any) -> Iterator[tuple[object, Any]]:
    """What a pydantic error was given, under the name of its field if that is a secret's."""
    if isinstance(error, ValueError) and type(error).__module__.startswith("pydantic"):
        for each in islice(getattr(error, "errors", list)(), _MOST_OBJECTS):
            claim, named = Claim.NONE, None
            for name in [] if each["type"] == "missing" else each["loc"]:
                claim = claim_of(name, each["input"], claim)
                named = name if is_secret(name) else named
            yield named if claim else None, each["input"]


def _read(read: Any, *arguments: object) -> object:
    with contextlib.suppress(BaseException):
        return read(*arguments)
    return None


def _ends(text: str, limit: int) -> str:
    return text if len(text) <= 2 * limit else f"{text[:limit]} ... {text[-limit:]}"


def _stumps(text: str, ordered: list[str]) -> Iterator[Span]:
    """Where dots follow the beginning of one of the texts in `ordered`."""
    position = 0
    for dots in _DOTS.finditer(text):
        end = dots.start()
        for start in range(max(position, end - _LONGEST_STUMP), end - SHORTEST + 1):
            index = bisect_left(ordered, stump := text[start:end])
            if index < len(ordered) and ordered[index].startswith(stump):
                yield start, end
                break
        position = dots.end()


def _unlabelled(text: str) -> str:
    return _blanked(text, (span for span, _ in secret_spans(text)))


def _blanked(text: str, spans: Iterable[Span]) -> str:
    parts, position = list[str](), 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += text[position:start], HIDDEN
        position = max(position, end)
    return "".join(parts) + text[position:]
