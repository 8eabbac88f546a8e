"""An exception as data, for code that runs in another process or years later.

The reader may not have the exception's class, and a stored name is never imported. So a
`Failure` keeps the names of the class and its bases, and `matches` compares names.

It is made while something is already going wrong, from an object that may misbehave in any
way. Each part is therefore gathered by itself, has a fallback, and has a bound.
"""

from __future__ import annotations

import builtins
import sys
from collections import deque
from collections.abc import Callable, Iterable
from traceback import StackSummary, walk_tb
from types import MemberDescriptorType
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from durable_actors.model.errors import BadValue, Failed, Relayed, RetryLater
from durable_actors.model.limits import seconds, storable
from durable_actors.model.values import ANY

T = TypeVar("T")

MAX_NAME = 255  # the bounds on text are in characters
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 8_000
MAX_FRAMES = 50
MAX_BASES = 64
MAX_DATA = 16_384  # bytes
MAX_CHAIN = 10  # a failure and its causes

_PACKAGE = __name__.partition(".")[0]
_NO_DATA = ANY.pack({})


def class_name(cls: type) -> str:
    """The stored name of an exception class.

    Only the standard library's are qualified, so that a user's class can move to another
    module, and a library's `ConnectionError` is still not taken for the built-in one.
    """
    package = str(cls.__module__).partition(".")[0]
    name = f"{package}.{cls.__name__}" if package in sys.stdlib_module_names else cls.__name__
    return _clip(name, MAX_NAME)


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is kept of an exception."""

    #: The name of its class.
    type: str
    message: str
    traceback: str
    #: The `class_name` of its class and then of each base.
    bases: tuple[str, ...] = ()
    cause: Failure | None = None
    packed_data: bytes = _NO_DATA
    #: Whether it only passes `cause` on, as `ActivityFailed` does.
    wraps: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Describe `error`, raised or not. This never raises."""
        chain = _shorten(_chain(error))
        failure = replace(chain.pop(), cause=None)
        while chain:
            failure = replace(chain.pop(), cause=failure)
        return failure

    def caused_by(self, cause: Failure | None) -> Failure:
        return replace(self, cause=cause)

    @property
    def data(self) -> dict[str, Any]:
        """The exception's public attributes, as far as they could be stored."""
        data: dict[str, Any] = ANY.unpack(self.packed_data, "the failure's data")
        return data

    @property
    def retry_after(self) -> float:
        """The seconds that a `RetryLater` asked for, or else 0."""
        if class_name(RetryLater) not in self.bases:
            return 0.0
        try:
            return seconds(self.data["after"], "the delay")
        except (BadValue, LookupError, TypeError):  # a worker's bytes must not stop the engine
            return 0.0

    def matches(self, *types: builtins.type[BaseException]) -> bool:
        """Whether this, or a failure that it wraps, is one of `types` or a subclass."""
        return self.matches_names(map(class_name, types))

    def matches_names(self, names: Iterable[str]) -> bool:
        """`matches`, for classes given by their `class_name`."""
        wanted = set(names)
        failure: Failure | None = self
        while failure is not None:
            if not wanted.isdisjoint(failure.bases):
                return True
            failure = failure.cause if failure.wraps else None
        return False

    def __str__(self) -> str:
        return _headline(self.type, self.message)


def _chain(error: BaseException) -> list[Failure]:
    """`error` and its causes, outermost first."""
    chain: list[Failure] = []
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and len(chain) < MAX_CHAIN:
        seen.add(id(link))
        wrapped = _attempt(_wrapped, link, None)
        if wrapped is None or not isinstance(link, Relayed):
            chain.append(_describe(link, wraps=wrapped is not None))
        link = _attempt(_cause, link, None) if wrapped is None else None
        while wrapped is not None:
            chain.append(wrapped)
            wrapped = wrapped.cause
    return chain


def _shorten(chain: list[Failure]) -> list[Failure]:
    """Drop wrappers from the middle first: the error they wrap is what `matches` is after."""
    middle = MAX_CHAIN // 2
    while len(chain) > MAX_CHAIN and chain[middle].wraps and chain[middle + 1].wraps:
        del chain[middle]
    return chain[:MAX_CHAIN]


def _wrapped(error: BaseException) -> Failure | None:
    if isinstance(error, Failed) and isinstance(error.failure, Failure):
        return error.failure
    return None


def _cause(error: BaseException) -> BaseException | None:
    cause = error.__cause__
    if cause is None and not error.__suppress_context__:
        cause = error.__context__
    return cause if isinstance(cause, BaseException) else None


def _describe(error: BaseException, wraps: bool) -> Failure:
    name = _attempt(_type_name, error, "") or "Exception"
    message = _attempt(_message, error, "") or name
    ending = _headline(name, message) + _attempt(_remarks, error, "")
    frames: list[str] = _attempt(_frames, error, [])
    return Failure(
        type=name,
        message=message,
        traceback=_traceback(frames, _clip(ending, MAX_TRACEBACK // 2)),
        bases=_attempt(_bases, error, ()),
        packed_data=_attempt(_data, error, _NO_DATA),
        wraps=wraps,
    )


def _attempt(read: Callable[[Any], T], source: object, fallback: T) -> T:
    try:
        return read(source)
    except BaseException:  # a `__str__` can raise SystemExit as easily as anything else
        return fallback


def _clip(text: str, limit: int) -> str:
    """Valid UTF-8 of at most `limit` characters. Both ends tend to matter, so both stay."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = storable(text)
    if len(text) <= limit:
        return text
    half = (limit - len(" ... ")) // 2
    return f"{text[:half]} ... {text[-half:]}"


def _headline(name: str, message: str) -> str:
    return name if message == name else f"{name}: {message}"


def _type_name(error: BaseException) -> str:
    return _clip(type(error).__name__.strip(), MAX_NAME)


def _message(error: BaseException) -> str:
    return _clip(str(error).strip(), MAX_MESSAGE)


def _bases(error: BaseException) -> tuple[str, ...]:
    names = [class_name(base) for base in type(error).__mro__ if base is not object]
    if len(names) > MAX_BASES:
        del names[MAX_BASES // 2 : -MAX_BASES // 2]
    return tuple(names)


def _remarks(error: BaseException) -> str:
    """Notes, and the members of a group, whose own message says nothing about them."""
    lines = [str(note) for note in getattr(error, "__notes__", ())[:MAX_CHAIN]]
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions[:MAX_CHAIN]:
            name = _type_name(member)
            lines.append(f"  + {_headline(name, _attempt(_message, member, '') or name)}")
    return "".join(f"\n{line}" for line in lines)


def _frames(error: BaseException) -> list[str]:
    theirs = (
        (frame, line)
        for frame, line in walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] != _PACKAGE
    )
    innermost = deque(theirs, maxlen=MAX_FRAMES + 1)  # one more, to show that some are cut
    summary = StackSummary.extract(iter(innermost), limit=len(innermost))
    texts = [_clip(text, MAX_TRACEBACK // 8) for text in summary.format()]
    return ["  ...\n", *texts[1:]] if len(innermost) > MAX_FRAMES else texts


def _traceback(frames: list[str], ending: str) -> str:
    if not frames:
        return ending
    heading, cut = "Traceback (most recent call last):\n", "  ...\n"
    room = MAX_TRACEBACK - len(heading) - len(cut) - len(ending)
    kept: deque[str] = deque()
    for frame in reversed(frames):
        room -= len(frame)
        if room < 0:
            kept.appendleft(cut)
            break
        kept.appendleft(frame)
    return heading + "".join(kept) + ending


def _attributes(error: BaseException) -> dict[str, Any]:
    """Stored attributes only. A property could do anything."""
    found = {}
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            # An AttributeError's `obj` is whatever the code was working on, secrets and all.
            if isinstance(slot, MemberDescriptorType) and slot is not AttributeError.obj:
                value = getattr(error, name, None)
                if value is not None:
                    found[name] = value
    return found | vars(error)


def _data(error: BaseException) -> bytes:
    kept = {}
    room = MAX_DATA - 8  # for the header of the whole
    for name, value in _attributes(error).items():
        if type(name) is str and not name.startswith("_"):
            packed = _attempt(ANY.pack, {name: value}, None)
            if packed is not None and len(packed) <= room:
                kept[name] = value
                room -= len(packed)
    return ANY.pack(kept)
