"""Keeps a number of worker processes alive. It runs none of the user's code."""

from __future__ import annotations

import contextlib
import signal
import subprocess
from concurrent import futures
from dataclasses import dataclass
from time import monotonic
from typing import Any

from durable_actors.cli.exits import Interrupted
from durable_actors.cli.processes import children, interrupts, telemetry
from durable_actors.cli.processes.children import Child
from durable_actors.cli.processes.telemetry import Monitor, tell
from durable_actors.telemetry.health import Health
from durable_actors.telemetry.probe import PATIENCE

_FIRST_DELAY, _LAST_DELAY = 0.1, 30.0
#: A process that lived this long was healthy, so its death starts the back-off afresh.
_HEALTHY = 10.0
#: Beyond the grace, how long a process gets to hand in its results and exit.
_LEAVING = 5.0


def next_delay(previous: float, lived: float) -> float:
    if lived >= _HEALTHY:
        return _FIRST_DELAY
    return min(max(2 * previous, _FIRST_DELAY), _LAST_DELAY)


@dataclass(eq=False)
class _Slot:
    #: Its label in metrics. Unlike a pid, it passes to the next process.
    number: int
    child: Child | None = None
    #: When its process began, or when the next one is to.
    start: float = 0.0
    delay: float = 0.0


class Supervisor:
    def __init__(self, count: int, grace: float, monitor: Monitor) -> None:
        self._slots = [_Slot(number) for number in range(count)]
        self._monitor = monitor
        self._grace = grace

    def run(self) -> None:
        """Return once all are drained or a signal came. Raises what a new process cannot mend."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no death is told
        # Blocked, it stays pending, so a death between a look and the wait is not missed.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            self._monitor.metrics = self._metrics
            self._monitor.ready(self._health, "Starting worker processes")
            while self._tend():
                due = [slot.start - monotonic() for slot in self._slots if slot.child is None]
                signal.sigtimedwait([signal.SIGCHLD], max(0, min(due, default=3600)))
        except Interrupted:
            self._monitor.stopping()
            tell(interrupts.STOPPING)
        finally:
            self._stop()

    def _ask(self, question: children.Question) -> dict[str, Any]:
        """The answers of the processes that give one in time, by slot."""
        slots = [(slot.number, slot.child) for slot in list(self._slots)]
        probes = {str(number): child.probes[question] for number, child in slots if child}
        asked = {number: probe.ask() for number, probe in probes.items()}
        futures.wait(asked.values(), PATIENCE)
        answers = {number: each.result() for number, each in asked.items() if each.done()}
        return {number: answer for number, answer in answers.items() if answer is not None}

    def _health(self) -> Health:
        ready = sum(Health(*answer).ready for answer in self._ask("health").values())
        return Health(True, ready > 0, f"{ready} of {len(self._slots)} processes are working")

    def _metrics(self) -> str | None:
        if not telemetry.can_measure():
            return None
        from durable_actors.telemetry.prometheus import merge

        return merge(self._ask("metrics"))

    def _tend(self) -> bool:
        """Bury and launch. Returns whether any slot is left."""
        # An interrupt in here could lose track of a process.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, children.SIGNALS)
        try:
            for slot in list(self._slots):
                if slot.child is not None and slot.child.process.poll() is not None:
                    self._bury(slot, slot.child)
                elif slot.child is None and slot.start <= monotonic():
                    self._launch(slot)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return bool(self._slots)

    def _launch(self, slot: _Slot) -> None:
        slot.start = monotonic()
        try:
            slot.child = Child()
        except OSError as error:
            if not slot.delay:  # it has never worked
                raise
            _put_off(slot, f"A worker process could not be started ({error})")

    def _bury(self, slot: _Slot, child: Child) -> None:
        slot.child = None
        with contextlib.closing(child):
            if child.was_drained():
                self._slots.remove(slot)
            else:
                code = child.process.returncode
                how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
                _put_off(slot, f"Worker process {child.process.pid} {how}")

    def _stop(self) -> None:
        living = [slot.child for slot in self._slots if slot.child is not None]
        deadline = monotonic() + self._grace + _LEAVING
        for child in living:
            child.process.terminate()
            child.process.send_signal(signal.SIGCONT)  # a stopped one cannot drain
        for child in living:
            with contextlib.closing(child):
                try:
                    child.process.wait(max(0, deadline - monotonic()))
                except subprocess.TimeoutExpired:
                    tell(f"Worker process {child.process.pid} did not stop in time, and is killed.")


def _put_off(slot: _Slot, what: str) -> None:
    slot.delay = next_delay(slot.delay, monotonic() - slot.start)
    slot.start = monotonic() + slot.delay
    tell(f"{what}; another starts in {slot.delay:g} s.")
