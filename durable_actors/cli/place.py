"""Where a command's engine is, and the best way to reach it or its store."""

from __future__ import annotations

import contextlib
import shlex
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import click

from durable_actors import links
from durable_actors.cli.exits import suggestion
from durable_actors.client.remote import Client
from durable_actors.hosts.engine import Engine
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import NotFound, Refused, StoreLocked, Unreachable
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.settings import EngineSettings, GivenSettings, Settings
from durable_actors.store.folder import is_store, require_store
from durable_broker import addresses

T = TypeVar("T")

#: How long an engine may be silent before a command does without it. A stuck step silences it.
PATIENCE = (Settings.step_limit or 0) + 5
#: How long another command may have the store, and an engine that has gone may take to be back.
_MOMENT = 3.0

_WITHOUT_APP_OPTION = frozenset(
    {"run", "start", "schedule create", "serve", "worker", "check"}
    | {"key add", "key list", "key revoke", "compact", "actor ask", "actor tell"}
)


@dataclass(frozen=True)
class Place:
    store: str
    address: str | None = None
    key_file: str | None = None
    #: The options that named it, which a suggested command must repeat.
    typed: tuple[str, ...] = ()
    #: Those of `--app`.
    settings: GivenSettings = field(default_factory=GivenSettings)
    typed_app: str | None = None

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
    def target(self) -> links.PathOrAddress:
        """What a `Worker` or `Client` takes."""
        if self.address is not None:
            return self.address
        # As a Path, a folder such as "db:1" is no address. An empty name must not become ".".
        return Path(self.store).expanduser().absolute() if self.store.strip() else self.store

    def running(self, codec: Codec | None = None) -> Client | None:
        """A client of the engine, or None if no engine answers at the store."""
        codec = codec or self.settings.get("codec")
        if self.address is not None:
            return Client(self.address, self.key_file, timeout=PATIENCE, codec=codec)
        deadline = time.monotonic() + PATIENCE
        while self.store.strip() and _is_listening(links.socket_of(self.store)):
            if time.monotonic() >= deadline:
                click.echo(f"An engine runs, but has not answered for {PATIENCE:g} s.", err=True)
                break
            with contextlib.ExitStack() as undo, contextlib.suppress(Unreachable):
                client = undo.enter_context(Client(self.target, timeout=_MOMENT, codec=codec))
                # The system accepts connections for a frozen engine too, so only an answer counts.
                with contextlib.suppress(NotFound):
                    client.get("anyone there?")
                undo.pop_all()
                return client
        return None

    def reader(self) -> Client | Reader:
        """The engine if it answers, since only it knows its workers, and else the store."""
        return self.running() or Reader(
            existing_store(self.store), codec=self.settings.get("codec")
        )

    @contextlib.contextmanager
    def writer(
        self, code: Iterable[object] = (), settings: GivenSettings | None = None
    ) -> Iterator[Client | Offline]:
        """The engine if it answers, and else the store, which no engine can open meanwhile."""
        given = settings or self.settings

        def reach() -> Client | Offline:
            return self.running(given.get("codec")) or Offline(
                existing_store(self.store), code, **given
            )

        with once_unlocked(reach) as source:
            yield source

    def engine(self, code: Iterable[object], settings: EngineSettings) -> Client | Engine:
        """The running engine if there is one, and else one of our own."""
        return once_unlocked(
            lambda: self.running(settings.get("codec")) or Engine(self.store, code, **settings)
        )

    def command(self, name: str, *arguments: str) -> str:
        """A command about the same engine, to paste into a shell."""
        program = "durable-actors"
        if getattr(sys, "frozen", False):  # a bundle, which has its own name and knows its APP
            program = shlex.quote(sys.argv[0])
            arguments = () if name in ("serve", "worker", "check") else arguments
        options = self.typed
        if self.typed_app and name not in _WITHOUT_APP_OPTION:
            options += ("--app", self.typed_app)
        if any(argument.startswith("-") for argument in arguments):
            words = [*options, "--", *arguments]
        else:
            words = [*arguments, *options]
        return f"{program} {name} {shlex.join(words)}".rstrip()

    def client(self) -> Client:
        if (client := self.running()) is None:
            existing_store(self.store)
            raise Unreachable(f"no engine answers at {self}; `durable-actors serve` runs one")
        return client


def once_unlocked(attempt: Callable[[], T]) -> T:
    """Outwait a command that has the store for a moment, or an engine that opens or closes."""
    deadline = time.monotonic() + _MOMENT
    while True:
        try:
            return attempt()
        except StoreLocked:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.05)


def existing_store(store: str) -> Path:
    if not store.strip():
        raise click.UsageError("--store is empty; give the store's folder")
    folder = Path(store).expanduser()
    if not folder.exists() and (hint := suggestion(folder.name, _stores_beside(folder))):
        raise Refused(f"{folder} does not exist{hint}")
    require_store(folder.absolute())
    return folder


def _stores_beside(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.parent.iterdir() if is_store(path)]
    except OSError:
        return []


def _is_listening(address: str) -> bool:
    """A killed engine leaves its socket's file, at which a client would wait for the next one."""
    try:
        with addresses.endpoint(address) as endpoint, socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(endpoint.removeprefix("ipc://"))
    except OSError:
        return False
    return True
