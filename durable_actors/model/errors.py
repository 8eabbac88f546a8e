"""The exceptions that Durable Actors raises, apart from those in `failure` that relay another."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, Literal


class DurableError(Exception):
    """The base of all errors here, apart from `Cancelled`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Python would call the class with `args`, which a subclass's `__init__` may not take.
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[DurableError], args: tuple[object, ...]) -> DurableError:
    error = kind.__new__(kind)
    error.args = args
    return error


class Cancelled(BaseException):
    """Raised inside a workflow that must stop. Clean up, then let it pass."""

    def __init__(self, cause: Literal["cancel", "timeout"] = "cancel") -> None:
        super().__init__(cause)
        self.cause = cause


class TaskCancelled(DurableError):
    """The awaited task was cancelled, so it has no result."""


class TimedOut(DurableError, TimeoutError):
    """A timeout that was set on a wait, an activity or a workflow ran out."""


class NonRetryable(DurableError):
    """Raise this, or a subclass, to fail at once whatever the retry policy says."""


class RetryLater(DurableError):
    """Raise this in an activity to hold its next attempt back for at least `after`.

    The retry policy still decides whether there is one.
    """

    def __init__(self, message: str, after: float | timedelta) -> None:
        super().__init__(message)
        self.after = after


class BadValue(DurableError, ValueError):
    """A value, name or duration that cannot be used or stored."""


class NotFound(DurableError, LookupError):
    """No such instance, run or workflow."""


class StreamTrimmed(NotFound):
    """Retention has deleted the items that a reader wants. `first` is the oldest offset left."""

    def __init__(self, message: str, first: int) -> None:
        super().__init__(message)
        self.first = first


class AlreadyExists(DurableError):
    """The id belongs to another instance."""


class InstanceClosed(DurableError):
    """The instance is over, so it takes no more input."""


class Refused(DurableError):
    """The request was understood and not carried out. Nothing changed."""


class Unreachable(DurableError):
    """The engine did not answer, so the outcome of the request is unknown."""


class CodecFailed(DurableError):
    """A value cannot be read or written through the codec, as when its blob or key is missing."""


class Blocked(DurableError):
    """The instance cannot go on with the engine's code. Nothing of it is lost."""


class Deadlock(DurableError):
    """A call or lock would have closed a cycle of waits, so it was not carried out."""


class WorkflowCancelled(DurableError):
    """The instance ended because it was cancelled."""


class WorkflowTerminated(DurableError):
    """The instance was terminated."""


class StoreLocked(DurableError):
    """Another engine has the store open."""


#: From these words on, a `StoreFull` tells of other people's instances.
STORE_CONTENTS = "What takes the room:"


class StoreFull(DurableError):
    """The store has no room for the write."""


class StoreDamaged(DurableError):
    """The store's files are not what an engine wrote."""


#: Errors that travel by name in replies and histories. A stored name is looked up
#: here and never imported.
BY_NAME: dict[str, type[DurableError]] = {
    error.__name__: error
    for error in (
        AlreadyExists,
        BadValue,
        Blocked,
        CodecFailed,
        Deadlock,
        InstanceClosed,
        NotFound,
        Refused,
        StoreDamaged,
        StoreFull,
        Unreachable,
    )
}
