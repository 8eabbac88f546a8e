"""Blocks a workflow that uses asyncio or anyio, even if it swallows the error that they raise.

During a step, a *trap* stands in for the running event loop. Most of asyncio springs it by using
it. The rest only looks at it, and raises an error of its own, so those looks are watched too:
`asyncio.run` asks `events._get_running_loop`, anyio asks `asyncio.get_running_loop`, and
`current_task` hashes the loop. On any other loop, the two functions do just what they did.

Only this file sets the running loop, which takes private hooks of asyncio.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, NoReturn

from durable_actors.model.lazy import asyncio
from durable_actors.workflow import lines
from durable_actors.workflow.run import ASYNCIO_ADVICE, CURRENT


def _spring() -> NoReturn:
    line = lines.of_stack(sys._getframe())
    CURRENT.get().halt(f"asyncio was used at {line}: {ASYNCIO_ADVICE}")


def _watches_looks() -> bool:
    """A step of format 1 may have swallowed such an error, and must replay as it ran."""
    run = CURRENT.get(None)
    return run is not None and run.step_rules > 1


class _Trap:
    def __getattr__(self, name: str) -> NoReturn:
        _spring()

    def __hash__(self) -> int:
        # `logging` and other libraries ask for the current task only to put its name in a record.
        frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
        packages = [lines.package_of(f) for f in frames if f.f_code.co_name != "current_task"]
        in_step = packages[: packages.index(lines.PACKAGE)] if lines.PACKAGE in packages else []
        if ("anyio" in in_step or in_step[:1] == ["asyncio"]) and _watches_looks():
            _spring()
        return 0


_TRAP = _Trap()


class _Hooks:
    """Until something imports asyncio, there is no loop to hide and none to reach for."""

    def __init__(self) -> None:
        self.get_loop: Callable[[], object] = lambda: None
        self.set_loop: Callable[[object], None] = lambda loop: None
        self.is_waiting = False
        self.is_attached = False

    def attach(self) -> None:
        if hasattr(sys.modules.get("asyncio"), "run"):
            self._attach(sys.modules["asyncio.events"])
        elif not self.is_waiting:
            self.is_waiting = True
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As an import hook that finds nothing, it hears of a step that first imports asyncio."""
        if name == "asyncio.runners" and CURRENT.get(None) is not None:
            self._attach(sys.modules["asyncio.events"])
            self.set_loop(_TRAP)

    def _attach(self, events: Any) -> None:
        if self.is_attached:
            return
        self.is_attached = True
        self.get_loop = get_loop = events._get_running_loop
        self.set_loop = events._set_running_loop

        def _get_running_loop() -> object:
            if (loop := get_loop()) is _TRAP and _watches_looks():
                _spring()
            return loop

        def get_running_loop() -> object:
            loop = events.get_running_loop()
            if loop is _TRAP and lines.package_of(sys._getframe(1)) == "anyio" and _watches_looks():
                _spring()
            return loop

        events._get_running_loop = _get_running_loop
        # While asyncio is being imported, it has already taken the names of `events`.
        vars(sys.modules["asyncio"])["get_running_loop"] = get_running_loop

    def arm(self) -> object:
        """Set the trap on this thread, and return the loop that it hides."""
        if not self.is_attached:
            self.attach()
        hidden = self.get_loop()
        self.set_loop(_TRAP)
        return hidden


HOOKS = _Hooks()


@contextmanager
def as_running_loop(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """Have asyncio take `loop` for the running one, in place of the trap or any other."""
    hidden = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(hidden)
