"""Runs a codec's I/O away from the loop, and deletes the blobs that nothing holds."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from durable_actors.model import coding, requests
from durable_actors.model.limits import printable
from durable_actors.model.ports import Reply
from durable_actors.runtime.coded_catalog import CodedCatalog
from durable_actors.runtime.waits import Asked

THREADS = 8
_TRASH_PAGE = 100
_WITH_BLOBS = requests.Start | requests.Send | requests.CreateSchedule

log = logging.getLogger("durable_actors.engine")


class Errands:
    """Until `use_threads`, an errand is run on the spot, as an engine turned by hand needs."""

    def __init__(self, catalog: CodedCatalog, wake: Callable[[], None]) -> None:
        self.codec = catalog.codec
        self._catalog = catalog
        self._wake = wake
        self._pool: ThreadPoolExecutor | None = None
        #: The instances whose errand has ended.
        self._finished: deque[int] = deque()
        self._deleting: Future[list[str]] | None = None

    def use_threads(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "durable-actors-codec")

    def close(self) -> None:
        self._wake = lambda: None
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def start(self, number: int | None, work: Callable[[], Any]) -> Future[Any]:
        def on_done(future: object) -> None:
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
                future.add_done_callback(on_done)
        return future

    def take_finished(self) -> list[int]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def discard_unused(self, carried_out: list[Asked], answers: list[tuple[Reply, object]]) -> None:
        """Just before a commit: trash the blobs that this turn's requests brought in vain.

        A request with an id may be sent again. If it succeeded, its receipt then answers it. A
        refusal leaves no receipt, so the repeat may succeed, and would need the blobs.
        """
        answered = {id(reply): answer for reply, answer in answers}
        for request, reply, request_id in carried_out:
            if id(reply) in answered and isinstance(request, _WITH_BLOBS):
                is_refused = isinstance(answered[id(reply)], requests.Rejected)
                if request_id is None or not is_refused:
                    self._catalog.discard(request)

    def discard_outcome(self, offloading: Future[Any]) -> None:
        """Delete what an errand offloads for a step that will not be recorded."""

        def on_done(future: Future[Any]) -> None:
            if not future.cancelled() and future.exception() is None:
                self.start(None, lambda: self._delete(list(coding.references(future.result()))))

        offloading.add_done_callback(on_done)

    def empty_trash(self) -> None:
        """Only just after a commit. A deletion that is forgotten is merely done again."""
        catalog = self._catalog
        while self._deleting.done() if self._deleting else catalog.may_have_trash:
            if self._deleting is not None:
                for reference in self._deleting.result():
                    catalog.forget_trash(reference)
                    catalog.may_have_trash = True
                self._deleting = None
            else:
                catalog.may_have_trash = False
                if page := list(catalog.trash(_TRASH_PAGE)):
                    self._deleting = self.start(None, lambda: self._delete(page))

    def _delete(self, references: list[str]) -> list[str]:
        deleted = []
        for reference in references:
            try:
                self.codec.delete(reference)
            except Exception as error:
                log.warning("a blob stays until the next purge or start: %s", printable(str(error)))
            else:
                deleted.append(reference)
        return deleted
