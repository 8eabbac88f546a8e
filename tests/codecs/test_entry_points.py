import asyncio
import subprocess
import sys

import pytest

from durable_actors import (
    AsyncEngine,
    Client,
    Engine,
    Refused,
    Worker,
)
from durable_actors.codecs import Offload
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from durable_actors.temporal import limits
from durable_actors.testing import VirtualEngine
from tests.codecs.sample import (
    BIG,
    CODE,
    child,
    echo,
    files,
    go,
    relay,
)
from tests.waiting import waiting_on


def test_remote_workers_and_clients_need_the_codec(store, codec):
    with Engine(store, CODE, codec=codec, threads=0):
        with Client(store) as client, pytest.raises(Refused, match="encrypt\\+offload"):
            client.start(child("x"))
        with Worker(store, CODE) as worker, pytest.raises(Refused, match="codec"):
            worker.run()
        with Worker(store, CODE, codec=codec), Client(store, codec=codec) as client:
            handles = client.start_many([child(BIG), child("x"), child(BIG)])
            assert [handle.result() for handle in handles] == [BIG + "!", "x!", BIG + "!"]


def test_a_store_refuses_writers_without_its_codec(store, codec):
    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
    for opening in (Engine, Offline):
        with pytest.raises(Refused, match="codec"):
            opening(store, CODE)
    command = [sys.executable, "-m", "durable_actors", "cancel", "a", "--store", str(store)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "codec" in done.stderr
    with Offline(store, codec=codec) as offline:
        offline.get("a").send(go, BIG)
    with Engine(store, CODE, codec=codec) as engine:
        engine.get("a").result()
    with Reader(store) as reader:
        assert reader.get("a").info().status == "completed"
        with pytest.raises(Refused, match="codec"):
            reader.get("a").result()
    with Reader(store, codec=codec) as reader:
        assert reader.get("a").result() == BIG + "!" + BIG


def test_temporal_refuses_a_codec_by_name(codec):
    with pytest.raises(Refused, match="the setting codec"):
        limits.check_settings({"codec": codec})


def test_an_async_engine_takes_a_codec(store):
    async def main():
        async with AsyncEngine(store, CODE, codec=Offload("memory://async", 1000)) as engine:
            return await (await engine.start(child(BIG))).result()

    assert asyncio.run(main()) == BIG + "!"


def test_a_virtual_engine_takes_a_codec(blobs, codec):
    with VirtualEngine(CODE, codec=codec) as engine:
        handle = engine.start(relay(BIG))
        engine.restart()
        handle.send(go, BIG)
        assert handle.result() == BIG + "!" + BIG
        assert engine.calls(echo) == [(BIG,)]
        assert files(blobs)
