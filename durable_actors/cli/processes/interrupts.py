"""Ctrl-C and SIGTERM unwind the command. A further Ctrl-C ends the process at once."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent import futures

from durable_actors.cli.exits import Interrupted

STOPPING = "Stopping once running activities finish. Ctrl-C stops at once, and that is safe too."

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

#: For how many seconds after the first signal a Ctrl-C is taken to be a copy of it.
_echo = 0.0
_echo_ends = 0.0


def expect_echo() -> None:
    """A terminal signals our launcher as well as us, and the launcher passes its signal on."""
    global _echo
    _echo = 1.0


def install() -> None:
    for number in _SIGNALS:
        signal.signal(number, _unwind)


def wait_for(blocking: Callable[[], None]) -> None:
    """Call `blocking`, and stay open to signals meanwhile.

    A signal that another thread takes, as may happen after SIGCONT, does not wake the main one.
    """
    ended: futures.Future[None] = futures.Future()

    def call() -> None:
        try:
            blocking()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=call, name="durable-actors-wait", daemon=True).start()
    while not ended.done():
        futures.wait([ended], timeout=0.5)
    ended.result()


def _unwind(number: int, frame: object) -> None:
    global _echo_ends
    _echo_ends = time.monotonic() + _echo
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is under a supervisor
        signal.signal(signal.SIGINT, _exit_now)
    # Supervisors may signal both the process and its group, which is still one request.
    signal.signal(signal.SIGTERM, _ignore)
    raise Interrupted(number)


def _ignore(number: int, frame: object) -> None:
    """Unlike SIG_IGN, programs that an activity starts do not inherit this."""


def _exit_now(number: int, frame: object) -> None:
    if time.monotonic() < _echo_ends:
        return
    # A store survives a kill at any moment. Not print(): the signal may have come inside one.
    with contextlib.suppress(OSError):
        os.write(2, b"Stopped at once.\n")
    os._exit(128 + number)


def _block_for_fork() -> None:
    """Hold signals back until the child has its own handlers.

    An activity's process pool ends its processes with SIGTERM, perhaps just after they are forked.
    Python drops a signal that a child takes so early, and the pool would wait for ever.
    """
    _forking.blocked = set(_SIGNALS) - signal.pthread_sigmask(signal.SIG_BLOCK, [])
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock_after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("blocked", ()))


def _restore_in_child() -> None:
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    for number, default in defaults.items():
        handler = signal.getsignal(number)
        # A worker may have wrapped the handler in order to hear the signal too.
        if getattr(handler, "handler", handler) in (_unwind, _exit_now, _ignore):
            signal.signal(number, default)  # type: ignore[arg-type]
    _unblock_after_fork()


_forking = threading.local()
os.register_at_fork(
    before=_block_for_fork, after_in_parent=_unblock_after_fork, after_in_child=_restore_in_child
)
