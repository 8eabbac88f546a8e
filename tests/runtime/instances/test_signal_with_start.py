"""A signal that comes with a start is never erased, and with a key is safe to repeat."""

import contextlib

import pytest

from durable_actors import BadValue, DurableError, InstanceClosed, Signal, workflow
from durable_actors.client import arguments
from durable_actors.hosts.offline import Offline
from durable_actors.model import requests

edit = Signal("edit", int)


@workflow
async def once(ctx, count=1):
    edits = [await ctx.receive(edit) for _ in range(count)]
    if await ctx.receive("end") == "fail":
        raise ValueError
    return edits


@workflow
def other(ctx): ...


def poke(engine, value, key=None, count=1, rule="replace"):
    return engine.start(once(count), "doc", rule, signal=("edit", value), signal_key=key)


def end(handle, how="return"):
    getattr(handle, how)() if how in ("cancel", "terminate") else handle.send("end", how)
    with contextlib.suppress(DurableError):
        return handle.result()


@pytest.mark.parametrize("how", ["return", "fail"])
@pytest.mark.parametrize("is_offline", [False, True])
def test_a_replacement_takes_over_unread_signals_and_keys(open_engine, store, how, is_offline):
    engine = open_engine(once)
    for value in ("set aside", 1, 2):
        handle = poke(engine, value, f"k{value}")
    handle.send(edit, 3, key="k3")
    end(handle, how)
    engine.close()
    with Offline(store, [once]) if is_offline else open_engine(once) as source:
        poke(source, 4, count=3)
    engine = open_engine(once)
    handle = poke(engine, 1, "k1")
    handle.send(edit, 3, key="k3")
    assert end(handle) == [2, 3, 4]
    assert (handle.info().unread_signals, handle.info().set_aside_signals) == ({}, {"edit": 1})


@pytest.mark.parametrize("why", ["cancel", "terminate", "other workflow", "no signal"])
def test_any_other_replacement_says_what_it_drops(open_engine, caplog, why):
    engine = open_engine(once, other)
    poke(engine, 1)
    end(poke(engine, 2), why if why in ("cancel", "terminate") else "return")
    signal = None if why == "no signal" else ("late", None)
    new = engine.start(
        other() if why == "other workflow" else once(), "doc", "replace", signal=signal
    )
    assert "edit" not in new.info().unread_signals
    assert not any(
        event.name == "edit" and event.kind == "signal_received" for event in new.history()
    )
    assert "is replaced, which drops 1 unread of signal 'edit'" in caplog.text


@pytest.mark.parametrize("rule", ["same", "attach", "replace"])
def test_with_a_key_it_is_safe_to_repeat_even_after_the_close(open_engine, rule):
    engine = open_engine(once)
    first, second = (poke(engine, 100, "payment", rule=rule) for _ in range(2))
    assert end(second) == [100]
    assert poke(engine, 100, "payment", rule=rule).info() == first.info()
    assert first.info().unread_signals == {}
    if rule != "replace":
        with pytest.raises(InstanceClosed):
            poke(engine, 5, "another", rule=rule)


def test_a_key_needs_a_signal(open_engine):
    with pytest.raises(BadValue, match="signal_key= is the key of the signal"):
        open_engine(once).start(once(), signal_key="k")


def test_signals_that_meet_the_close_in_one_turn_go_to_the_replacement(open_engine):
    engine = open_engine(once)
    old, answers = poke(engine, 1), []
    batch = [requests.Send(old._ref, arguments.pack_signal("end", None))]
    for value in (2, 3):
        batch.append(
            arguments.Starting([("doc", once(2))], "replace", signal=(edit, value)).request
        )
    engine._parts.driver.loop.requests.extend([(each, answers.append, None) for each in batch])
    engine.status()
    new = engine.get("doc")
    assert answers == [None, [new._ref], [new._ref]]
    assert end(new) == [2, 3]


def test_a_line_of_replacements_writes_each_key_once_and_a_purge_frees_them(open_engine, store):
    once = workflow(lambda ctx: ctx.receive("s"), name="once")
    engine = open_engine(once)

    def start(number):
        key = f"{number:0200}"
        return engine.start(once(), "x", if_exists="replace", signal=("s", number), signal_key=key)

    assert [start(number).result(10) for number in range(300)] == list(range(300))
    assert start(0).result(10) == 299
    assert (store / "data.mdb").stat().st_size < 6_000_000  # copies of the keys would take 9 MB
    start(0).purge()
    assert start(0).result(10) == 0
