"""Ctrl-C and SIGTERM unwind the command. A further Ctrl-C ends the process at once."""

from __future__ import annotations

import contextlib
import os
import signal

from durable_actors.cli.exits import Interrupted


def install() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _unwind)


def _unwind(number: int, frame: object) -> None:
    signal.signal(signal.SIGINT, _exit_now)
    # Supervisors may signal both the process and its group, which is still one request.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    raise Interrupted(number)


def _exit_now(number: int, frame: object) -> None:
    # A store survives a kill at any moment. Not print(): the signal may have come inside one.
    with contextlib.suppress(OSError):
        os.write(2, b"Stopped at once.\n")
    os._exit(128 + number)


def _restore_in_child() -> None:
    # An activity's process pool relies on SIGTERM to end its processes.
    if signal.getsignal(signal.SIGINT) in (_unwind, _exit_now):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_in_child)
