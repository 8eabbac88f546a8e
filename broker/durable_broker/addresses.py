"""Addresses as people write them, turned into endpoints that ZeroMQ takes."""

from __future__ import annotations

import contextlib
import os
import re
import socket as sockets
from collections.abc import Iterator

import zmq

from durable_broker.errors import BrokerError

_TCP = re.compile(r"(?:tcp://)?(\[[0-9a-f:.]+\]|[a-z0-9._-]+|\*):(\d{1,5})/?")
_MAX_IPC_BYTES = 107

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


def tcp(address: str) -> str:
    """Check a TCP address, and return it as `tcp://HOST:PORT`."""
    found = _TCP.fullmatch(address.strip().lower())
    if found is None or int(found[2]) > 65535:
        raise BrokerError(f"{address!r} is not an address of the form tcp://HOST:PORT")
    return f"tcp://{found[1]}:{int(found[2])}"


def ipv6_choices(address: str) -> tuple[bool, ...]:
    """The settings of ZeroMQ's `ipv6` option that may reach an address, the likelier first.

    ZeroMQ takes one address of a name: an IPv4 one without the option, and by preference an IPv6
    one with it. So neither setting serves every name.
    """
    found = _TCP.fullmatch(address)
    if found is None or not found[1].strip("0123456789.*"):
        return (False,)
    return (True,) if found[1].startswith("[") else (False, True)


def is_ipv6_only(address: str) -> bool:
    """Whether it takes IPv6 to listen there. A name is looked up, which may block."""
    choices = ipv6_choices(address)
    if len(choices) == 1:
        return choices[0]
    host = address.removeprefix("tcp://").rpartition(":")[0]
    try:
        return all(found[0] == sockets.AF_INET6 for found in sockets.getaddrinfo(host, None))
    except (OSError, UnicodeError):  # it may be an interface's name, which ZeroMQ knows
        return False


@contextlib.contextmanager
def endpoint(address: str) -> Iterator[str]:
    """An endpoint that is good while the block lasts.

    A socket's path is limited in length. A longer one is reached through an open descriptor of
    its folder, so that the socket can stay there, as private as the folder is.
    """
    path = address.removeprefix("ipc://")
    if path == address or (path.isascii() and len(path) <= _MAX_IPC_BYTES):
        yield address
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"ipc:///proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def keep_alive(socket: Socket, lease: float) -> None:
    """Have ZeroMQ end a connection whose other side is silent.

    Its own thread sends and answers the pings, so a process whose Python code is busy, even in
    a C call that holds the GIL, stays alive. One that is stopped or cut off does not.
    """
    socket.heartbeat_ivl = int(lease * 100)
    socket.heartbeat_timeout = int(lease * 500)
