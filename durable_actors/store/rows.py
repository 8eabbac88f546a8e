"""Reads rows straight from the file, and says which are damaged. No damage can crash it."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

from durable_actors.model.errors import StoreDamaged
from durable_actors.store import folder, head, inspection
from durable_actors.store.checksums import checksum_of, has_sound_key, unseal
from durable_actors.store.head import Head
from durable_actors.store.layer import Layer, decode_layer
from durable_actors.store.pages import Pages
from durable_actors.store.pieces import manifests

#: Hears of each problem, with the key of the row that is lost by it. The key is None if that is
#: not known, and empty if no row is lost.
OnLoss = Callable[[str, bytes | None], None]

_SLICE_ROWS = 250
_SLICE_BYTES = 1024 * 1024


class File:
    """The newest state in a data file. If an engine may write to it, hold a snapshot."""

    def __init__(self, store: Path, on_loss: OnLoss) -> None:
        self._on_loss = on_loss
        with contextlib.ExitStack() as undo:
            self._file = undo.enter_context((store / folder.DATA).open("rb"))
            pages = self._pages = Pages(self._file)
            serials = {meta: inspection.serial_of(pages, meta) for meta in pages.metas}
            self._meta = max(pages.metas, key=serials.__getitem__)
            if len(pages.metas) < 2 or serials[pages.metas[0]] < 0:
                self._lose("the last commit may be lost, as a header is damaged")
            self._main = dict(pages.rows(self._meta, self._meta.root, self._lose))
            self._roots = {name: Pages.root_of(tree) for name, tree in self._main.items()}
            if self._roots.get(b"data") is None or self._roots.get(b"journal") is None:
                raise StoreDamaged(f"nothing in {self._file.name} can be reached; restore a backup")
            undo.pop_all()

    def close(self) -> None:
        self._file.close()

    def folded(self, start: bytes = b"") -> Iterator[tuple[bytes, bytes | None]]:
        """Keys in order from `start` on, each with its sealed value, or None if that is lost."""
        rows = ((key, True, sealed) for key, sealed in self._with_sound_keys(start))
        notes = ((key, False, note) for key, note in self._tree(b"keys", self._notice, start))
        last = b""
        for key, group in groupby(heapq.merge(rows, notes), itemgetter(0)):
            found = {is_row: value for _, is_row, value in group}
            sealed, note = found.get(True), found.get(False)
            if manifests.is_piece(key):
                # If a value is lost by this, that is reported with its manifest.
                if sealed is None or note not in (None, checksum_of(sealed)):
                    self._notice(f"the piece {key.hex()} is missing or damaged")
                else:
                    self._checked(key, sealed, None, loses=b"")
            elif sealed is not None:
                yield key, self._checked(key, sealed, note, loses=key)
            elif key > last:  # a key that is out of order has been reported with its page
                self._lose(f"the record {key[:40].hex()} is missing")
                yield key, None
            last = max(last, key)

    def journal(self) -> Iterator[Layer]:
        """The sound records, in order."""
        records = dict(self._tree(b"journal", self._lose))
        try:
            _, folded, last = Head.read(self._main.get(head.KEY))
            numbers = [number.to_bytes(8) for number in range(folded + 1, last + 1)]
        except StoreDamaged:
            numbers = sorted(records)
        for key in numbers:
            try:
                yield decode_layer(unseal(key, self._whole(key, records.pop(key, b""))))
            except StoreDamaged:
                self._lose(f"commit {int.from_bytes(key)} of the journal is damaged")

    def _with_sound_keys(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        for key, sealed in self._tree(b"data", self._lose, start):
            if has_sound_key(key, sealed):
                yield key, sealed
            else:
                self._lose(f"the record {key[:40].hex()} is damaged")

    def _checked(self, key: bytes, stored: bytes, note: bytes | None, loses: bytes) -> bytes | None:
        """The sealed value, if it is sound."""
        try:
            sealed = self._whole(key, stored)
            unseal(key, sealed)
        except StoreDamaged:
            self._on_loss(f"the record {key[:40].hex()} is damaged", loses)
            return None
        if note not in (None, checksum_of(stored)):
            self._lose(f"the record {key[:40].hex()} may not be the one that was written last")
        return sealed

    def _whole(self, key: bytes, stored: bytes) -> bytes:
        def fetch(places: list[bytes]) -> Iterator[bytes | None]:
            rows = self._tree(b"data", lambda problem: None, places[0])
            return map(dict(islice(rows, len(places))).get, places)

        return bytes(manifests.whole(key, stored, fetch))

    def _tree(
        self, name: bytes, on_loss: Callable[[str], None], start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        if (root := self._roots.get(name)) is not None:
            yield from self._pages.rows(self._meta, root, on_loss, start, self._notice)

    def _lose(self, problem: str) -> None:
        self._on_loss(problem, None)

    def _notice(self, problem: str) -> None:
        self._on_loss(problem, b"")


def sound_contents(store: Path, on_loss: OnLoss) -> Iterator[tuple[bytes, bytes] | Layer]:
    """The folded rows, still sealed, and then the journal's records in order."""
    with contextlib.closing(File(store, on_loss)) as file:
        yield from ((key, sealed) for key, sealed in file.folded() if sealed is not None)
        yield from file.journal()


def problems(store: Path) -> list[str]:
    """What is wrong with any row or journal record. If an engine may run, hold a snapshot."""
    found: list[tuple[str, bytes | None]] = []
    contents = sound_contents(store, lambda problem, key: found.append((problem, key)))
    # What has been purged is in the file until the next fold, and nobody reads it.
    dropped = tuple(name for each in contents if isinstance(each, Layer) for name in each.dropped)
    return [problem for problem, key in found if not (key and key.startswith(dropped))]


def check_slice(store: Path, start: bytes) -> tuple[list[str], bytes | None]:
    """Check a few rows. Returns the problems, and where to go on, or None after the last row."""
    found: list[str] = []
    size = 0
    try:
        with contextlib.closing(File(store, lambda problem, key: found.append(problem))) as file:
            # Pieces are read with their manifests, where they count towards a slice.
            for count, (key, sealed) in enumerate(file.folded(start or manifests.END), 1):
                size += len(sealed or b"")
                if count >= _SLICE_ROWS or size >= _SLICE_BYTES:
                    return found, key + b"\0"
    except StoreDamaged as damage:
        found.append(str(damage))
    return found, None
