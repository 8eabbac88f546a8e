"""What has been fetched for an instance is kept while that waits for its turn."""

from itertools import cycle

from durable_actors import Engine, workflow
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.instances.transfers import Transfers
from durable_actors.runtime.turn.pacing import Pacing
from tests.waiting import until, waiting_on


@workflow
async def measure(ctx, value: bytes) -> int:
    await ctx.receive("go")
    return len(value)


def test_a_replay_that_is_postponed_after_its_fetch_ends(store, codec, monkeypatch):
    with Engine(store, [measure], codec=codec, cache_memory=0) as engine:
        waiting_on(handle := engine.start(measure(bytes(300_000))), "signal")
        turns, fetch = cycle([True, False]), Transfers._fetch
        live = engine._parts.driver.loop.cache.live

        def slow(transfers, *arguments):
            until(lambda: live[transfers._number].state is State.PAYLOAD_IO)
            return fetch(transfers, *arguments)

        monkeypatch.setattr(Transfers, "_fetch", slow)
        monkeypatch.setattr(Pacing, "may_replay", lambda pacing: next(turns))
        handle.send("go")
        assert handle.result(10) == 300_000
