"""A supervised worker process, from both sides: how it is launched, and how it says why it left.

A child is the supervisor's own command line again, with one hidden option. It leaves its reason
in a file that both have open. An exit code would not do, because an activity can exit with any.
On a pair of sockets, it answers questions about its health and metrics, a line for a line.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, get_args

from durable_actors.cli.exits import BadApp, Interrupted
from durable_actors.cli.processes import libraries
from durable_actors.cli.processes.telemetry import Monitor
from durable_actors.model.errors import BY_NAME, BadValue, DurableError, Refused
from durable_actors.telemetry.probe import Probe

OPTION = "--supervised"
#: Blocked during a launch, and so in the child until it is ready for them.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)

Question = Literal["health", "metrics"]

_PR_SET_PDEATHSIG = 1
# Looked up now: after a fork, another thread may have left the loader's lock held.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _command(*options: str) -> list[str]:
    """This program's command line, with `options` put right after the command's name."""
    name, *rest = arguments = sys.argv[1:]
    # A bundle is its own interpreter. Otherwise keep Python's flags, and the script or `-m`.
    launcher = [] if getattr(sys, "frozen", False) else sys.orig_argv[1 : -len(arguments)]
    return [sys.executable, *launcher, name, *options, *rest]


def die_with(parent: int) -> None:
    """Have the kernel kill us when `parent` dies, which works whatever state we are in."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


class Child:
    """Make it on the main thread: the kernel kills it when the *thread* that made it ends."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as undo:
            self._note = undo.enter_context(tempfile.TemporaryFile())
            self._line, theirs = socket.socketpair()
            undo.enter_context(self._line)
            with theirs:
                shared = [self._note.fileno(), theirs.fileno()]
                self.process = subprocess.Popen(
                    _command(OPTION, *map(str, [os.getpid(), *shared])),
                    stdin=subprocess.DEVNULL,
                    pass_fds=shared,
                    env=libraries.own_environment(),
                    # Before the exec, to cover Python's start. It takes no lock.
                    preexec_fn=partial(die_with, os.getpid()),
                )
            undo.pop_all()
        self._asking = threading.Lock()
        self.probes = {each: Probe[Any](partial(self._ask, each)) for each in get_args(Question)}

    def _ask(self, question: Question) -> Any:
        with self._asking, self._line.makefile("rb") as answers:
            self._line.sendall(f"{question}\n".encode())
            return json.loads(answers.readline())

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
        with self._line, contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)  # a process that it forked may hold the other end


@contextlib.contextmanager
def supervised(parent: int, note: int, line: int, monitor: Monitor) -> Iterator[None]:
    """The child's side."""
    die_with(parent)  # again, since the exec of a program with capabilities undoes it
    os.set_inheritable(note, False)
    os.set_inheritable(line, False)
    name = "durable-actors-answers"
    threading.Thread(target=_answer, args=[line, monitor], name=name, daemon=True).start()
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


def _answer(descriptor: int, monitor: Monitor) -> None:
    with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as line:
        for question in line.makefile("rb"):
            try:
                answer = monitor.health() if question == b"health\n" else monitor.metrics()
            except Exception:  # a collector of the app's, which must not end the health checks
                logging.getLogger("durable_actors.worker").exception("metrics cannot be read")
                answer = None
            line.sendall(json.dumps(answer).encode() + b"\n")


def _leave(note: int, error: DurableError | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is leaving already
    kind = None if error is None else type(error).__name__
    frames = error.frames if isinstance(error, BadApp) else ""
    with open(note, "w") as file:
        json.dump([kind, str(error), frames], file)
