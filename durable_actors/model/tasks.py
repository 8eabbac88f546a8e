"""What travels between an engine and its workers. The broker sees only the bytes."""

from __future__ import annotations

import msgspec

from durable_actors.model.errors import BadValue, NonRetryable, TimedOut
from durable_actors.model.events import Headers
from durable_actors.model.failures.failure import MAX_CHAIN, Failed, Failure
from durable_actors.model.options import Policy
from durable_actors.model.payloads.fields import Payload


class ActivityTask(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One attempt of an activity, for a worker to run."""

    instance_id: str
    run_id: str
    call: int
    arguments: Payload
    #: When it was queued, on the engine's wall clock.
    queued: float = 0.0
    headers: Headers = None
    #: The module and digest of the activity that the workflow called, if that is known.
    home: str = ""
    #: Those of its run. Under version 1, its key does not depend on what is called.
    rules: int = 1
    #: The caller has checked the arguments, so if they do not fit, the worker has other code.
    is_typed: bool = False
    #: Its count among the run's equal calls, which its key goes by. With 0 that goes by `call`.
    occurrence: int = 0
    attempt: int = 1
    last_attempt: bool = True
    timeout: float | None = None
    heartbeat_timeout: float | None = None
    checkpoint: bytes | None = None
    #: The arguments as an earlier delivery validated them.
    validated: bytes | None = None
    #: That of its `ActivityScheduled`.
    digest: bytes = b""
    #: The caller has the activity's own code, so its classes are the worker's, or once were.
    is_own: bool = False


#: A note is a checkpoint, or with this before it, validated arguments. No value begins with it.
VALIDATED = b"\xc1validated:"
#: The note that a task's blobs have been fetched.
FETCHED = b"\xc1fetched"
#: The note that a result cannot be offloaded, and that the worker keeps trying. The reason follows.
NOT_STORED = b"\xc1not stored:"


class WorkerCodecFailed(Exception):
    """It is no fault of the activity, so it blocks the instance and spends no attempt."""


class WorkerFetchFailed(WorkerCodecFailed):
    """A worker lacks a blob or key for a task's arguments."""


class WorkerOutage(WorkerCodecFailed):
    """A worker could not reach the blobs of a task's arguments."""


class WorkerCongested(WorkerCodecFailed):
    """A worker waits for so many of this instance's blobs that it takes no more of its tasks."""


class WorkerUnfit(Exception):
    """A worker has other code than the caller had. The call waits, and spends no attempt."""


class AttemptInterrupted(Failed):
    """It wraps what an attempt raised while its process was stopping, so `matches` sees that."""


#: An attempt ends with its packed result, or with a failure.
AttemptEnding = bytes | Failure

encode = msgspec.msgpack.Encoder().encode
decode_task = msgspec.msgpack.Decoder(ActivityTask).decode
_decode_ending = msgspec.msgpack.Decoder(AttemptEnding).decode

#: Far more than `Failure.of` makes.
_MAX_FAILURE_BYTES = 1024 * 1024


#: Comes before the ending of an attempt that was asked to stop. msgpack never uses this byte.
CANCELLED = b"\xc1"


def decode_ending(payload: bytes, max_value_size: int) -> AttemptEnding:
    """What a worker sent. Anything that we could not store becomes a failure."""
    try:
        ending: AttemptEnding = _decode_ending(payload[1:] if payload[:1] == CANCELLED else payload)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return Failure.of(BadValue("the worker's result cannot be read"))
    if isinstance(ending, bytes):
        if len(ending) <= max_value_size:
            return ending
    elif len(payload) <= _MAX_FAILURE_BYTES and _length(ending) <= MAX_CHAIN:
        return ending
    return Failure.of(BadValue("the worker's result is over the limit (max_value_size)"))


def interrupted(failure: Failure) -> Failure:
    """Mark a failure as one that was raised during a stop, unless it is final anyway."""
    if is_interrupted(failure) or failure.matches(NonRetryable, BadValue):
        return failure
    return Failure.of(AttemptInterrupted("an attempt whose process was stopping", failure))


def is_interrupted(failure: Failure) -> bool:
    return failure.wraps and failure.type == AttemptInterrupted.__name__


def overdue() -> Failure:
    return Failure.of(TimedOut("the activity's time had run out before it began"))


def unserved(queue_timeout: float | None) -> Failure:
    problem = f"found no worker within its queue_timeout of {queue_timeout or 0:g} s"
    return Failure.of(TimedOut(f"the activity {problem}"))


def unfinished(total_timeout: float | None) -> Failure:
    problem = f"did not succeed within its total_timeout of {total_timeout or 0:g} s"
    return Failure.of(TimedOut(f"the activity {problem}"))


def is_unfit(failure: Failure | None) -> bool:
    if failure is not None and is_interrupted(failure):
        failure = failure.cause
    return failure is not None and failure.type == WorkerUnfit.__name__


def counted_failure(failure: Failure, retry: Policy | None) -> Failure | None:
    """The failure that spends the attempt, or None if a stop has only lost the attempt."""
    if not is_interrupted(failure) or (raised := failure.cause) is None:
        return failure
    if retry is None:
        return raised if raised.matches(NonRetryable, BadValue) else None
    # A stop may lose even the last attempt, so only the kind of the error counts.
    return None if msgspec.structs.replace(retry, attempts=None).allows(1, raised) else raised


def _length(failure: Failure | None) -> int:
    length = 0
    while failure is not None:
        length, failure = length + 1, failure.cause
    return length
