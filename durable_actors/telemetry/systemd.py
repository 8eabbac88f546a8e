"""Tells systemd how a service is: the protocol of sd_notify(3)."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable

from durable_actors.model.limits import printable
from durable_actors.telemetry.health import Health

#: With no watchdog, how often the status line is brought up to date.
_STATUS_INTERVAL = 5.0


class Notifier:
    """Does nothing outside a service. It takes its variables, so that no child speaks for us."""

    def __init__(self, health: Callable[[], Health]) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = _watchdog_seconds() if address else None
        self._health = health
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="durable-actors-systemd")
        self._thread.daemon = True

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={printable(status)}")
        if self._address and self._thread.ident is None:
            self._thread.start()

    def stopping(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._send("STOPPING=1", "STATUS=Stopping")

    def _beat(self) -> None:
        interval = min(self._watchdog / 4, _STATUS_INTERVAL) if self._watchdog else _STATUS_INTERVAL
        while not self._stopping.wait(interval):
            health = self._health()
            alive = ["WATCHDOG=1"] if self._watchdog and health.live else []
            if not self._stopping.is_set():
                self._send(*alive, f"STATUS={printable(health.detail)}")

    def _send(self, *lines: str) -> None:
        if self._address:
            # The work matters more than the telling of it.
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.settimeout(1)
                sender.sendto("\n".join(lines).encode(errors="replace"), self._address)


def _watchdog_seconds() -> float | None:
    microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
    # To systemd, a one-file bundle is its launcher.
    ours = [os.getpid(), os.getppid()] if getattr(sys, "frozen", False) else [os.getpid()]
    if microseconds.isdecimal() and pid in ("", *map(str, ours)):
        return int(microseconds) / 1e6
    return None
