"""One attempt of an activity, and what the activity can see of it."""

from __future__ import annotations

import contextlib
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec

from durable_actors.model import ids
from durable_actors.model.errors import BadValue, CodecFailed, Refused, TimedOut
from durable_actors.model.failures.failure import Failure
from durable_actors.model.interceptors import ActivityAttempt, Interceptor, nested
from durable_actors.model.limits import check_size
from durable_actors.model.logs import Log, is_private
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.tasks import VALIDATED, ActivityTask, WorkerCodecFailed, WorkerUnfit
from durable_actors.model.values import ANY, Walk
from durable_actors.workflow.decorators import Activity
from durable_actors.workflow.machine import repacked, validated

T = TypeVar("T")


class Attempt(msgspec.Struct, eq=False):
    """A task that a worker holds."""

    task_id: bytes
    activity: Activity[..., Any]
    task: ActivityTask
    checkpoint: bytes | None
    interceptors: tuple[Interceptor, ...] = ()
    codec: Codec | None = None
    #: Sends a note for the task, so that no later attempt validates its arguments again.
    on_validated: Callable[[bytes, bytes], None] | None = None
    #: Why the activity is not the one that was called.
    clash: str | None = None
    cancelled: bool = False
    #: When it started, last gave a heartbeat, and last sent a checkpoint.
    started: float = 0.0
    heard: float = 0.0
    sent: float = 0.0
    is_unsent: bool = False
    #: Held while its outcome is reported. With one lock for all attempts, a thread that lost
    #: the GIL inside would make the others queue up, and switch at every task from then on.
    ending: threading.Lock = msgspec.field(default_factory=threading.Lock)
    #: When a timeout could next run out, or a failure that is held back is to be reported.
    due: float = 0.0
    #: What it raised and when, while the report of that is held back.
    failure: Failure | None = None
    raised: float = 0.0
    #: Stops an attempt that runs on an event loop.
    interrupt: Callable[[], object] | None = None

    def call(self, on_checkpoint: Callable[[Attempt], None], max_value_size: int) -> Any:
        """Call the activity's function. Each attempt needs context variables of its own."""
        CURRENT.set((self, on_checkpoint, max_value_size))
        args, kwargs = self.arguments(max_value_size)
        if self.interceptors:
            return self._intercepted(partial(self.activity.fn, *args, **kwargs))
        return self.activity.fn(*args, **kwargs)

    def run(
        self, on_checkpoint: Callable[[Attempt], None], max_value_size: int
    ) -> bytes | Coroutine[Any, Any, bytes]:
        """`call` and then `pack`. If the function has to be awaited, so has the packed result."""
        result = self.call(on_checkpoint, max_value_size)
        if not inspect.isawaitable(result):
            return self.pack(result, max_value_size)

        async def packed() -> bytes:
            return self.pack(await result, max_value_size)

        return packed()

    def arguments(self, max_value_size: int) -> tuple[Sequence[Any], dict[str, Any]]:
        if self.clash:
            raise WorkerUnfit(self.clash)
        task, parameters = self.task, self.activity.parameters
        if task.rules == 1:
            walk = Walk(is_first=True, may_be_old=True)
        else:
            walk = Walk(True, task.is_own, False, task.is_typed)
        try:
            arguments = parameters.unpack(data := task.validated or task.arguments, "", walk)
        except BadValue as error:
            # Data that nobody has validated yet may really be bad. Any other misfit is a slip in
            # the caller's code or in ours, which must not set off undos.
            if not (task.is_typed or task.validated or walk.has_other_form):
                raise
            raise WorkerUnfit(f"its arguments do not fit the worker's code: {error}") from None
        if not walk.has_validated:
            return arguments
        most = max_value_size - len(VALIDATED)
        # Format 1 has always validated anew, so there it is no error if the form cannot be kept.
        if packed := (
            validated(parameters, data, arguments, most)
            if task.rules > 1
            else repacked(parameters, arguments, most)
        ):
            task.validated = packed
            if self.on_validated is not None:
                self.on_validated(self.task_id, VALIDATED + packed)
        return arguments

    def fetch(self) -> None:
        """Decode the task's values, and fetch those that are offloaded. It may wait for I/O."""
        self.task = self._through(encoding.fetched, self.task)
        self.checkpoint = self.task.checkpoint

    def _through(self, step: Callable[[Codec, T], T], item: T) -> T:
        assert self.codec is not None
        try:
            return step(self.codec, item)
        except CodecFailed as error:
            raise WorkerCodecFailed(str(error)) from None

    def _intercepted(self, call: Callable[[], Any]) -> Any:
        task, queued = self.task, datetime.fromtimestamp(self.task.queued, UTC)
        seen = ActivityAttempt(
            task.instance_id,
            task.run_id,
            self.activity.name,
            task.attempt,
            queued,
            task.headers or {},
            is_private(self.codec),
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(nested(each.activity(seen) for each in self.interceptors))
            result = call()
            return _within(stack.pop_all(), result) if inspect.isawaitable(result) else result

    def key(self) -> str:
        task = self.task
        if task.rules == 1:
            return ids.idempotency_key(task.run_id, task.call)
        digest = task.digest or ids.call_digest(self.activity.name, task.arguments)
        return ids.idempotency_key(task.run_id, task.occurrence or task.call, digest)

    def log_fields(self) -> dict[str, object]:
        return {
            "instance_id": self.task.instance_id,
            "run_id": self.task.run_id,
            "activity": self.activity.name,
            "attempt": self.task.attempt,
        }

    def pack(self, result: object, max_value_size: int) -> bytes:
        what = self.activity.result_label
        data = self.activity.result.pack(result, what)
        if self.codec is not None:
            data = self._through(encoding.offloaded, data)
        return data if len(data) <= max_value_size else check_size(data, max_value_size, what)

    def deadline(self) -> float:
        """When a timeout runs out, unless a heartbeat comes first."""
        limits = ((self.started, self.task.timeout), (self.heard, self.task.heartbeat_timeout))
        return min((since + limit for since, limit in limits if limit), default=float("inf"))

    def overrun(self, now: float) -> Failure | None:
        task = self.task
        if task.timeout and self.started + task.timeout <= now:
            problem = f"ran for longer than its timeout of {task.timeout:g} s"
        elif task.heartbeat_timeout and self.heard + task.heartbeat_timeout <= now:
            problem = f"was silent for its heartbeat_timeout of {task.heartbeat_timeout:g} s"
        else:
            return None
        return Failure.of(TimedOut(f"the attempt {problem}"))

    def cancel(self) -> None:
        self.cancelled = True
        if self.interrupt is not None:
            self.interrupt()


async def _within(stack: contextlib.ExitStack, awaitable: Awaitable[Any]) -> Any:
    with stack:
        return await awaitable


class ActivityContext:
    """What `current_activity()` returns."""

    def __init__(
        self, attempt: Attempt, on_checkpoint: Callable[[Attempt], None], max_value_size: int
    ) -> None:
        self._attempt = attempt
        self._on_checkpoint = on_checkpoint
        self._max_value_size = max_value_size

    @property
    def instance_id(self) -> str:
        """The instance that called the activity."""
        return self._attempt.task.instance_id

    @property
    def run_id(self) -> str:
        """The run that called the activity."""
        return self._attempt.task.run_id

    @property
    def attempt(self) -> int:
        """From 1. A crash or shutdown does not spend an attempt."""
        return self._attempt.task.attempt

    @property
    def last_attempt(self) -> bool:
        """Whether the retry policy allows none after this one."""
        return self._attempt.task.last_attempt

    @property
    def key(self) -> str:
        """An idempotency key: the same on every attempt, and different for every call."""
        return self._attempt.key()

    @property
    def cancelled(self) -> bool:
        """True once the activity should stop: it was cancelled, timed out or must shut down."""
        return self._attempt.cancelled

    @property
    def checkpoint(self) -> Any:
        """The last checkpoint of this call, from this attempt or an earlier one, or None."""
        data = self._attempt.checkpoint
        return None if data is None else ANY.unpack(data)

    def heartbeat(self, checkpoint: object = None) -> None:
        """Show that the activity is alive, and store how far it has come, if that is given."""
        attempt = self._attempt
        attempt.heard = time.monotonic()
        if checkpoint is not None:
            what = "the checkpoint"
            attempt.checkpoint = check_size(ANY.pack(checkpoint, what), self._max_value_size, what)
            self._on_checkpoint(attempt)

    @property
    def log(self) -> Log:
        """A logger that names the instance, the activity and the attempt."""
        name = self._attempt.activity.name
        label = f"{self.instance_id} {name} attempt {self.attempt}"
        return Log("durable_actors.activity", label, self._attempt.log_fields())


#: The running attempt, with what makes its context. Most activities never ask for one.
CURRENT: ContextVar[tuple[Attempt, Callable[[Attempt], None], int]] = ContextVar("attempt")


def current_activity() -> ActivityContext:
    """The context of the activity that calls this."""
    if (current := CURRENT.get(None)) is None:
        raise Refused("current_activity() works only in an activity that a worker runs")
    return ActivityContext(*current)
