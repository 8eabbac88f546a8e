"""Where a command's engine is, and the best way to reach it or its store."""

from __future__ import annotations

import contextlib
import socket
from dataclasses import dataclass
from pathlib import Path

import click

from durable_actors import links
from durable_actors.client.remote import Client
from durable_actors.model.errors import NotFound, Unreachable
from durable_actors.reader import Reader
from durable_actors.store.folder import require_store
from durable_broker import addresses

#: How long an engine may be silent before a command does without it.
LOCAL_PATIENCE = 3.0
#: Over a network there is nothing to fall back on, so this is longer.
REMOTE_PATIENCE = 10.0


@dataclass(frozen=True)
class Place:
    store: str
    address: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if "://" in self.store:
            raise click.UsageError(f"--store takes a folder; write --address {self.store}")
        if self.address is None:
            if self.key_file is not None:
                raise click.UsageError("--key-file goes with --address; a store needs no key")
        else:
            links.check_tcp(self.address)
            if self.key_file is None:
                raise click.UsageError("--address needs --key-file; `key add` writes one")

    def __str__(self) -> str:
        return str(self.target)

    @property
    def target(self) -> links.Place:
        """What a `Worker` or `Client` takes."""
        if self.address is not None:
            return self.address
        # As a Path, a folder such as "db:1" is no address. An empty name must not become ".".
        return Path(self.store).expanduser().absolute() if self.store.strip() else self.store

    def running(self) -> Client | None:
        """A client of the engine, or None if no engine answers at the store."""
        if self.address is not None:
            return Client(self.address, self.key_file, timeout=REMOTE_PATIENCE)
        if not self.store.strip() or not _is_listening(links.socket_of(self.store)):
            return None
        with contextlib.ExitStack() as undo, contextlib.suppress(Unreachable):
            client = undo.enter_context(Client(self.target, timeout=LOCAL_PATIENCE))
            # The system accepts connections for a frozen engine too, so only an answer counts.
            with contextlib.suppress(NotFound):
                client.get("anyone there?")
            undo.pop_all()
            return client
        return None

    def reader(self) -> Client | Reader:
        """The engine if it answers, since only it knows its workers, and else the store."""
        return self.running() or Reader(self.store)

    def client(self) -> Client:
        if (client := self.running()) is None:
            existing_store(self.store)
            raise Unreachable(f"no engine answers at {self}; `durable-actors serve` runs one")
        return client


def existing_store(store: str) -> Path:
    if not store.strip():
        raise click.UsageError("--store is empty; give the store's folder")
    folder = Path(store).expanduser()
    require_store(folder)
    return folder


def _is_listening(address: str) -> bool:
    """A killed engine leaves its socket's file, at which a client would wait for the next one."""
    try:
        with addresses.endpoint(address) as endpoint, socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(endpoint.removeprefix("ipc://"))
    except OSError:
        return False
    return True
