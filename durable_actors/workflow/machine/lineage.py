"""What a branch's UUIDs follow from, besides its run and their count.

A run that is restored from a backup must make the same UUID for the same piece of work, or a call
that has it as an argument would get a new key. For other work it must make another. Timing says
nothing about that, and neither does what other branches do. So a lineage is the path of branches
that leads to this one, and it begins anew with the *requests* (signals and updates) that the branch
takes. Those that it takes in a row count in any order. A run that continues another begins with
the lineage of the branch that continued.
"""

from __future__ import annotations

from hashlib import blake2b

_LONGEST_PATH = 64


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def mark_of(name: str, value: bytes, key: int, occurrences: dict[bytes, int]) -> int:
    """Tells a request from all others of its run, in whatever order they come."""
    digest = _digest(b"%d %s\0%s" % (key, name.encode(), _digest(value)))
    occurrences[digest] = count = occurrences.get(digest, 0) + 1
    return int.from_bytes(_digest(b"%d %s" % (count, digest)))


class Lineage:
    __slots__ = ("_forks", "_path", "taken")

    def __init__(self, path: bytes = b"") -> None:
        self._path, self._forks = path, 0
        #: The sum of the marks of the requests that the branch has taken since this was last used.
        self.taken = 0

    def current(self) -> bytes:
        if self.taken:
            self._path, self._forks, self.taken = b"%x" % self.taken, 0, 0
        return self._path

    def fork(self) -> Lineage:
        path = self.current()
        self._forks += 1
        path = b"%s.%d" % (path, self._forks)
        return Lineage(path if len(path) < _LONGEST_PATH else _digest(path))
