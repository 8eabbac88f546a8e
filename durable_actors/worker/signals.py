"""Hears SIGINT and SIGTERM, and leaves their handling to the program.

A process has one handler for each signal and one wakeup descriptor. The program may set either at
any time, and only the main thread can. So a signal is heard in the first of these ways that works:

1. Python writes each signal's number to its wakeup descriptor, before any handler runs. If the
   program has set none, ours is set. No handler changes, whoever installs one and whenever.
2. If an event loop has the descriptor, the program's handlers are wrapped, and still called.
3. If the descriptor is not known to be ours, a shell waits beside us in the process group while
   activities run. It gets the signals that their programs get, and writes them to our descriptor.

A signal whose action is the default one kills the process, which loses its attempts anyway.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

#: Takes a signal's number. It may be called from a signal handler, so it must take no lock.
Subscriber = Callable[[int], None]

_SENTINEL = r"""trap 'printf "\002"; exit' INT; trap 'printf "\017"; exit' TERM; read line"""


class _Wrapped:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        listener.tell(number)
        return self.handler(number, frame)


class Listener:
    """There is one in a process. It holds nothing while it has no subscriber."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock, self._reading = threading.RLock(), threading.RLock()
        self._subscribers: tuple[Subscriber, ...] = ()
        self._read = self._write = -1
        #: Whether Python may write to the pipe, now or when the program puts it back.
        self._is_lent = False
        #: The program's handlers when we last hooked in, and whether we got the descriptor then.
        self._handlers: list[object] = []
        self._has_descriptor = False
        self._thread: threading.Thread | None = None
        self._sentinel: subprocess.Popen[bytes] | None = None

    def subscribe(self, subscriber: Subscriber) -> None:
        with self._lock:
            if self._read < 0:
                self._read, self._write = os.pipe()
                os.set_blocking(self._read, False)
                os.set_blocking(self._write, False)
            self._drain()  # earlier signals are no news for this subscriber
            self._subscribers += (subscriber,)
            if self._thread is None:
                name = "durable-actors-signals"
                self._thread = threading.Thread(target=self._listen, name=name, daemon=True)
                self._thread.start()
            self.adjust()

    def unsubscribe(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers = tuple(each for each in self._subscribers if each != subscriber)
            if not self._subscribers and (thread := self._thread) is not None:
                self._thread = None
                with contextlib.suppress(BlockingIOError):
                    os.write(self._write, b"\0")
                thread.join()
                self._end_sentinel()
            self.adjust()

    def adjust(self) -> None:
        """Hook in, or out if nobody subscribes. Only the main thread can do much of that."""
        with self._lock:
            if threading.current_thread() is threading.main_thread():
                # An embedded interpreter may have no say over signals at all.
                with contextlib.suppress(ValueError):
                    self._hook() if self._subscribers else self._unhook()
            if not (self._subscribers or self._is_lent):
                self._close_pipe()

    def ensure_hearing(self) -> bool:
        """Call it while activities run. Returns whether `adjust` on the main thread may help."""
        with self._lock:
            has_changed = self._handlers != _handlers()
            if not self._subscribers or (self._has_descriptor and not has_changed):
                return False
            self._check_sentinel()
            if self._sentinel is None:
                with contextlib.suppress(OSError):  # a system may have no shell
                    self._sentinel = subprocess.Popen(
                        ["/bin/sh", "-c", _SENTINEL],
                        stdin=subprocess.PIPE,  # it ends with this process, however that ends
                        stdout=self._write,
                        stderr=subprocess.DEVNULL,
                        cwd="/",
                        env={},
                    )
            return has_changed

    def catch_up(self) -> None:
        """Tell of every signal so far, also one that the kernel has yet to hand to a thread."""
        for number in _pending():
            self.tell(number)
        with self._lock:
            if self._subscribers:
                self._check_sentinel()
                self._drain()

    def tell(self, number: int) -> None:
        if number in STOP_SIGNALS:
            for subscriber in self._subscribers:
                subscriber(number)

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._read, selectors.EVENT_READ)
            while self._thread is not None:
                selector.select()
                self._drain()

    def _drain(self) -> bytes:
        with self._reading:
            try:
                numbers = os.read(self._read, 65536)
            except BlockingIOError:
                return b""
            for number in numbers:
                self.tell(number)
            return numbers

    def _hook(self) -> None:
        self._has_descriptor = self._take_descriptor() in (-1, self._write)
        if self._has_descriptor:
            self._is_lent = True
        else:
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                # asyncio and trio install their handler only over Python's own.
                is_pythons = handler is signal.default_int_handler
                if callable(handler) and not (is_pythons or isinstance(handler, _Wrapped)):
                    signal.signal(number, _Wrapped(handler))
        self._handlers = _handlers()

    def _unhook(self) -> None:
        self._handlers, self._has_descriptor = [], False
        if self._is_lent:
            previous = self._take_descriptor()
            if previous in (-1, self._write):
                signal.set_wakeup_fd(-1)
            self._is_lent = previous != self._write
        for number in STOP_SIGNALS:
            if isinstance(handler := signal.getsignal(number), _Wrapped):
                signal.signal(number, handler.handler)

    def _take_descriptor(self) -> int:
        """Make ours the wakeup descriptor, unless the program has one. Returns what was there."""
        with self._reading:
            self._drain()
            # It cannot be read without being set.
            previous = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
            if previous not in (-1, self._write):
                signal.set_wakeup_fd(previous)
                if meanwhile := self._drain():
                    with contextlib.suppress(OSError):
                        os.write(previous, meanwhile)
            return previous

    def _check_sentinel(self) -> None:
        if self._sentinel is not None and (code := self._sentinel.poll()) is not None:
            self.tell(-code)  # a signal that came before its traps were set has killed it
            self._end_sentinel()

    def _end_sentinel(self) -> None:
        if (sentinel := self._sentinel) is not None:
            self._sentinel = None
            with sentinel:
                sentinel.kill()

    def _close_pipe(self) -> None:
        if self._read >= 0:
            os.close(self._read)
            os.close(self._write)
            self._read = self._write = -1

    def forget_in_child(self) -> None:
        """A forked child's signals, such as those that end a process pool, are not ours."""
        # The pipe is the parent's too, so nothing is read from it here.
        if self._is_lent and (previous := signal.set_wakeup_fd(-1)) != self._write:
            with contextlib.suppress(ValueError, OSError):
                signal.set_wakeup_fd(previous)
        else:
            self._close_pipe()
        if self._sentinel is not None and self._sentinel.stdin is not None:
            self._sentinel.stdin.close()
            self._sentinel.returncode = 0  # it is not this process's to wait for
        self._reset()


def _pending() -> list[int]:
    """The stop signals that no thread has been handed yet, where the system tells.

    `sigpending` would not do. It needs them blocked, and the thread that unblocks one takes it, so
    a main thread that waits for a lock would sleep through Ctrl-C.
    """
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        masks = dict(line.split() for line in status if line.startswith((b"ShdPnd", b"SigBlk")))
        bits = int(masks[b"ShdPnd:"], 16) & ~int(masks[b"SigBlk:"], 16)
        return [number for number in STOP_SIGNALS if bits >> (number - 1) & 1]
    return []


def _handlers() -> list[object]:
    """Whoever takes the wakeup descriptor does so to handle some signal, which shows here."""
    return [signal.getsignal(number) for number in range(1, 32)]


listener = Listener()
os.register_at_fork(after_in_child=listener.forget_in_child)
