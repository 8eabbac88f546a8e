"""Every exception that Durable Actors raises."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from durable_actors.model.failure import Failure

#: What `except` takes.
Kinds = type[BaseException] | tuple["Kinds", ...]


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


class WorkflowCancelled(DurableError):
    """The instance ended because it was cancelled."""


class WorkflowTerminated(DurableError):
    """The instance was terminated."""


class StoreLocked(DurableError):
    """Another engine has the store open."""


class StoreFull(DurableError):
    """The store has no room for the write."""


class StoreDamaged(DurableError):
    """The store's files are not what an engine wrote."""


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


class WorkflowFailed(Failed):
    """The instance ended with an exception."""


class QueryFailed(Failed):
    """A query's handler raised."""


class UpdateFailed(Failed):
    """An update was accepted, and its handler raised."""


class UpdateRejected(Failed, Refused):
    """An update's validator raised, so nothing was changed."""


#: Errors that travel by name in replies and histories. A stored name is looked up
#: here and never imported.
BY_NAME: dict[str, type[DurableError]] = {
    error.__name__: error
    for error in (
        AlreadyExists,
        BadValue,
        Blocked,
        CodecFailed,
        InstanceClosed,
        NotFound,
        Refused,
        StoreDamaged,
        StoreFull,
        Unreachable,
    )
}
