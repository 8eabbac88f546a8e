"""Deletes the blobs that were made for this store, and that no commit ever took up.

Those are of refused requests, late results, and processes that died before they could send. Their
names say which store they were made for. One that is on its way looks the same, so a blob goes only
if nothing has held it at two looks, a day of uptime apart. No wall clock can make a blob old.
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

INTERVAL = 24 * 3600.0
#: The rest wait for a later look.
_MOST_SUSPECTS = 10_000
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
        can_list = deed and isinstance(blob_io.codec, homes.Homed)
        self._owners = (deed.owner, *deed.inherited) if deed and can_list else ()
        self.roll_back()

    def roll_back(self) -> None:
        data = self._tables.cursor(_NAME)
        self._cursor = msgspec.msgpack.decode(data, type=_Cursor) if data else _Cursor()
        self._listing: Future[list[str]] | None = None
        self._suspects: set[str] = set()

    def due(self) -> float:
        is_waiting = self._listing is not None and not self._listing.done()
        return math.inf if is_waiting or not self._owners else self._cursor.due

    def work(self, has_time: Callable[[], bool]) -> None:
        if self._listing is None:
            self._listing = self._blob_io.start(None, self._list)
            return
        references = self._listing.result()
        while references:
            self._look_at(references.pop())
            if not has_time():
                return
        cursor = _Cursor(self._services.batch.now.uptime + INTERVAL, self._suspects)
        self._tables.put_cursor(_NAME, msgspec.msgpack.encode(cursor))
        self._cursor, self._listing, self._suspects = cursor, None, set()

    def _list(self) -> list[str]:
        try:
            found = homes.list_blobs(self._blob_io.codec)
        except Exception as error:
            log.warning("blobs cannot be listed, so unused ones stay: %s", printable(str(error)))
            return []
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
