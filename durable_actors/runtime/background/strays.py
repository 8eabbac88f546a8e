"""Deletes the blobs that were made for this store, and that no commit ever took up.

Those are of processes that died before they could send. Their names say which store they were made
for. One that is on its way looks the same, so a blob goes only if nothing has held it at two looks,
a day of uptime apart. No wall clock can make a blob old.

A name also tells whether an engine's own process made the blob. None of those can be on its way
once another engine has the store, so each engine begins with a look for just them.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from durable_actors.model.limits import printable
from durable_actors.model.payloads import homes
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.turn.services import Services
from durable_actors.store import blobs

INTERVAL = 24 * 3600.0
#: The rest wait for a later look.
_MOST_SUSPECTS = 10_000
#: How many of an earlier engine's blobs are looked up in one slice.
_PAGE = 500
#: A first look that fails is tried again after this long, and then after twice as long each time.
FIRST_RETRY = 10.0
_NAME = "strays"

log = logging.getLogger("durable_actors.engine")


class _Cursor(msgspec.Struct, array_like=True):
    #: The uptime of the next look.
    due: float = INTERVAL
    #: What nothing held at the last one.
    suspects: set[str] = set()


class Strays:
    def __init__(self, services: Services, blob_io: BlobIO) -> None:
        self._services, self._tables, self._blob_io = services, services.tables, blob_io
        deed = blob_io.deed
        can_list = homes.names_blobs(blob_io.codec)
        self._owners = (deed.owner, *deed.inherited) if deed and can_list else ()
        self._is_first_look = True
        self._first_look_at, self._retry_after = 0.0, FIRST_RETRY
        self.roll_back()

    def roll_back(self) -> None:
        data = self._tables.cursor(_NAME)
        self._cursor = msgspec.msgpack.decode(data, type=_Cursor) if data else _Cursor()
        self._listing: Future[list[str] | None] | None = None
        self._suspects: set[str] = set()

    def due(self) -> float:
        is_waiting = self._listing is not None and not self._listing.done()
        if is_waiting or not self._owners:
            return math.inf
        return self._first_look_at if self._is_first_look else self._cursor.due

    def work(self, has_time: Callable[[], bool]) -> None:
        if self._listing is None:
            self._listing = self._blob_io.start(None, self._list)
            return
        references = self._listing.result()
        if self._is_first_look and references is None:
            self._first_look_at = self._services.batch.now.uptime + self._retry_after
            self._retry_after, self._listing = min(2 * self._retry_after, INTERVAL), None
            return
        references = references or []
        if self._is_first_look:
            self._blob_io.release(references[-_PAGE:])
            del references[-_PAGE:]
            if not references:
                self._is_first_look, self._listing = False, None
            return
        while references:
            self._look_at(references.pop())
            if not has_time():
                return
        cursor = _Cursor(self._services.batch.now.uptime + INTERVAL, self._suspects)
        self._tables.put_cursor(_NAME, msgspec.msgpack.encode(cursor))
        self._cursor, self._listing, self._suspects = cursor, None, set()

    def _list(self) -> list[str] | None:
        try:
            found = homes.list_blobs(self._blob_io.codec)
        except Exception as error:
            log.warning("blobs cannot be listed, so unused ones stay: %s", printable(str(error)))
            return None
        if self._is_first_look:
            engines, own = self._blob_io.home.owner + blobs.ENGINE_MARK, self._blob_io.maker
            return [each for each in found if each.startswith(engines) and not each.startswith(own)]
        return [reference for reference in found if reference.startswith(self._owners)]

    def _look_at(self, current: str) -> None:
        references = self._blob_io.references
        if references.is_in_use(current):
            return
        if current not in self._cursor.suspects:
            if len(self._suspects) < _MOST_SUSPECTS:
                self._suspects.add(current)
        elif references.current(current) != current:
            self._blob_io.delete([current])  # the store that this one replaced had it
        else:
            references.discard(references.stored(current))
