"""An exception as data, for code that runs in another process or years later.

The reader may not have the exception's class, and a stored name is never imported. So a
`Failure` keeps the name and home of the class and of its bases, as `classes` describes.

It is made while something is already going wrong, from an object that may misbehave in any
way. Each part is therefore gathered by itself, has a fallback, and has a bound.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import islice, zip_longest
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from durable_actors.model.errors import DurableError, Refused, RetryLater
from durable_actors.model.failures import classes, tracebacks
from durable_actors.model.failures.secrets import Secrets, attributes
from durable_actors.model.failures.tracebacks import MAX_TRACEBACK, clip
from durable_actors.model.limits import seconds
from durable_actors.model.payloads.fields import UserText
from durable_actors.model.values import ANY

T = TypeVar("T")
#: What `except` takes.
Kinds = type[BaseException] | tuple["Kinds", ...]

MAX_MESSAGE = 2_000  # the bounds on text are in characters
MAX_BASES = 64
MAX_DATA = 16_384  # bytes
MAX_CHAIN = 10  # a failure and its causes
MAX_MEMBERS = 64  # different classes in a group

_NO_DATA = ANY.pack({})


#: Decides whether a stored class and a class of the same name are one: it gets the name, the stored
#: home and the other home. A workflow's run has one that gives the same answer on replay.
Judge = Callable[[str, str, str], bool]
JUDGE: ContextVar[Judge] = ContextVar("judge", default=classes.is_same)


class Member(msgspec.Struct, frozen=True, omit_defaults=True):
    """A class of error that a group holds, however deep."""

    bases: tuple[str, ...]
    homes: tuple[str, ...] = ()
    retry_after: float = 0.0


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is kept of an exception."""

    #: The name of its class.
    type: str
    message: UserText
    traceback: UserText
    #: The stored name of its class and then of each base.
    bases: tuple[str, ...] = ()
    cause: Failure | None = None
    packed_data: bytes = _NO_DATA
    #: Whether it only passes `cause` on, as `ActivityFailed` does.
    wraps: bool = False
    #: The home of each of `bases`. A failure of format 1 has none, and matches by name alone.
    homes: tuple[str, ...] = ()
    members: tuple[Member, ...] = ()
    #: It has ended a child that has undos left, its own or those of a child of its own.
    owes_undos: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Describe `error`, raised or not. This never raises."""
        secrets = Secrets()
        _attempt(partial(secrets.learn, clean=Failure), error, None)
        chain = [_redacted(link, secrets) for link in _shorten(_chain(error, secrets))]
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
        """The seconds that a `RetryLater` asked for, or the most in a group, or else 0."""
        asked = [member.retry_after for member in self.members]
        if _has_class(self, *_RETRY_LATER, classes.is_same):
            asked.append(_attempt(lambda failure: failure.data["after"], self, 0.0))
        # A worker's bytes must not stop the engine.
        return max((_attempt(_delay, each, 0.0) for each in asked), default=0.0)

    def matches(self, *types: Kinds) -> bool:
        """Whether this, a failure that it wraps, or a member of a group is one of `types`."""
        kinds = [(classes.name_of(each), classes.home_of(each)) for each in _flattened(types)]
        return self.is_any(kinds, JUDGE.get())

    def all_homes(self) -> set[str]:
        return {home for held in self._held() for home in held.homes}

    def is_any(self, kinds: Iterable[tuple[str, str]], judge: Judge = classes.is_same) -> bool:
        """`matches`, for classes that are given by name and home."""
        return any(_has_class(held, *kind, judge) for kind in kinds for held in self._held())

    def _held(self) -> Iterator[Failure | Member]:
        failure: Failure | None = self
        while failure is not None:
            yield failure
            yield from failure.members
            failure = failure.cause if failure.wraps else None

    def __str__(self) -> str:
        return _headline(self.type, self.message)


class Failed(DurableError):
    """An error that happened elsewhere and reached us as a stored `Failure`."""

    def __init__(self, subject: str, failure: Failure, attempts: int = 1) -> None:
        super().__init__(subject, failure, attempts)
        self.subject = subject
        self.failure = failure
        self.attempts = attempts

    def __str__(self) -> str:
        tries = f" after {self.attempts} attempts" if self.attempts > 1 else ""
        return f"{self.subject} failed{tries}: {self.failure}"

    def matches(self, *types: Kinds) -> bool:
        """Whether the original error was one of `types`, or a subclass, or a group with one."""
        return self.failure.matches(*types)


class Relayed(Failed):
    """Raise this in an activity to fail with a `Failure` from elsewhere, unchanged."""


class ActivityFailed(Failed):
    """An activity failed and will not be tried again."""


class ChildFailed(Failed):
    """A child workflow failed, or was cancelled or terminated from outside."""


class ActorFailed(Failed):
    """A method of an actor raised or was terminated, so none of its changes remain."""


class WorkflowFailed(Failed):
    """The instance ended with an exception."""


class QueryFailed(Failed):
    """A query's handler raised."""


class UpdateFailed(Failed):
    """An update was accepted, and its handler raised."""


class UpdateRejected(Failed, Refused):
    """An update's validator raised, so nothing was changed."""


_RETRY_LATER = classes.name_of(RetryLater), classes.home_of(RetryLater)


def _flattened(kinds: Kinds) -> Iterator[type[BaseException]]:
    if isinstance(kinds, tuple):
        yield from (each for inner in kinds for each in _flattened(inner))
    elif isinstance(kinds, type):
        yield kinds
    else:
        raise TypeError(f"matches takes exception classes, not a {type(kinds).__name__}")


def _has_class(held: Failure | Member, name: str, home: str, judge: Judge) -> bool:
    return any(
        base == name and (not stored or judge(name, stored, home))
        for base, stored in zip_longest(held.bases, held.homes)
    )


def _delay(after: object) -> float:
    return seconds(after, "the delay")


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors in a group, however deep, or the error itself if it is no group."""
    stack = [error]
    while stack:
        if isinstance(found := stack.pop(), BaseExceptionGroup):
            stack += reversed(found.exceptions)
        else:
            yield found


def _chain(error: BaseException, secrets: Secrets) -> list[Failure]:
    """`error` and its causes, outermost first."""
    chain: list[Failure] = []
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and len(chain) < MAX_CHAIN:
        seen.add(id(link))
        wrapped = _attempt(_wrapped, link, None)
        if wrapped is None or not isinstance(link, Relayed):
            chain.append(_describe(link, wrapped is not None, secrets))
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


def _describe(error: BaseException, wraps: bool, secrets: Secrets) -> Failure:
    data = _attempt(partial(_data, secrets), error, _NO_DATA)
    name = _attempt(_type_name, error, "") or "Exception"
    message = _attempt(partial(_message, secrets), error, "") or name
    ending = _headline(name, message) + _attempt(partial(_remarks, secrets), error, "")
    frames: list[str] = _attempt(tracebacks.frames, error, [])
    lineage = _attempt(_lineage, error, Member(()))
    return Failure(
        type=name,
        message=message,
        traceback=tracebacks.joined(frames, clip(ending, MAX_TRACEBACK // 2)),
        bases=lineage.bases,
        packed_data=data,
        wraps=wraps,
        homes=lineage.homes,
        members=_attempt(_members, error, ()),
    )


def _redacted(failure: Failure, secrets: Secrets) -> Failure:
    """A wrapped failure, or a line of code, may quote a secret too."""
    texts = secrets.known(failure.message), secrets.known(failure.traceback)
    return replace(
        failure, message=clip(texts[0], MAX_MESSAGE), traceback=clip(texts[1], MAX_TRACEBACK)
    )


def _attempt(read: Callable[[Any], T], source: object, fallback: T) -> T:
    try:
        return read(source)
    except BaseException:  # a `__str__` can raise SystemExit as easily as anything else
        return fallback


def _headline(name: str, message: str) -> str:
    return name if message == name else f"{name}: {message}"


def _type_name(error: BaseException) -> str:
    return clip(type(error).__name__.strip(), classes.MAX_NAME)


def _message(secrets: Secrets, error: BaseException) -> str:
    return clip(secrets.text(str(error).strip(), MAX_MESSAGE), MAX_MESSAGE)


def _lineage(error: BaseException) -> Member:
    bases = [base for base in type(error).__mro__ if base is not object]
    if len(bases) > MAX_BASES:
        del bases[MAX_BASES // 2 : -MAX_BASES // 2]
    homes = list(map(classes.home_of, bases))
    while homes and not homes[-1]:
        homes.pop()
    return Member(tuple(map(classes.name_of, bases)), tuple(homes))


def _members(error: BaseException) -> tuple[Member, ...]:
    """Each class in a group once, so that one fatal error among a thousand others is kept."""
    if not isinstance(error, BaseExceptionGroup):
        return ()
    delays: dict[Member, float] = {}
    for leaf in leaves(error):
        found = [(_lineage(leaf), leaf.after if isinstance(leaf, RetryLater) else 0.0)]
        if (wrapped := _wrapped(leaf)) is not None:
            found += ((Member(held.bases, held.homes), 0.0) for held in wrapped._held())
        for member, after in found:
            delays[member] = max(delays.get(member, 0.0), _attempt(_delay, after, 0.0))
    kept = islice(delays.items(), MAX_MEMBERS)
    return tuple(replace(member, retry_after=delay) for member, delay in kept)


def _remarks(secrets: Secrets, error: BaseException) -> str:
    """Notes, and the members of a group, whose own message says nothing about them."""
    notes = getattr(error, "__notes__", ())[:MAX_CHAIN]
    lines = [secrets.text(str(note), MAX_TRACEBACK) for note in notes]
    for member in islice(leaves(error), MAX_CHAIN):
        if member is not error:
            name, message = _type_name(member), _attempt(partial(_message, secrets), member, "")
            lines.append(f"  + {_headline(name, message or name)}")
    return "".join(f"\n{line}" for line in lines)


def _data(secrets: Secrets, error: BaseException) -> bytes:
    kept: dict[str, object] = {}
    room = MAX_DATA - 8  # for the header of the whole
    for name, value in attributes(error).items():
        if type(name) is str and not name.startswith("_"):
            entry: dict[str, object]
            entry = _attempt(partial(secrets.data, room=room), {name: value}, {})
            packed = _attempt(ANY.pack, entry, None) if entry else None
            if packed is not None and len(packed) <= room:
                kept |= entry
                room -= len(packed)
    return ANY.pack(kept)
