import contextlib
import itertools
import socket

import pytest

from durable_actors import Client, Engine, Worker
from durable_actors.store.folder import KEYRING
from durable_actors.store.store import Store
from durable_broker import Keyring
from tests.remote.cluster import Cluster
from tests.waiting import until


class Site:
    """An engine without threads, and its workers and clients, all in the test's process."""

    def __init__(self, store, scheme, cleanup):
        self.store, self.engine, self.place, self.listen = store, None, store, None
        self._cleanup, self._numbers = cleanup, itertools.count()
        Store(store).close()
        self.keyring = Keyring(store / KEYRING)
        if scheme == "tcp":
            # Bound but not listening, this keeps the port ours while no engine has it.
            reserved = cleanup.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            self.place = self.listen = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"

    def key(self, role, name=None):
        name = name or f"{role}-{next(self._numbers)}"
        self.keyring.add(name, role, self.store.parent / name)
        return self.store.parent / name

    def open(self, *code, **settings):
        """Calling it again is a restart."""
        self.stop()
        self.engine = Engine(self.store, code, **{"threads": 0, "listen": self.listen, **settings})
        return self.engine

    def stop(self):
        if self.engine is not None:
            self.engine.close(0)

    def client(self, **settings):
        settings = {"key_file": self.key("operator"), **settings}
        return self._cleanup.enter_context(Client(self.place, **settings))

    def worker(self, *code, **settings):
        worker = Worker(self.place, code, **{"key_file": self.key("worker"), **settings})
        self._cleanup.callback(worker.close, 0)
        return worker

    def ready_worker(self, *code, **settings):
        worker = self.worker(*code, **settings)
        own = worker.status().id
        until(lambda: any(each.id == own and each.activities for each in self.engine.workers()))
        return worker


@pytest.fixture
def scheme():
    return "ipc"


@pytest.fixture
def site(store, scheme, replay_equals_live):
    with contextlib.ExitStack() as cleanup:
        site = Site(store, scheme, cleanup)
        cleanup.callback(site.stop)
        yield site


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster
