"""A supervised worker process, from both sides: how it is launched, and how it says why it left.

A child is the supervisor's own command line again, with one hidden option. It leaves its reason
in a file that both have open. An exit code would not do, because an activity can exit with any.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from durable_actors.cli.exits import BadApp, Interrupted
from durable_actors.model.errors import BY_NAME, BadValue, DurableError, Refused

OPTION = "--supervised"
#: Blocked during a launch, and so in the child until it is ready for them.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)

_PR_SET_PDEATHSIG = 1


def _command(*options: str) -> list[str]:
    """This program's command line, with `options` put right after the command's name."""
    name, *rest = arguments = sys.argv[1:]
    # A bundle is its own interpreter. Otherwise keep Python's flags, and the script or `-m`.
    launcher = [] if getattr(sys, "frozen", False) else sys.orig_argv[1 : -len(arguments)]
    return [sys.executable, *launcher, name, *options, *rest]


def _die_with(parent: int) -> None:
    """Have the kernel kill us when `parent` dies, which works whatever state we are in."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


class Child:
    """Make it on the main thread: the kernel kills it when the *thread* that made it ends."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as undo:
            self._note = undo.enter_context(tempfile.TemporaryFile())
            self.process = subprocess.Popen(
                _command(OPTION, str(os.getpid()), str(self._note.fileno())),
                stdin=subprocess.DEVNULL,
                pass_fds=[self._note.fileno()],
                # Before the exec, to cover Python's start. Safe, as a supervisor has one thread.
                preexec_fn=partial(_die_with, os.getpid()),
            )
            undo.pop_all()

    def was_drained(self) -> bool:
        """Once it has ended: whether it was asked to. Raises what a successor would meet too."""
        self._note.seek(0)
        try:
            kind, message, frames = json.load(self._note)
        except ValueError:
            return False
        if kind is None:
            return True
        if kind == BadApp.__name__:
            raise BadApp(message, frames)
        raise BY_NAME.get(kind, Refused)(message)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._note.close()


@contextlib.contextmanager
def supervised(parent: int, note: int) -> Iterator[None]:
    """The child's side."""
    _die_with(parent)  # again, since the exec of a program with capabilities undoes it
    os.set_inheritable(note, False)
    # Ctrl-C reaches the whole group. The supervisor alone acts on it, and sends one SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with contextlib.suppress(Interrupted):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            yield
    except (BadApp, BadValue, Refused) as error:
        _leave(note, error)
        sys.exit(1)
    _leave(note, None)


def _leave(note: int, error: DurableError | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is leaving already
    kind = None if error is None else type(error).__name__
    frames = error.frames if isinstance(error, BadApp) else ""
    with open(note, "w") as file:
        json.dump([kind, str(error), frames], file)
