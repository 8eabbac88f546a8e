"""A value that the codec will not encode fails alone, and never reaches the store."""

import pytest

from durable_actors import Blocked, Codec, CodecFailed, Context, Retry, activity, workflow
from durable_actors.runtime.loop import intake
from tests.waiting import until

BAD = "forbidden fruit"


class Picky(Codec):
    name = "picky"

    def __init__(self):
        #: What it refuses, in a list that its copies share.
        self.refused = [BAD.encode()]

    def encode(self, data):
        if any(part in data for part in self.refused):
            raise ValueError("not that")
        return data[::-1]

    def decode(self, data):
        return data[::-1]


@activity
def fetch(is_bad: bool) -> str:
    return BAD if is_bad else "fine"


@activity
def measure(text: str) -> int:
    return len(text)


@workflow
async def flow(ctx: Context, where: str) -> int:
    if where == "result":
        return len(await fetch(True))
    if where == "argument":
        return await measure(BAD)
    if where == "progress":
        ctx.set_progress(BAD)
    if where == "signal":
        return len(await ctx.receive("text"))
    return len(BAD if where == "progress" else await fetch(False))


CODE = flow, fetch, measure


@pytest.mark.parametrize("where", ["result", "argument", "progress"])
def test_it_blocks_only_its_instance(open_engine, store, where):
    codec = Picky()
    bad, good = open_engine(*CODE, codec=codec).start_many([flow(where), flow("nowhere")])
    assert good.result() == 4
    with pytest.raises(Blocked, match="the codec failed: not that"):
        bad.result()
    engine = open_engine(*CODE, codec=codec)
    assert engine.start(flow("nowhere")).result() == 4
    assert BAD.encode() not in (store / "data.mdb").read_bytes()
    codec.refused.clear()
    engine.get(bad.id).resume()
    assert engine.get(bad.id).result() == len(BAD)


def test_a_call_whose_stored_arguments_it_now_refuses_stops_nothing(open_engine):
    codec, attempts = Picky(), []

    @activity(retry=Retry(attempts=None, first_delay=0.01, max_delay=0.01))
    def charge(text: str) -> None:
        attempts.append(bool(codec.refused))
        if sum(attempts) < 3:
            raise ConnectionError

    @workflow
    async def pay(ctx: Context) -> None:
        await charge(BAD)

    codec.refused.clear()
    handle = open_engine(pay, charge, codec=codec).start(pay())
    until(lambda: len(attempts) > 1)
    codec.refused.append(BAD.encode())
    assert handle.result(20) is None


def test_a_request_that_brings_it_is_refused(open_engine):
    engine = open_engine(*CODE, codec=Picky())
    with pytest.raises(CodecFailed, match="not that"):
        engine.start(flow(BAD))
    handle = engine.start(flow("signal"))
    with pytest.raises(CodecFailed, match="not that"):
        handle.send("text", BAD)
    handle.send("text", "good")
    assert handle.result() == 4
    assert len(list(engine.instances())) == 1


def test_work_rests_while_the_codec_refuses_everything(open_engine, monkeypatch, caplog):
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.005)
    codec, runs = Picky(), []

    @activity(name="fetch")
    def breaking(is_bad: bool) -> str:
        runs.append(is_bad)
        codec.refused.append(b"")
        return "once"

    @workflow
    async def once(ctx: Context) -> str:
        return await breaking(False)

    handle = open_engine(once, breaking, codec=codec).start(once())
    until(lambda: "work rests until the codec can encode again" in caplog.text)
    codec.refused.clear()
    assert (handle.result(), len(runs)) == ("once", 1)


@pytest.mark.parametrize("cache_size", [0, 10])
def test_a_refused_result_keeps_its_instance_blocked_until_one_is_accepted(open_engine, cache_size):
    codec = Picky()
    with pytest.raises(Blocked, match="not that"):
        open_engine(*CODE, codec=codec).start(flow("result"), id="a").result()
    handle = open_engine(*CODE, codec=codec, cache_size=cache_size).get("a")
    handle.send("text", "needs a replay")
    with pytest.raises(Blocked, match="not that"):
        handle.result(5)
    codec.refused.clear()
    handle.retry_now()  # as the end of the minute does
    until(lambda: handle.info().status == "completed")


def test_a_bug_whose_message_it_refuses_blocks_only_its_instance(open_engine):
    @workflow
    async def buggy(ctx: Context) -> None:
        {}[BAD]

    engine = open_engine(*CODE, buggy, codec=Picky())
    with pytest.raises(Blocked, match="the reason for this cannot be stored"):
        engine.start(buggy()).result(20)
    assert engine.start(flow("nowhere")).result(20) == 4


def test_an_instance_whose_stored_memo_it_now_refuses_goes_on(open_engine):
    @workflow
    async def noted(ctx: Context) -> None:
        ctx.set_memo(text=BAD)
        await ctx.receive("go")

    (codec := Picky()).refused.clear()
    handle = open_engine(noted, codec=codec).start(noted())
    codec.refused.append(BAD.encode())
    handle.send("go")
    assert (handle.result(20), handle.info().memo) == (None, {"text": BAD})
