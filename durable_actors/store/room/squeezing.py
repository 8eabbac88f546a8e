"""Wins room back from the logs of a store that is full.

A store that is nearly full folds after almost every commit, so its logs grow by small chunks, each
with a key and with pages that are partly empty. To *squeeze* a log is to join such chunks and
compress them. A run that passes on what it takes from a backlog then hardly grows the store, and so
can come to its end.

Which logs are loose is known only in memory. They are squeezed before the store refuses progress.
"""

from __future__ import annotations

from collections.abc import Iterable

from durable_actors.store.fold import ROW_BYTES, entries_in, sealed_rows, unused_in_pages
from durable_actors.store.layer import Layer, Stretch
from durable_actors.store.pieces.manifests import PAGE
from durable_actors.store.view import View

#: About how much is rewritten in one transaction. A larger chunk wastes little, and is left alone.
_PIECE_BYTES = 64 * 1024
_MOST_LOGS = 10_000
#: How many pieces one search looks at.
_MOST_LOOKS = 100


class LooseLogs:
    def __init__(self, view: View) -> None:
        self._view = view
        #: By log, the first entry that has been folded since it was last squeezed.
        self._starts: dict[bytes, int] = {}

    def note(self, folded: Layer) -> None:
        self.forget(folded.dropped)
        starts = self._starts
        for name, stretch in folded.logs.items():
            if stretch.first:
                starts[name] = starts.pop(name, stretch.first)
        if len(starts) > 2 * _MOST_LOGS:
            self._starts = dict(list(starts.items())[-_MOST_LOGS:])

    def forget(self, logs: Iterable[bytes]) -> None:
        for name in logs:
            self._starts.pop(name, None)

    def next_change(self) -> Layer | None:
        """A change that leaves the same entries in less room. The journal must be folded."""
        for _ in range(_MOST_LOOKS):
            if not self._starts:
                break
            name, start = self._starts.popitem()
            if len(piece := self._piece(name, start)) < 2:
                continue
            entries = [entry for chunk in piece.values() for entry in entries_in(chunk)]
            first = int.from_bytes(next(iter(piece)))
            change = Layer({name: dict.fromkeys(piece)}, {name: Stretch(first, entries)})
            after = (sealed for _, sealed in sealed_rows(change, compresses=True))
            if _footprint(after) < _footprint(piece.values()):
                return change
        return None

    def _piece(self, name: bytes, start: int) -> dict[bytes, bytes]:
        """Chunks by key, from the one before the entry `start` on. The rest stays noted."""
        before = next(self._view.scan(name, (start - 1).to_bytes(8), reverse=True), None)
        piece, size = dict[bytes, bytes](), 0
        for key, chunk in self._view.scan(name, before[0]) if before else ():
            is_large = len(chunk) > _PIECE_BYTES
            if len(piece) > 1 and (is_large or size >= _PIECE_BYTES):
                self._starts[name] = int.from_bytes(key)
                break
            if is_large:
                piece, size = {}, 0
            else:
                piece[key], size = chunk, size + len(chunk)
        return piece


def _footprint(chunks: Iterable[bytes]) -> int:
    sizes = map(len, chunks)
    return sum(ROW_BYTES + size + (size > PAGE // 2) * unused_in_pages(size) for size in sizes)
