"""Runs a codec's I/O away from the loop, and deletes the blobs that nothing holds."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from durable_actors.model.limits import printable
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.homes import Home
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.store import blobs

THREADS = 8
_TRASH_PAGE = 100
#: While a backup is being made, the trash is tried this often.
_PINNED_WAIT = 0.5
#: Closing lets deletions go on for this long, and then waits as long again for the last of each.
CLOSING_WAIT = 1.0

log = logging.getLogger("durable_actors.engine")


class BlobIO:
    """Until `use_threads`, work is done on the spot, as an engine turned by hand needs."""

    def __init__(self, pipeline: Pipeline, wake: Callable[[], None]) -> None:
        assert pipeline.codec is not None
        self.codec, self.references, self.deed = pipeline.codec, pipeline.references, pipeline.deed
        self.home = Home(self.deed.owner, self.deed.folder) if self.deed else Home()
        self._wake = wake
        self._pool: ThreadPoolExecutor | None = None
        #: The instances whose work has ended.
        self._finished: deque[int] = deque()
        self._deleting: Future[list[str]] | None = None
        self._saved = blobs.Saved(self.references.store.path)
        self._timer: threading.Timer | None = None
        #: The deletions that threads have taken on.
        self._deletions: set[Future[Any]] = set()
        #: Held to change the store's folder, which after the close may be another store's.
        self._folder_lock = threading.Lock()
        self._is_closed = False

    def use_threads(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "durable-actors-codec")

    def close(self) -> None:
        """No deletion begins after this. What is left in the trash goes at the next opening.

        One that hangs in the codec may still end later. That harms no store which is restored
        meanwhile, since such a store has saved its blobs, and gives them new references.
        """
        self._wake = lambda: None
        wait(self._deletions.copy(), CLOSING_WAIT)
        with self._folder_lock:
            self._is_closed = True
        if (timer := self._timer) is not None:
            timer.cancel()
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        wait(self._deletions.copy(), CLOSING_WAIT)

    def start(
        self, number: int | None, work: Callable[[], Any], is_deletion: bool = False
    ) -> Future[Any]:
        def on_done(future: Future[Any]) -> None:
            self._deletions.discard(future)
            if number is not None:
                self._finished.append(number)
            self._wake()

        future: Future[Any] = Future()
        if self._pool is None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        else:
            # While Python exits, a pool takes no work. It is left to the next engine.
            with contextlib.suppress(RuntimeError):
                future = self._pool.submit(work)
                if is_deletion:
                    self._deletions.add(future)
                future.add_done_callback(on_done)
        return future

    def take_finished(self) -> list[int]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def discard(self, item: object) -> None:
        """Put those of its blobs that nothing holds in the trash. Nobody may bring it again."""
        for reference in encoding.references(item):
            self.references.discard(self.references.stored(reference))

    def discard_outcome(self, offloading: Future[Any]) -> None:
        """Delete what is being offloaded for a step that will not be recorded."""

        def on_done(future: Future[Any]) -> None:
            if not future.cancelled() and future.exception() is None:
                self.delete(encoding.references(future.result()))

        offloading.add_done_callback(on_done)

    def empty_trash(self) -> None:
        """Only just after a commit. A deletion that is forgotten is merely done again."""
        references = self.references
        while self._deleting.done() if self._deleting else references.may_have_trash:
            if self._deleting is not None:
                for reference in self._deleting.result():
                    references.forget(reference)
                    references.may_have_trash = True
                self._deleting = None
            elif not (page := references.trash(_TRASH_PAGE)):
                references.may_have_trash = False
            elif blobs.is_pinned(references.store.path):
                return self._wake_later()
            else:
                references.may_have_trash = False
                # What is only borrowed is another store's to delete.
                own = {
                    r: None if references.is_borrowed(r) else references.current(r) for r in page
                }
                self._deleting = self.start(None, partial(self._delete_trash, own), True)

    def _wake_later(self) -> None:
        if self._pool is not None and self._timer is None:
            timer = self._timer = threading.Timer(_PINNED_WAIT, self._end_wait)
            timer.daemon = True
            timer.start()

    def _end_wait(self) -> None:
        self._timer = None
        self._wake()

    def _delete_trash(self, own: dict[str, str | None]) -> list[str]:
        deleted = []
        for reference, current in own.items():
            with _tried():
                if current is not None and not self._is_closed:
                    self.codec.delete(current)
                with self._folder_lock:
                    if self._is_closed:
                        break
                    self._saved.delete(reference)
                deleted.append(reference)
        return deleted

    def delete(self, references: Iterable[str]) -> None:
        """Delete blobs that were never held."""

        def work() -> None:
            for reference in references:
                if self._is_closed:
                    break
                with _tried():
                    self.codec.delete(reference)

        self.start(None, work, is_deletion=True)


@contextlib.contextmanager
def _tried() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("a blob stays until the next purge or start: %s", printable(str(error)))
