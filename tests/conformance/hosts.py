"""The two places where a workflow can run, behind the one face that the scenarios use."""

import asyncio
import contextlib
import shutil
import subprocess
import uuid

from benchmarks.peers.servers import free_ports, search_path, server
from durable_actors import AsyncEngine, Client, Engine
from tests.waiting import until

#: Long enough for Temporal to give up on a killed worker, which takes it 10 s and more.
PATIENCE = 40


class Host:
    def __init__(self):
        self.name = uuid.uuid4().hex[:12]
        self.engine = None

    def id(self, name):
        """One server holds the instances of all tests, so they cannot share ids."""
        return f"{name}-{self.name}"

    def open(self, *code, **settings):
        """Calling it again is a restart."""
        self.close()
        self.engine = self.make(code, **settings)
        return self.engine

    def start(self, call, *code):
        return self.open(call.definition, *code).start(call)

    def run(self, call, *code):
        return self.start(call, *code).result(PATIENCE)

    def close(self):
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.close(grace=0)


class Embedded(Host):
    def __init__(self, store):
        super().__init__()
        self.store = store
        self.options = ["--store", str(store)]

    def make(self, code, **settings):
        return Engine(self.store, code, **settings)

    def make_async(self, code):
        return AsyncEngine(self.store, code)

    def client(self):
        return Client(self.store)

    def stored_bytes(self, instance_id):
        self.close()
        return b"".join(path.read_bytes() for path in self.store.rglob("*") if path.is_file())


class Temporal(Host):
    def __init__(self, address):
        # Not at the top, because the embedded half runs without the `temporal` extra.
        from durable_actors import temporal

        super().__init__()
        self.package = temporal
        self.address = address
        self.options = ["--temporal", address, "--task-queue", self.name]

    def make(self, code, **settings):
        return self.package.TemporalEngine(self.address, code, task_queue=self.name, **settings)

    def make_async(self, code):
        return self.package.AsyncTemporalEngine(self.address, code, task_queue=self.name)

    def client(self):
        return self.make(())

    def with_sdk(self, action):
        """What `action` gives for a client of Temporal's own."""
        from temporalio.client import Client

        async def act():
            return await action(await Client.connect(self.address))

        return asyncio.run(act())

    def stored_bytes(self, instance_id):
        history = self.with_sdk(lambda sdk: sdk.get_workflow_handle(instance_id).fetch_history())
        return b"".join(event.SerializeToString() for event in history.events)


@contextlib.contextmanager
def dev_server(folder, *settings):
    """Runs `temporal server start-dev` with settings like "name=value". Gives its address."""
    program = shutil.which("temporal", path=search_path())
    assert program, "there is no `temporal` program; `make test-temporal` installs one"
    port, http, metrics = map(str, free_ports(3))
    address = f"127.0.0.1:{port}"
    command = [
        *(program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port),
        *("--http-port", http, "--metrics-port", metrics),
        *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
        *(word for each in settings for word in ("--dynamic-config-value", each)),
    ]
    quiet = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}

    def is_ready():
        ask = [program, "workflow", "count", "--address", address]
        env = quiet | {"HOME": str(folder)}
        return subprocess.run(ask, env=env, capture_output=True).returncode == 0

    with server(command, str(folder), **quiet):
        until(is_ready, PATIENCE)
        yield address
