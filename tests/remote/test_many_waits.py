"""A client may have any number of open waits, of which the engine keeps a bounded number."""

import asyncio

import pytest

from durable_actors import AsyncClient, workflow
from durable_actors.hosts.service import RequestService
from durable_broker import Connection, Keyring
from tests.waiting import until

KEPT = 50


@workflow
async def gate(ctx) -> str:
    return await ctx.receive("open")


@workflow
def echo(ctx, text: str) -> str:
    return text


@pytest.fixture
def engine(site, monkeypatch):
    monkeypatch.setattr("durable_actors.hosts.service.MAX_WAITS", KEPT)
    monkeypatch.setattr("durable_broker.broker.MAX_OPEN_REQUESTS", 2 * KEPT)
    return site.open(gate, echo)


@pytest.fixture
def kept(monkeypatch):
    """Counts the waits that the engine keeps."""
    services, on_request = set(), RequestService.on_request

    def spy(service, *request):
        services.add(service)
        on_request(service, *request)

    def count():
        [service] = services
        return sum(map(len, list(service._loop.services.pending.by_number.values())))

    monkeypatch.setattr(RequestService, "on_request", spy)
    return count


def with_waits(site, kept, count, then):
    async def main():
        async with AsyncClient(site.place) as client, asyncio.timeout(20):
            handle = await client.start(gate())
            waits = [asyncio.create_task(handle.result()) for _ in range(count)]
            await asyncio.to_thread(until, lambda: kept() == KEPT)
            await then(client, handle, waits)

    asyncio.run(main())


@pytest.mark.parametrize("count", [KEPT, 6 * KEPT])
def test_open_waits_hold_up_no_other_call_and_all_get_their_answer(site, engine, kept, count):
    async def then(client, handle, waits):
        assert await (await client.start(echo("other"))).result() == "other"
        await handle.send("open", "sesame")
        assert await asyncio.gather(*waits) == ["sesame"] * count

    with_waits(site, kept, count, then)


def test_cancelled_waits_are_forgotten_on_both_sides(site, engine, kept):
    async def then(client, handle, waits):
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
        await asyncio.to_thread(until, lambda: not (client._remote._requester._open or kept()))
        assert not client._remote._waits
        await handle.terminate()

    with_waits(site, kept, 6 * KEPT, then)


def test_the_clients_of_one_key_share_the_waits_that_are_kept(
    open_engine, store, kept, monkeypatch
):
    monkeypatch.setattr("durable_actors.hosts.service.MAX_WAITS", KEPT)
    engine = open_engine(gate, listen="tcp://127.0.0.1:0")
    key_file = store.with_name("shared.key")
    Keyring(store / "keys.json").add("shared", "operator", key_file)
    handle, put_off, original = engine.start(gate()), [], Connection.put_off
    monkeypatch.setattr(Connection, "put_off", lambda *call: put_off.append(original(*call)))

    async def wait():
        async with AsyncClient(engine.address, key_file=key_file) as client:
            remote = await client.get(handle.id)
            return await asyncio.gather(*(remote.result() for _ in range(KEPT)))

    async def main():
        clients = asyncio.gather(wait(), wait(), wait())
        await asyncio.to_thread(until, lambda: len(put_off) >= 2 * KEPT and kept() == KEPT)
        await asyncio.to_thread(handle.send, "open", "sesame")
        assert await asyncio.wait_for(clients, 20) == [["sesame"] * KEPT] * 3

    asyncio.run(main())
