"""`send_many` sends a signal for each value: in order, and all or none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import BadValue, InstanceClosed, Refused, Signal, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import kinds, until, waiting_on

item = Signal("item", int)


@workflow
async def collector(ctx) -> list[int]:
    """Takes items up to a negative one."""
    taken = []
    while (value := await ctx.receive(item)) >= 0:
        taken.append(value)
    return taken


def finish(handle):
    handle.send(item, -1)
    return handle.result(PATIENCE)


def test_they_keep_their_order_among_single_signals_and_through_a_restart(host):
    handle = host.start(collector())
    handle.send(item, 0)
    handle.send_many(item, range(1, 20))
    handle.send_many(item, [])
    handle.send(item, 20)
    waiting_on(handle, "signal")
    handle = host.open(collector).get(handle.id)
    handle.send_many(item, (each for each in (21, 22)))
    assert finish(handle) == list(range(23))
    assert kinds(handle).count("signal_received") == 24


def test_no_other_signal_comes_between_them(host):
    handle = host.start(collector())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: handle.send_many(item, range(n, n + 10)), range(0, 80, 10)))
    taken = finish(handle)
    batches = sorted(taken[n : n + 10] for n in range(0, 80, 10))
    assert batches == [list(range(n, n + 10)) for n in range(0, 80, 10)]


def test_a_repeated_key_ignores_them_all_even_after_the_close(host):
    handle = host.start(collector())
    handle.send_many(item, [1, 2], key="k")
    handle.send_many(item, [3, 4, 5], key="k")
    handle.send(item, 6, key="k")
    assert finish(handle) == [1, 2]
    handle.send_many(item, [1, 2], key="k")
    with pytest.raises(InstanceClosed):
        handle.send_many(item, [1, 2], key="other")


def test_none_is_sent_if_one_is_refused_and_the_key_stays_free(host):
    handle = host.open(collector, max_value_size=1_000).start(collector())
    with pytest.raises(BadValue, match="value 1 of"):
        handle.send_many(item, [1, "two"], key="k")
    with pytest.raises(BadValue, match="max_value_size"):
        handle.send_many("item", [1, bytes(2_000)], key="k")
    with pytest.raises(Refused, match="100,000"):
        handle.send_many(item, range(100_001), key="k")
    handle.send_many(item, [3], key="k")
    assert finish(handle) == [3]


def test_those_that_are_left_go_to_a_replacement(host):
    engine, name = host.open(collector), host.id("collector")
    handle = engine.start(collector(), id=name)
    handle.send_many(item, [1], key="k")
    handle.send_many(item, [7, 8], key="k")
    handle.send_many(item, [2, -1, 3, 4, 5])
    assert handle.result(PATIENCE) == [1, 2]
    successor = engine.start(collector(), id=name, if_exists="replace", signal=(item, 6))
    assert finish(successor) == [3, 4, 5, 6]


@pytest.mark.temporal
def test_more_than_one_of_temporals_signals_holds_is_refused_whole(temporal):
    handle = temporal.start(collector())
    with pytest.raises(BadValue, match="send fewer at a time"):
        handle.send_many("item", [bytes(700_000)] * 3)
    assert "signal_received" not in kinds(handle)


@pytest.mark.temporal
def test_signals_that_wait_unread_take_few_of_temporals_events(temporal):
    handle = temporal.start(collector())
    handle.send_many("other", range(60_000))
    until(lambda: handle.info().unread_signals == {"other": 60_000}, PATIENCE)
    handle = temporal.open(collector).get(handle.id)
    assert finish(handle) == []
    found = temporal.with_sdk(lambda sdk: sdk.get_workflow_handle(handle.id).describe())
    assert found.history_length < 200
