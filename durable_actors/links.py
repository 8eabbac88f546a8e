"""How workers and clients find an engine: by its store's folder, or by an address and a key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

import zmq

from durable_actors.model.errors import BadValue, Refused
from durable_broker import BrokerError, Key, Link, addresses

#: A store's folder, or an address such as "tcp://engine.local:7233".
PathOrAddress = str | os.PathLike[str]

SOCKET = "engine.sock"

_HOST_AND_PORT = re.compile(r"[^/]+:\d+")


def socket_of(store: PathOrAddress) -> str:
    return f"ipc://{Path(store).expanduser().absolute() / SOCKET}"


def check_tcp(address: str) -> None:
    try:
        addresses.tcp(address)
    except BrokerError as error:
        raise BadValue(str(error)) from None


def open_link(
    place: PathOrAddress, key_file: PathOrAddress | None
) -> tuple[Link, Callable[[], None]]:
    """A link that is not yet running, and what to call once it has stopped."""
    if not os.fspath(place).strip():
        raise BadValue("the engine's place is empty; give a store's folder or tcp://HOST:PORT")
    if isinstance(place, str) and ("://" in place or _HOST_AND_PORT.fullmatch(place.strip())):
        address = place.strip()
    elif Path(place).is_file():
        raise Refused(f"{place} is a file, not a store; a store is a folder")
    else:
        address = socket_of(place)
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    try:
        return Link(
            context, address, None if key_file is None else Key.load(key_file)
        ), context.term
    except BrokerError as error:
        context.term()
        raise BadValue(str(error)) from None
