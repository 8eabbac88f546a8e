"""Hooks around client calls, runs, activities and messages, for tracing, metrics and the like.

*Headers* carry context between them. Those that a client call sets are stored with the run that it
starts, and pass from a run to its activities, its children and the runs that follow it. Those of a
message pass to all that its method sets off.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.failures.failure import Failure
from durable_actors.model.redaction import is_secret

MAX_HEADER_BYTES = 8 * 1024


@dataclass
class ClientCall:
    """One request of an engine, client or handle, as an interceptor sees it."""

    #: "start", "send", "query", "update", "cancel", "result" and so on.
    operation: str
    #: The workflow, signal, query, update or method, if there is one.
    name: str | None = None
    instance_id: str | None = None
    #: Stored with a start, signal, update or message.
    headers: dict[str, str] = field(default_factory=dict)
    #: As for a run.
    is_private: bool = False
    #: The class and id of the actor, if it is about one.
    actor: tuple[str, str] | None = None


@dataclass
class WorkflowRun:
    """One run, as an interceptor sees it."""

    instance_id: str
    run_id: str
    workflow: str
    attempt: int
    created: datetime
    headers: dict[str, str]
    #: Once it is closed: "completed", "failed", "cancelled", "terminated" or "continued".
    ending: str | None = None
    failure: Failure | None = None
    closed: datetime | None = None
    #: The store's codec encodes the texts of errors, so they should not be exported either.
    is_private: bool = False


@dataclass(frozen=True)
class ActivityAttempt:
    """One attempt of an activity, as an interceptor sees it."""

    instance_id: str
    run_id: str
    activity: str
    attempt: int
    #: When it was put in its queue, by the engine's wall clock.
    queued: datetime
    headers: dict[str, str]
    #: As for a run.
    is_private: bool = False


@dataclass
class HandledMessage:
    """A message whose method has ended, as an interceptor sees it. An `atomic` has one a call."""

    #: The name of the actor's class.
    actor: str
    id: str
    method: str
    #: "ask", "tell", "alarm" or "atomic".
    kind: str
    #: "completed" or "failed".
    outcome: str
    ended: datetime
    #: How long its method took, or all those of its `atomic`.
    seconds: float
    headers: dict[str, str]
    failure: Failure | None = None
    #: The instance that ran it, if its method is async. The hooks for runs hear of that too.
    instance_id: str | None = None
    #: As for a run.
    is_private: bool = False


class Interceptor:
    """Override what you need. The first in a list is the outermost.

    >>> class Timing(Interceptor):
    ...     @contextmanager
    ...     def activity(self, attempt):
    ...         began = time.monotonic()
    ...         yield
    ...         print(attempt.activity, time.monotonic() - began)
    """

    def client_call(self, call: ClientCall) -> AbstractContextManager[object]:
        """Around a call of an engine, client or handle. Raising on the way in refuses the call."""
        return contextlib.nullcontext()

    def activity(self, attempt: ActivityAttempt) -> AbstractContextManager[object]:
        """Around an attempt, in its own context. Raising fails it; it cannot swallow an error."""
        return contextlib.nullcontext()

    # The rest run on the engine's loop, so they must be quick. An error in one is logged.

    def run_opening(self, run: WorkflowRun) -> Callable[[], object] | None:
        """A run is about to be recorded, and its headers can still be changed.

        What this returns is called once the run is durable. Neither happens again on replay.
        """
        return None

    def run_closed(self, run: WorkflowRun) -> None:
        """A run's end is durable. It may have been opened by an earlier engine."""

    def message_ending(self, message: HandledMessage) -> Callable[[], object] | None:
        """A message's outcome is about to be recorded. What this returns is called once it is.

        The headers can still be changed, for the tells of a `def` method and for alarms.
        """
        return None

    def message_handled(self, message: HandledMessage) -> None:
        """A message's outcome is durable."""

    def committed(self, seconds: float) -> None:
        """A commit took this long."""


def check_interceptors(given: Any) -> tuple[Interceptor, ...]:
    found = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, Interceptor) for each in found):
        raise BadValue("interceptors must list objects of subclasses of Interceptor")
    return found


def check_headers(headers: dict[str, str] | None) -> dict[str, str] | None:
    """A copy that can be stored, without those named like secrets, or None if it is empty."""
    if not isinstance(headers, dict | None):
        raise BadValue("headers must be a dict")
    texts = [text for pair in (headers or {}).items() for text in pair]
    if not all(type(text) is str and text.isprintable() for text in texts):
        raise BadValue("headers must be printable strings")
    if sum(map(len, texts)) > MAX_HEADER_BYTES:
        raise BadValue(f"headers may have {MAX_HEADER_BYTES:,} characters in all")
    for name in filter(is_secret, headers or ()):
        _report_secret(name)
    return {name: text for name, text in (headers or {}).items() if not is_secret(name)} or None


@lru_cache(maxsize=100)  # so that each is reported once
def _report_secret(name: str) -> None:
    logging.getLogger("durable_actors.client").warning(
        "the header %r is left out, because headers are stored and it is named like a secret", name
    )


def nested(managers: Iterable[AbstractContextManager[object]]) -> contextlib.ExitStack:
    """Enter all of them. None can swallow an error, so the outer ones and the caller see it."""
    with contextlib.ExitStack() as stack:
        for manager in managers:
            manager.__enter__()
            stack.push(partial(_leave, manager))
        return stack.pop_all()


def _leave(manager: AbstractContextManager[object], *error: Any) -> None:
    manager.__exit__(*error)
