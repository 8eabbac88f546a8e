"""A worker's blob I/O: fetching a task's arguments, and offloading its result.

Nothing has run when a fetch fails, so that is reported at once, and the engine backs off. A result
is kept, and offloading it is tried until that succeeds, so that its activity does not run again.

A transfer that has met an outage or taken long is *slow*. Its attempt then takes neither a thread
nor a credit. So that one instance cannot fill the worker with those, it may have only as many as
there are threads, and its further tasks are sent back.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.errors import CodecFailed
from durable_actors.model.limits import check_size, storable
from durable_actors.model.payloads import encoding, outages
from durable_actors.model.payloads.outages import Outage
from durable_actors.model.payloads.threads import BlobThreads, OnOutage, always
from durable_actors.worker.attempt import Attempt

#: A transfer that has not ended after this long is slow.
LONG_TRANSFER = 5.0
_MAX_REASON = 1_000


class BlobTransfers:
    """Safe from any thread."""

    def __init__(
        self, threads: int, note: Callable[[bytes, bytes], None], wake: Callable[[], None]
    ) -> None:
        self._size, self._note, self._wake = threads, note, wake
        self._threads = BlobThreads(threads, "durable-actors-blobs")
        self._lock = threading.Lock()
        self._futures: dict[Attempt, Future[Any]] = {}
        #: When each of those that are not yet slow began, oldest first.
        self._began: dict[Attempt, float] = {}
        self._slow: set[Attempt] = set()
        self._slow_by_instance = Counter[str]()

    def is_slow(self, attempt: Attempt) -> bool:
        return attempt in self._slow

    def close(self) -> None:
        self._threads.close()

    @property
    def slow_count(self) -> int:
        return len(self._slow)

    def check(self, now: float) -> float | None:
        """Notice those that have become slow. Returns when to check again."""
        while self._began:
            with self._lock:
                attempt, began = next(iter(self._began.items()), (None, now))
            if attempt is None or began + LONG_TRANSFER > now:
                return began + LONG_TRANSFER
            self._mark_slow(attempt)
            if attempt.cancelled:
                self.cancel(attempt)
        return None

    def cancel(self, attempt: Attempt) -> None:
        if (future := self._futures.get(attempt)) is not None:
            future.cancel()

    def fetch(self, attempt: Attempt) -> Future[None] | None:
        """Make the task's values plain. If that needs I/O, return the future of it."""
        if self._slow_by_instance[attempt.task.instance_id] >= self._size:
            raise tasks.WorkerCongested("the blob store is slow to answer for this instance")
        if not encoding.references(attempt.task):
            _decode(attempt)
            return None
        return self._start(attempt, partial(self._fetch, attempt), lambda outage, tries: False)

    def offload(
        self, attempt: Attempt, packed: bytes, limit: int, send: Callable[[Future[bytes]], bool]
    ) -> None:
        """`send` gets the future of the report once that is done, and says whether it sent it."""
        assert attempt.codec is not None
        offloading = encoding.Offloading(attempt.codec, packed)

        def then(future: Future[bytes]) -> None:
            if not send(future):
                offloading.hand_over(partial(self._delete, attempt))

        def work() -> bytes:
            pointer = offloading.run()
            return tasks.encode(check_size(pointer, limit, attempt.activity.result_label))

        self._start(attempt, work, partial(self._on_outage, attempt), then)

    def _delete(self, attempt: Attempt, unused: set[str]) -> None:
        assert attempt.codec is not None
        self._threads.submit(None, partial(encoding.delete, attempt.codec, unused), always)

    def _fetch(self, attempt: Attempt) -> None:
        _decode(attempt)
        if not attempt.cancelled:
            self._note(attempt.task_id, tasks.FETCHED)

    def _on_outage(self, attempt: Attempt, outage: Outage, tries: int) -> bool:
        self._mark_slow(attempt)
        if attempt.cancelled:
            self.cancel(attempt)
        elif tries >= outages.TRIES:
            reason = storable(str(outage)[:_MAX_REASON]).encode()
            self._note(attempt.task_id, tasks.NOT_STORED + reason)
        return True

    def _start(
        self,
        attempt: Attempt,
        work: Callable[[], Any],
        on_outage: OnOutage,
        then: Callable[[Future[Any]], None] = lambda future: None,
    ) -> Future[Any]:
        with self._lock:
            self._forget(attempt)
            future = self._threads.submit(attempt.task.instance_id, work, on_outage)
            self._futures[attempt], self._began[attempt] = future, monotonic()
        future.add_done_callback(then)
        future.add_done_callback(partial(self._end, attempt))
        self._wake()
        return future

    def _mark_slow(self, attempt: Attempt) -> None:
        with self._lock:
            if self._began.pop(attempt, None) is not None:
                self._slow.add(attempt)
                self._slow_by_instance[attempt.task.instance_id] += 1
        self._wake()

    def _end(self, attempt: Attempt, future: Future[Any]) -> None:
        with self._lock:
            # A quick attempt may have gone from its fetch to its offload already.
            if self._futures.get(attempt) is future:
                self._forget(attempt)
        self._wake()

    def _forget(self, attempt: Attempt) -> None:
        self._futures.pop(attempt, None)
        self._began.pop(attempt, None)
        if attempt in self._slow:
            self._slow.remove(attempt)
            self._slow_by_instance -= Counter([attempt.task.instance_id])


def _decode(attempt: Attempt) -> None:
    assert attempt.codec is not None
    try:
        attempt.task = encoding.rewrite(attempt.task, partial(encoding.plain, attempt.codec))
    except Outage as outage:
        raise tasks.WorkerOutage(str(outage)) from None
    except CodecFailed as error:
        raise tasks.WorkerFetchFailed(str(error)) from None
    attempt.checkpoint = attempt.task.checkpoint
