"""Tells the user how an instance, or a long piece of work, is getting on."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from durable_actors.cli.exits import StillOpen
from durable_actors.cli.rendering import phrases
from durable_actors.cli.rendering.output import say
from durable_actors.client.handles import Handle
from durable_actors.model.info import Info
from durable_actors.model.limits import printable

T = TypeVar("T")

_INTERVAL = 0.25
#: Describing a wide fan-out is work for the engine. It gets this many times as long for its own.
_RESTRAINT = 50
_MAX_ANNOUNCED = 100
_IDLE = ("start", "timer", "signal", "condition", "lock")


class Progress:
    """Make it before APP is loaded, so that no file of the user's can stand in for Rich."""

    def __init__(self) -> None:
        self._announced: set[tuple[str, str, str]] = set()
        self._was_paused = False
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._display = _display() if is_terminal else contextlib.nullcontext(lambda text: None)

    def result(self, handle: Handle[T], timeout: float | None = None) -> T:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._display as show:
            interval = _INTERVAL
            while True:
                with contextlib.suppress(TimeoutError):
                    return handle.result(timeout=min(interval, max(deadline - time.monotonic(), 0)))
                began = time.monotonic()
                if began >= deadline:
                    raise StillOpen(f"instance {handle.id!r} is still open after {timeout:g} s")
                info = handle.info()
                interval = min(max(_INTERVAL, (time.monotonic() - began) * _RESTRAINT), 10)
                self._announce(info)
                waits = phrases.waits(info.waiting_on)
                done = phrases.progress(info) or f"{info.calls_done:,} calls done"
                state = "paused" if info.is_paused else waits and f"waiting for {waits}"
                show(f"{info.workflow}: {done}" + (f", {state}" if state else ""))

    def _announce(self, info: Info) -> None:
        """Say once for each source line why nothing seems to happen."""
        if info.is_paused and not self._was_paused:
            say(f"Instance {info.id!r} is paused, and goes on once it is resumed.")
        self._was_paused = info.is_paused
        for wait in info.waiting_on:
            is_idle = wait.kind in _IDLE or wait.next_attempt is not None
            key = (wait.kind, wait.name, wait.line)
            if is_idle and key not in self._announced and len(self._announced) < _MAX_ANNOUNCED:
                self._announced.add(key)
                say(f"Waiting for {phrases.wait(wait)}")


@contextlib.contextmanager
def working(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A progress bar, if stderr is a terminal. Call what it gives with each amount done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich import progress
    from rich.console import Console

    counts = [] if total is None else [progress.MofNCompleteColumn()]
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *counts,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(label, total=total)
        yield lambda amount: display.advance(task, amount)


def _display() -> contextlib.AbstractContextManager[Callable[[str], None]]:
    # Importing Rich takes longer than most commands do.
    from rich import progress
    from rich.console import Console

    @contextlib.contextmanager
    def running() -> Iterator[Callable[[str], None]]:
        with progress.Progress(
            progress.SpinnerColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, markup=False, emoji=False, highlight=False),
            auto_refresh=False,
            transient=True,
            # Rich would send it to stderr even when it is meant for a pipe.
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        ) as display:
            task = display.add_task("", total=None)
            yield lambda text: display.update(task, description=printable(text), refresh=True)

    return running()
