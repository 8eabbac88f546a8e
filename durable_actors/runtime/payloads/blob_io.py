"""Runs a codec's I/O away from the loop, and deletes the blobs that nothing holds.

A blob that was held goes by way of the trash. One that is merely *released* has come to the end of
its way in: if the commit has not taken hold of it, nothing ever will, and it is deleted.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from itertools import filterfalse
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.limits import MAX_VALUE_BYTES, printable
from durable_actors.model.payloads import encoding, homes, outages, threads
from durable_actors.model.payloads.homes import Home
from durable_actors.model.ports import Report, Transport
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.store import blobs

THREADS = 8
_TRASH_PAGE = 100
#: While a backup is being made, the trash is tried this often.
_PINNED_WAIT = 0.5
#: Closing waits so long for calls under way, then for deletions, and then for the last of each.
CLOSING_WAIT = 1.0

log = logging.getLogger("durable_actors.engine")


class BlobIO:
    """Until `use_threads`, work is done on the spot, as an engine turned by hand needs."""

    def __init__(self, pipeline: Pipeline, wake: Callable[[], None]) -> None:
        assert pipeline.codec is not None
        self.references, self.deed = pipeline.references, pipeline.deed
        self.home = Home(self.deed.owner, self.deed.folder) if self.deed else Home()
        #: The names of the blobs that this process makes begin with it.
        self.maker = self.home.owner and blobs.new_maker(self.home.owner)
        own = self.home._replace(owner=self.maker)
        self.codec = homes.at(pipeline.codec, lambda: own)
        #: A worker may bring a blob that it made for another store, and its name may tell that.
        self._prefix = self.home.owner if homes.names_blobs(self.codec) else ""
        self._released: deque[str] = deque()
        self._is_retry_planned = self._is_retry_due = False
        self._wake = wake
        self._pool: threads.BlobThreads | None = None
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
        self._pool = threads.BlobThreads(THREADS, "durable-actors-codec")

    def close(self) -> None:
        """No deletion begins after this. What is left in the trash goes at the next opening.

        One that hangs in the codec may still end later. That harms no store which is restored
        meanwhile, since such a store has saved its blobs, and gives them new references.
        """
        self._wake = lambda: None
        if self._pool is not None:  # a put that ends now has its blob deleted
            self._pool.wait_for_running(CLOSING_WAIT)
        wait(self._deletions.copy(), CLOSING_WAIT)
        with self._folder_lock:
            self._is_closed = True
        if (timer := self._timer) is not None:
            timer.cancel()
        if self._pool is not None:
            self._pool.close()
        wait(self._deletions.copy(), CLOSING_WAIT)

    def start(
        self, number: int | None, work: Callable[[], Any], is_deletion: bool = False
    ) -> Future[Any]:
        """`work` is tried again through an outage: a deletion always, the rest unless it lasts."""

        def on_done(future: Future[Any]) -> None:
            self._deletions.discard(future)
            if number is not None:
                self._finished.append(number)
            self._wake()

        future: Future[Any] = Future()
        if self._pool is None:
            try:
                future.set_result(outages.patiently(work))
            except Exception as error:
                future.set_exception(error)
        else:
            on_outage = threads.always if is_deletion else threads.unless_lasting
            future = self._pool.submit(number, work, on_outage)
            if is_deletion:
                self._deletions.add(future)
            future.add_done_callback(on_done)
        return future

    def take_finished(self, is_wanted: Callable[[int], bool] = bool) -> list[int]:
        numbers = [self._finished.popleft() for _ in range(len(self._finished))]
        self._finished.extend(filterfalse(is_wanted, numbers))
        return list(filter(is_wanted, numbers))

    def is_foreign(self, reference: str) -> bool:
        """Whether it was made for another store, which may have deleted it."""
        is_ours = reference.startswith((self._prefix, blobs.NO_OWNER))
        return not is_ours and not self.references.is_in_use(reference)

    def discard(self, item: object, may_write: bool = True) -> None:
        """Put those of its blobs that nothing holds in the trash. Nobody may bring it again.

        What a full store refuses must cost no commit, which would take the room of a backup.
        """
        for reference in encoding.references(item):
            if not may_write and self.references.is_unknown(reference):
                self.delete([reference])
            else:
                self.references.discard(self.references.stored(reference))

    def release(self, references: Iterable[str]) -> None:
        """Delete them after the next commit, unless they are held then. Safe from any thread."""
        self._released.extend(references)
        self._wake()

    def release_result(self, payload: bytes) -> None:
        """For a worker's report that will not be looked at again."""
        if encoding.may_point(payload):
            self.release(encoding.references(tasks.decode_ending(payload, MAX_VALUE_BYTES)))

    def release_results(self, reports: Iterable[Report], transport: Transport) -> None:
        """After a commit and its effects. A result whose task is still known may yet be taken."""
        for kind, task_id, payload in reports:
            if kind == "done" and transport.state(task_id) is None:
                self.release_result(payload)

    def roll_back(self) -> None:
        """What a failed turn took out of the trash is back in it."""
        self.references.may_have_trash = True

    def empty_trash(self) -> None:
        """Only just after a commit. A deletion that is forgotten is merely done again."""
        references = self.references
        if self._released:
            self._delete_released()
        if self._is_retry_due:
            self._is_retry_due, references.may_have_trash = False, True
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
        if len(deleted) < len(own) and self._pool is not None and not self._is_retry_planned:
            self._is_retry_planned = True
            self._pool.submit(None, self._retry_trash, delay=outages.LONGEST_DELAY)
        return deleted

    def _retry_trash(self) -> None:
        self._is_retry_planned = False
        self._is_retry_due = True
        self._wake()

    def _delete_released(self) -> None:
        released = {self._released.popleft() for _ in range(len(self._released))}
        own = (reference for reference in released if reference.startswith(self._prefix))
        if unused := set(filter(self.references.is_unknown, own)):
            self.delete(unused)

    def delete(self, unused: Iterable[str]) -> None:
        """Delete blobs that were never held."""

        left = list(unused)

        def work() -> None:
            while left and not self._is_closed:
                encoding.delete(self.codec, {left[-1]})
                left.pop()

        def on_done(future: Future[None]) -> None:
            if not future.cancelled():
                with _tried():
                    future.result()

        self.start(None, work, is_deletion=True).add_done_callback(on_done)


@contextlib.contextmanager
def _tried() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("an unused blob cannot be deleted for now: %s", printable(str(error)))
