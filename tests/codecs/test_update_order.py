"""With a codec too, a request waits only for the signals that came before it."""

import threading

import pytest

from durable_actors import Context, workflow
from durable_actors.codecs import Offload
from durable_actors.runtime.turn import pacing
from tests.waiting import until

BEFORE, AFTER = 5, 40


@workflow
async def tally(ctx: Context) -> tuple[int, list[int]]:
    taken, marks = [], []

    def mark(padding: bytes) -> tuple[int, bytes]:
        marks.append(len(taken))
        return len(taken), padding[::-1]

    ctx.on_update("mark", mark)
    ctx.on_signal("value", taken.append)
    await ctx.receive("end")
    return len(taken), marks


@pytest.mark.parametrize("signal_bytes", [1, 1_000])
@pytest.mark.parametrize("update_bytes", [1, 1_000])
def test_an_update_goes_ahead_of_later_signals(
    open_engine, tmp_path, monkeypatch, signal_bytes, update_bytes
):
    monkeypatch.setattr(pacing, "LEAST_STEPS", 1)
    monkeypatch.setattr(pacing, "MOST_STEPS", 1)
    codec, padding = Offload(tmp_path / "blobs", threshold=200), b"ab" * update_bytes
    engine = open_engine(tally, codec=codec)
    handle, cache = engine.start(tally(), id="a"), engine._parts.driver.loop.cache
    handle.update("mark", b"")

    # It takes no signal until the update has its place, and the later signals have come too.
    is_stalled, may_catch_up, answers = [True], pacing.Pacing.may_catch_up, []
    monkeypatch.setattr(
        pacing.Pacing, "may_catch_up", lambda *given: not is_stalled and may_catch_up(*given)
    )
    handle.send_many("value", [bytes([n]) * signal_bytes for n in range(BEFORE)])
    asking = threading.Thread(target=lambda: answers.append(handle.update("mark", padding)))
    asking.start()
    until(lambda: any(actor.places for actor in list(cache.live.values())))
    handle.send_many("value", [bytes([n]) * signal_bytes for n in range(AFTER)])
    is_stalled.clear()
    asking.join(20)

    ((place, echo),) = answers
    assert BEFORE <= place <= BEFORE + 2
    assert echo == padding[::-1]
    handle = open_engine(tally, codec=codec).get("a")
    handle.send("end")
    assert list(handle.result(20)) == [BEFORE + AFTER, [0, place]]
