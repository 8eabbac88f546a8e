"""What a history repeats is stored once, and reads back whole from anywhere."""

import os
import random

import pytest

from durable_actors import Blocked, Engine, WorkflowFailed, activity, maintenance, workflow
from durable_actors.codecs import Encrypt
from durable_actors.model import events
from durable_actors.model.payloads import deltas
from durable_actors.runtime.tables import repeats
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.store.store import Store
from tests.waiting import until


def edited(rng, value):
    for _ in range(rng.randint(1, 4)):
        at, fill = rng.randint(0, len(value)), rng.choice([rng.randbytes, bytes])
        value = value[:at] + fill(rng.choice([0, 5, 900])) + value[at + rng.choice([0, 5, 900]) :]
    return value


@pytest.mark.parametrize("size", [20_000, 300_000])
def test_a_few_edits_give_a_small_delta(size):
    rng = random.Random(size)
    for _ in range(50):
        base = rng.choice([rng.randbytes(size), b"ab" * (size // 2)])
        patch = deltas.diff(base, value := edited(rng, base))
        assert deltas.patched(base, patch) == value
        assert len(patch) < 8_000
    assert deltas.diff(base, rng.randbytes(size)) is None


@pytest.mark.parametrize("seed", range(4))
def test_every_entry_reads_back_through_failed_commits_and_restarts(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(repeats, "_LONGEST_CHAIN", 20)
    monkeypatch.setattr(repeats, "_MEMORY_BYTES", 30_000)
    rng, store = random.Random(seed), Store(tmp_path)
    tables, stored = WritableTables(store), []
    lines = [b"a" + rng.randbytes(20_000) for _ in range(2)]
    for _ in range(150):
        which = rng.randrange(2)
        lines[which] = edited(rng, lines[which])
        values = rng.choices([*lines, b"small", repeats.PREFIX + b"forged"], k=2)
        entry = events.Entry(2, 0.0, 0.0, [events.CallCompleted(1, value) for value in values])
        tables.append(1, 1, len(stored), entry)
        if rng.random() < 0.1:
            store.rollback()
            continue
        store.commit()
        stored.append(entry)
        if rng.random() < 0.1:
            store.fold()
            tables = WritableTables(store)
    for start in (0, 1, 77, len(stored) - 1):
        assert list(tables.history(1, 1, start)) == stored[start:]
    whole = sum(len(event.value) for entry in stored for event in entry.events)
    assert sum(map(len, store.entries(b"h" + (1).to_bytes(8) * 2))) < whole / 3
    store.close()


def test_entries_of_format_1_that_a_redrive_copies_read_back(tmp_path):
    store, value = Store(tmp_path), b"a" + os.urandom(4_000)
    tables = WritableTables(store)
    entries = [events.Entry(v, 0.0, 0.0, [events.CallCompleted(1, value)]) for v in (1, 1, 2, 2)]
    for index, entry in enumerate(entries):
        tables.append(1, 2, index, entry)
    store.commit()
    assert list(tables.history(1, 2)) == entries
    store.close()


@pytest.mark.parametrize(("conversations", "tools"), [(1, 12), (6, 0)])
def test_other_large_values_do_not_crowd_a_conversation_out(tmp_path, conversations, tools):
    rng, store = random.Random(1), Store(tmp_path)
    tables = WritableTables(store)
    texts = [b"a" + rng.randbytes(4_000) for _ in range(conversations)]
    for turn in range(60):
        texts = [text + rng.randbytes(1_000) for text in texts]
        values = [*texts, *(b"a" + rng.randbytes(2_500) for _ in range(tools))]
        entry = events.Entry(2, 0.0, 0.0, [events.CallCompleted(1, value) for value in values])
        tables.append(1, 1, turn, entry)
    store.commit()
    stored = sum(map(len, store.entries(b"h" + (1).to_bytes(8) * 2)))
    store.close()
    assert stored < 1.1 * (sum(map(len, texts)) + 60 * tools * 2_500)


def test_a_conversation_whose_last_turn_has_always_left_the_memory_stays_small(tmp_path):
    rng, store, text = random.Random(1), Store(tmp_path), b"a"
    for turn in range(400):
        text += rng.randbytes(200)
        entry = events.Entry(2, 0.0, 0.0, [events.CallCompleted(1, text)])
        WritableTables(store).append(1, 1, turn, entry)
        store.commit()
    stored = sum(map(len, store.entries(b"h" + (1).to_bytes(8) * 2)))
    store.close()
    assert stored < 7 * len(text)


@activity
def answer(history: list[dict]) -> dict:
    return {"role": "assistant", "text": os.urandom(500).hex()}


@workflow
async def chat(ctx, turns: int):
    history = []
    for _ in range(turns):
        history.append(await answer(history))
    await ctx.receive("end")
    return history


@pytest.mark.parametrize("codec", [None, Encrypt({"a": bytes(32)}, current="a")])
def test_a_conversation_takes_little_more_room_than_its_text(tmp_path, codec):
    with Engine(tmp_path, [chat, answer], codec=codec) as engine:
        handle = engine.start(chat(300), id="it")
        until(lambda: handle.info().calls_done == 300)
    assert maintenance.compact(tmp_path)[1] < 5 * 300 * 1000
    assert not maintenance.verify(tmp_path, codec=codec)
    with Engine(tmp_path, [chat, answer], codec=codec) as engine:
        engine.get("it").send("end")
        history = engine.get("it").result(10)
        calls = [e for e in engine.get("it").history() if e.kind == "activity_scheduled"]
    assert calls[-1].arguments == ([history[:-1]], {})


@pytest.mark.parametrize("kept", ["old", "new"])
def test_a_delta_outlives_a_redrive_for_which_a_key_is_missing(tmp_path, kept):
    keys, padding, is_up = {"old": bytes(32), "new": bytes(range(32))}, os.urandom(4000).hex(), []

    @activity
    def balance(number: int) -> str:
        assert number or is_up
        return f"{number} {padding}"

    @workflow
    async def flow(ctx):
        first = await balance(1)
        await ctx.receive("go")
        return [text[0] for text in (first, await balance(2), await balance(3), await balance(0))]

    def opened(current, *others):
        codec = Encrypt({name: keys[name] for name in (current, *others)}, current=current)
        return Engine(tmp_path, [flow, balance], codec=codec)

    with opened("old") as engine:
        handle = engine.start(flow(), id="it")
        until(lambda: handle.info().calls_done)
    with opened("new", "old") as engine, pytest.raises(WorkflowFailed):
        engine.start(flow(), id="it", signal=("go", None)).result(10)
    is_up.append(True)
    with opened(kept) as engine:
        engine.get("it").redrive()
        with pytest.raises(Blocked):
            engine.get("it").result(10)
    with opened("new", "old") as engine:
        until(lambda: engine.get("it").info().status != "blocked")
        engine.get("it").retry_now()
        assert engine.get("it").result(10) == ["1", "2", "3", "0"]
    assert padding[:100].encode() not in (tmp_path / "data.mdb").read_bytes()


@pytest.mark.parametrize(("count", "share"), [(9, 0.1), (30, 0.1), (40, 0.4)])
def test_many_values_that_grow_side_by_side_lose_their_saving_only_by_degrees(
    tmp_path, count, share
):
    rng, store = random.Random(count), Store(tmp_path)
    tables, stored = WritableTables(store), []
    lines = [b"a" + rng.randbytes(5_000) for _ in range(count)]
    for turn in range(20 * count):
        lines[turn % count] += rng.randbytes(100)
        stored.append(events.Entry(2, 0.0, 0.0, [events.CallCompleted(1, lines[turn % count])]))
        tables.append(1, 1, turn, stored[-1])
    store.commit()
    assert list(tables.history(1, 1)) == stored
    assert sum(map(len, store.entries(b"h" + (1).to_bytes(8) * 2))) < share * 20 * sum(
        map(len, lines)
    )
    store.close()
