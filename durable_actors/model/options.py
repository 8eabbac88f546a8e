"""Retry policies and the options of a call. They are data on a command, never compared."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, TypedDict

import msgspec

from durable_actors.model.errors import BadValue, NonRetryable
from durable_actors.model.failures import classes
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Duration, check_count, check_name, seconds

OnParentClose = Literal["cancel", "abandon", "terminate"]


_ALWAYS_FINAL = [
    (classes.name_of(kind), classes.home_of(kind)) for kind in (NonRetryable, BadValue)
]


class Policy(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    """A `Retry` as it is stored."""

    attempts: int | None
    first_delay: float
    backoff: float
    max_delay: float
    jitter: float
    #: The names of the classes that are final, and the home of each.
    never: tuple[str, ...]
    never_homes: tuple[str, ...] = ()

    def allows(self, attempt: int, failure: Failure) -> bool:
        """Whether another attempt follows this failed one."""
        never = zip_longest(self.never, self.never_homes, fillvalue="")
        return not (self.is_last(attempt) or failure.is_any([*_ALWAYS_FINAL, *never]))

    def is_last(self, attempt: int) -> bool:
        return self.attempts is not None and attempt >= self.attempts

    def delay(self, attempt: int, chance: float) -> float:
        """The wait after a failed attempt. `chance` is random, from 0 to 1."""
        # The exponent is capped: months of retries must not overflow.
        growth = math.exp(min((attempt - 1) * math.log(self.backoff), 100))
        plain = min(self.first_delay * growth, self.max_delay)
        return min(plain * (1 + self.jitter * (2 * chance - 1)), self.max_delay)


@dataclass(frozen=True)
class Retry:
    """How often, and how soon, a failed activity or workflow is tried again.

    `attempts` counts the first one too; `None` is for ever. The wait starts at
    `first_delay`, grows by the factor `backoff` up to `max_delay`, and varies by the
    fraction `jitter`. An error of a type in `never` is final.
    """

    attempts: int | None = 3
    first_delay: Duration = 1
    backoff: float = 2
    max_delay: Duration = 60
    jitter: float = 0.1
    never: tuple[type[BaseException], ...] | list[type[BaseException]] = ()

    def __post_init__(self) -> None:
        self.policy()

    def policy(self) -> Policy:
        if self.attempts is not None:
            check_count(self.attempts, "Retry's attempts", 1)
        if not (isinstance(self.backoff, int | float) and 1 <= self.backoff < math.inf):
            raise BadValue(f"Retry's backoff must be a number, 1 or more, not {self.backoff!r}")
        if not (isinstance(self.jitter, int | float) and 0 <= self.jitter <= 1):
            raise BadValue(f"Retry's jitter must be a number from 0 to 1, not {self.jitter!r}")
        never = exception_classes(self.never, "Retry's never")
        first_delay = seconds(self.first_delay, "Retry's first_delay")
        return Policy(
            self.attempts,
            first_delay,
            float(self.backoff),
            # A first delay above the cap is meant: `Retry(first_delay=600)` waits ten minutes.
            max(first_delay, seconds(self.max_delay, "Retry's max_delay")),
            float(self.jitter),
            tuple(map(classes.name_of, never)),
            tuple(map(classes.home_of, never)),
        )


def exception_classes(given: object, what: str) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise BadValue(f"{what} must list exception classes, such as (ValueError,)")
    return kinds


class SharedOptions(TypedDict, total=False):
    retry: Retry | None
    timeout: Duration | None
    total_timeout: Duration | None
    on_parent_close: OnParentClose


class ActivityOptions(SharedOptions, total=False):
    queue_timeout: Duration | None
    heartbeat_timeout: Duration | None
    queue: str
    priority: int


class ActivityLimits(ActivityOptions, total=False):
    """These two hold for an activity across all workers, so only its decorator takes them."""

    concurrency: int | None
    rate: tuple[int, Duration] | None


class WorkflowOptions(SharedOptions, total=False):
    cleanup_timeout: Duration | None


class VersionedOptions(WorkflowOptions, total=False):
    version: int
    fail_on: tuple[type[BaseException], ...]


class MethodOptions(TypedDict, total=False):
    retry: Retry | None
    timeout: Duration | None
    total_timeout: Duration | None
    cleanup_timeout: Duration | None
    fail_on: tuple[type[BaseException], ...]


class CallOptions(ActivityOptions, WorkflowOptions, total=False):
    id: str


class Options(msgspec.Struct, omit_defaults=True, frozen=True):
    retry: Policy | None = None
    timeout: float | None = None
    total_timeout: float | None = None
    queue_timeout: float | None = None
    heartbeat_timeout: float | None = None
    cleanup_timeout: float | None = None
    on_parent_close: OnParentClose | None = None  # None: not given, which means "cancel"
    id: str | None = None
    queue: str = "default"
    priority: int = 0
    concurrency: int | None = None
    rate: tuple[int, float] | None = None
    #: Of a child that is an undo, or that such a child has started.
    is_undo: bool = False
    #: Of a child. An ancestor's undos must not overtake its calls, nor an ancestor's retry the
    #: undos of its children. So if it goes wrong, it waits for those to stop before it closes.
    waits_for: Literal["calls", "children"] | None = None

    def overlaid(self, given: Mapping[str, Any], allowed: frozenset[str], owner: str) -> Options:
        """These options with those that a user gave for `owner`, once checked."""
        changes = {}
        for name, value in given.items():
            if name not in allowed:
                known = ", ".join(sorted(allowed))
                raise TypeError(f"{owner} has no option {name!r} here; its options are {known}")
            what = f"the {name} of {owner}"
            unset = getattr(NO_OPTIONS, name)
            changes[name] = unset if value is None else _CHECKS[name](value, what)
        if changes.get("on_parent_close") == "terminate" and "cleanup_timeout" not in allowed:
            raise BadValue(f"{owner} cannot be terminated; use on_parent_close='cancel'")
        # The hot path knows a call without options by identity.
        return msgspec.structs.replace(self, **changes) if changes else self


NO_OPTIONS = Options()


def choice(value: object, what: str, choices: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in choices:
        raise BadValue(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return word


def _policy(retry: object, what: str) -> Policy:
    if not isinstance(retry, Retry):
        raise BadValue(f"{what} must be a Retry, such as Retry(attempts=3)")
    return retry.policy()


def _timeout(duration: object, what: str) -> float:
    if not (length := seconds(duration, what)):
        raise BadValue(f"{what} is zero, so it could never be met; use None for no limit")
    return length


def _priority(priority: object, what: str) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) >= 2**31:
        raise BadValue(f"{what} must be a whole number, not {priority!r}")
    return int(priority)


def _rate(rate: object, what: str) -> tuple[int, float]:
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise BadValue(f"{what} must be a count and a period, such as (100, 60)")
    return check_count(rate[0], f"the count in {what}", 1), _timeout(
        rate[1], f"the period in {what}"
    )


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "retry": _policy,
    "timeout": _timeout,
    "total_timeout": _timeout,
    "queue_timeout": _timeout,
    "heartbeat_timeout": _timeout,
    "cleanup_timeout": seconds,
    "on_parent_close": lambda value, what: choice(value, what, ("cancel", "abandon", "terminate")),
    "id": check_name,
    "queue": check_name,
    "priority": _priority,
    "concurrency": lambda count, what: check_count(count, what, 1),
    "rate": _rate,
}

#: The timeout that stands for one which has run out already.
AT_ONCE = 1e-6


#: For an undo that has no policy of its own. Its attempts span about four minutes.
UNDO_RETRY = Retry(attempts=10).policy()
