"""A blob goes as soon as it is known to be unused, and no sooner."""

import itertools
import multiprocessing
import os
import signal
import threading

import pytest

from durable_actors import (
    AlreadyExists,
    Client,
    CodecFailed,
    Context,
    Engine,
    Refused,
    Retry,
    StoreFull,
    Worker,
    activity,
    current_activity,
    workflow,
)
from durable_actors.codecs import Offload
from durable_actors.model.payloads import outages
from durable_actors.model.payloads.threads import BlobThreads
from durable_actors.runtime.loop import intake
from durable_actors.store import blobs as blob_files
from durable_actors.store import folder
from durable_actors.store.store import Store
from durable_broker import Keyring
from tests.codecs.sample import BIG, again, files
from tests.waiting import until, waiting_on

ENTERED, GATE = threading.Event(), threading.Event()


class Counted(Offload):
    def __init__(self, location):
        super().__init__(location, threshold=1000)
        self.made = []

    def put(self, data):
        self.made.append(super().put(data))
        return self.made[-1]


@pytest.fixture
def codec(blobs):
    ENTERED.clear()
    GATE.clear()
    yield Counted(blobs)
    GATE.set()


@activity(retry=Retry(attempts=3, first_delay=0))
def stubborn(text: str) -> str:
    context = current_activity()
    context.heartbeat(text + str(context.attempt))
    if not context.last_attempt:
        raise ValueError(text)
    return text


@activity
def late() -> str:
    ENTERED.set()
    assert GATE.wait(20)
    return BIG


@activity
def pair(first: str, second: str) -> None: ...


@workflow
async def forever(ctx: Context, left: int) -> None:
    if not left:
        await ctx.receive("never")
    ctx.set_progress(await stubborn(BIG))
    await ctx.continue_as_new(forever(left - 1))


@workflow
async def wait_for(ctx: Context, abandon: bool = False) -> str:
    return await ctx.call(late(), **({"on_parent_close": "abandon"} if abandon else {}))


@workflow
async def leave_behind(ctx: Context, left: int) -> None:
    if left == 3:
        ctx.call(pair(BIG, ""), on_parent_close="abandon", queue="elsewhere")
    await (ctx.continue_as_new(leave_behind(left - 1)) if left else ctx.receive("never"))


@workflow
async def both(ctx: Context) -> None:
    await ctx.gather(pair(BIG, "a"), pair(BIG, "b"))


CODE = stubborn, late, pair, forever, wait_for, leave_behind, both, again


def all_go(codec, blobs, made=1):
    return until(lambda: len(codec.made) >= made and not files(blobs))


def test_an_instance_that_continues_for_ever_keeps_no_old_blobs(open_engine, codec, blobs):
    waiting_on(open_engine(*CODE, codec=codec, keep_runs=1).start(forever(5)), "signal")
    assert all_go(codec, blobs, made=10)


def test_an_abandoned_call_keeps_its_arguments_until_it_ends(open_engine, codec, blobs, store):
    waiting_on(open_engine(*CODE, codec=codec, keep_runs=1).start(leave_behind(3)), "signal")
    open_engine(*CODE, codec=codec)
    assert len(files(blobs)) == 1
    with Worker(store, CODE, codec=codec, queues=["elsewhere"]):
        assert all_go(codec, blobs)


@pytest.mark.parametrize("abandon", [False, True])
def test_the_result_of_a_call_that_nobody_awaits_goes(open_engine, codec, blobs, abandon):
    handle = open_engine(*CODE, codec=codec).start(wait_for(abandon))
    assert ENTERED.wait(20)
    handle.cancel() if abandon else handle.terminate()
    until(lambda: not handle.info().status.is_open)
    GATE.set()
    assert all_go(codec, blobs)


def test_the_result_of_an_attempt_that_was_taken_away_goes(open_engine, codec, blobs):
    engine = open_engine(*CODE, codec=codec)
    engine.start(wait_for())
    assert ENTERED.wait(20)
    executor = engine._parts._runner._executor
    [attempt] = executor.held.values()
    executor.revoke(attempt.task_id)
    GATE.set()
    assert all_go(codec, blobs)


def test_a_result_whose_task_was_revoked_meanwhile_goes(open_engine, codec, blobs, store):
    engine = open_engine(*CODE, codec=codec, threads=0)
    with Worker(store, CODE, codec=codec) as worker:
        engine.start(wait_for(), id="a")
        assert ENTERED.wait(20)
        engine.close()
        GATE.set()
        until(lambda: codec.made and not worker.status().tasks)
        # Its hello will now pass for that of a worker whose lease has run out.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("durable_broker.dispatcher.Dispatcher._claim", lambda *claim: False)
            handle = open_engine(*CODE, codec=codec, threads=0).get("a")
            assert handle.result(20) == BIG
        until(lambda: not (blobs / codec.made[0]).exists())
        assert len(files(blobs)) == 2


@pytest.mark.parametrize("whose", ["step", "result", "request"])
def test_a_failed_commit_leaves_no_blob_and_loses_none(
    open_engine, codec, blobs, monkeypatch, whose
):
    commit, failures = Store.commit, [StoreFull("no room")]

    def fail_once(store, *arguments):
        if failures and codec.made and store._pending.rows.get(b"a"):
            store.rollback()
            raise failures.pop()
        return commit(store, *arguments)

    monkeypatch.setattr(Store, "commit", fail_once)
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.05)
    engine = open_engine(*CODE, codec=codec)
    GATE.set()
    if whose == "request":
        with pytest.raises(StoreFull):
            engine.start(again(BIG, 0))
    else:
        handle = engine.start(both() if whose == "step" else wait_for())
        assert handle.result(20) in (None, BIG)
        handle.purge()
    assert all_go(codec, blobs)
    assert not failures


@pytest.mark.parametrize("whose", ["step", "request"])
def test_the_first_blob_goes_if_the_second_cannot_be_put(
    open_engine, codec, blobs, monkeypatch, whose
):
    put = Offload.put

    def only_once(self, data):
        if codec.made:
            raise ValueError("no more")
        return put(self, data)

    monkeypatch.setattr(Offload, "put", only_once)
    engine = open_engine(*CODE, codec=codec)
    if whose == "step":
        engine.start(both())
    else:
        with pytest.raises(CodecFailed, match="no more"):
            engine.start_many([again(BIG, 0), again(BIG, 0)])
    assert all_go(codec, blobs)


def test_a_client_whose_requests_are_refused_piles_up_no_blobs(open_engine, codec, blobs, store):
    open_engine(*CODE, codec=codec).start(again("small", 0), id="taken")
    with Client(store, codec=codec) as client:
        for count in itertools.count():
            with pytest.raises(AlreadyExists):
                client.start(again(BIG, 0), id="taken")
            if not (blobs / codec.made[0]).exists():
                break
            assert count < 500
    assert all_go(codec, blobs)


@pytest.mark.no_audit
def test_what_a_full_store_refuses_leaves_no_blob_and_costs_no_commit(open_engine, codec, blobs):
    engine = open_engine(*CODE, codec=codec, max_size=2 * 2**20, threads=0)
    with pytest.raises(StoreFull):
        while True:
            engine.start_many([again("small", 0) for _ in range(10)])
    until(lambda: not engine.status().instances["running"])
    store = engine._parts.driver.loop.services.tables.store
    last = store._head.last
    for _ in range(5):
        with pytest.raises(StoreFull):
            engine.start_many([again(BIG, 0) for _ in range(20)])
    assert all_go(codec, blobs)
    assert store._head.last == last


def test_a_put_that_ends_as_the_engine_closes_leaves_no_blob(
    open_engine, codec, blobs, monkeypatch
):
    put, wait = Counted.put, BlobThreads.wait_for_running
    monkeypatch.setattr(
        Counted, "put", lambda *given: ENTERED.set() or (GATE.wait(20) and put(*given))
    )
    monkeypatch.setattr(
        BlobThreads, "wait_for_running", lambda pool, _: GATE.set() or wait(pool, 20)
    )
    (engine := open_engine(*CODE, codec=codec)).start(both())
    assert ENTERED.wait(20)
    engine.close()
    assert all_go(codec, blobs, made=2)


def test_a_deletion_that_fails_is_tried_again(open_engine, codec, blobs, monkeypatch):
    monkeypatch.setattr(outages, "LONGEST_DELAY", 0.01)
    delete, failures = Offload.delete, [ConnectionError("it is down")] * 5

    def flaky(codec, reference):
        if failures:
            raise failures.pop()
        delete(codec, reference)

    monkeypatch.setattr(Offload, "delete", flaky)
    handle = open_engine(*CODE, codec=codec).start(again(BIG, 0))
    handle.result()
    handle.purge()
    assert all_go(codec, blobs)


class Fatal(Offload):
    def put(self, data):
        reference = super().put(data)
        if b"kill" in data:
            os.kill(os.getpid(), signal.SIGKILL)
        return reference


def crash(store, blobs):
    with Engine(store, CODE, codec=Fatal(blobs, 1000)) as engine:
        engine.start(again(BIG, 0), id="kept").result()
        engine.start(again(BIG + "kill", 0))


def test_what_a_killed_engine_left_goes_at_the_next_start(store, blobs, codec, monkeypatch):
    process = multiprocessing.get_context("spawn").Process(target=crash, args=(store, blobs))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    [left] = [path for path in files(blobs) if b"kill" in path.read_bytes()]
    owner = left.name[: blob_files.OWNER_LENGTH]
    # Two engines may draw the same mark, and then the daily look has to find the blob.
    maker = owner + blob_files.ENGINE_MARK + ("000" if left.name[17:20] != "000" else "001")
    monkeypatch.setattr(blob_files, "new_maker", lambda owner: maker)
    for name in (blob_files.new_name(b"", owner), blob_files.new_name(b"", maker)):
        (blobs / name).touch()  # a worker's and this engine's, both on their way
    kept = set(files(blobs)) - {left}
    with Engine(store, CODE, codec=codec) as engine:
        until(lambda: not left.exists())
        assert engine.get("kept").result() == BIG
    assert set(files(blobs)) == kept


def test_a_request_that_its_role_may_not_make_leaves_no_blob(open_engine, codec, blobs, store):
    engine = open_engine(*CODE, codec=codec, listen="tcp://127.0.0.1:0")
    key = store.parent / "reader.key"
    Keyring(store / folder.KEYRING).add("reader", "reader", key)
    with Client(engine.address, key_file=key, codec=codec) as client:
        with pytest.raises(Refused, match="may not do this"):
            client.start(again(BIG, 0))
        assert until(lambda: list(client.instances()) == [] and not files(blobs))
    assert codec.made


def test_replacing_a_schedule_repairs_it_when_its_blob_is_lost(open_engine, codec, blobs):
    schedules = (engine := open_engine(*CODE, codec=codec)).schedules
    schedules.create("daily", again(BIG, 0), every=86_400)
    (blobs / codec.made[0]).unlink()
    schedules.create("daily", again(BIG, 0), every=86_400, replace=True)
    handle = engine.get(schedules.trigger("daily").instance_id)
    assert until(lambda: handle.info().closed or handle.info().waiting_on)
    assert handle.info().status != "blocked"
