"""Reading a store that an engine in another process may have open."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys

from durable_actors.store import folder, inspection
from durable_actors.store.view import View, open_environment, opening

#: A reader's map must cover whatever the engine adds meanwhile. It costs only address space.
_HEADROOM = 2**34 if sys.maxsize > 2**32 else 2**27


class Snapshot(View):
    """A store as of one moment. It takes no lock. While it is open, the file may have to grow."""

    def __init__(self, path: str | os.PathLike[str], check_pages: bool = False) -> None:
        """With `check_pages`, all pages are checked first, however large the store is."""
        self.path = folder.absolute(path)
        with opening(self.path), contextlib.ExitStack() as undo:
            folder.require_store(self.path)
            with folder.pairing(self.path, fcntl.LOCK_SH):
                version = folder.require_store(self.path)
                size = inspection.check_file(self.path)
                env = open_environment(self.path, size + _HEADROOM, readonly=True)
            undo.enter_context(env)
            with env.begin():  # reads no page, and keeps an engine from reusing any
                inspection.check_newest(self.path)
                inspection.check_structure(self.path, 0 if check_pages else size)
            super().__init__(env, version)
            self._layers = [self._read_journal()[0]]
            undo.pop_all()

    def close(self) -> None:
        self._env.close()
