"""`instances()` on Temporal reads only as far as its caller, and keeps its order and all."""

from datetime import UTC, datetime

import pytest

from durable_actors import workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

pytestmark = pytest.mark.temporal


@workflow
async def item(ctx, is_open: bool):
    if is_open and await ctx.receive("go") == "again":
        ctx.continue_as_new(item(True))


@pytest.fixture
def engine(temporal, monkeypatch):
    monkeypatch.setattr("durable_actors.temporal.client.listing._LISTED", 4)
    return temporal.open(item)


def listed(engine, **filters):
    return [info.id for info in engine.instances(**filters)]


def settle(engine, running, completed):
    """Wait until Temporal's lists have caught up."""

    def counts():
        return [len(listed(engine, status=each)) for each in ("running", "completed")]

    until(lambda: counts() == [running, completed], PATIENCE)


def test_the_first_instance_costs_a_few_calls(engine, monkeypatch):
    from durable_actors.temporal.client.chains import Chains
    from durable_actors.temporal.client.listing import _Source

    handles = [engine.start(item(False)) for _ in range(30)]
    handles[-1].result(PATIENCE)
    handles += [engine.start(item(True)) for _ in range(10)]
    settle(engine, 10, 30)
    calls = []
    for owner, name in ((Chains, "run"), (_Source, "read")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real: calls.append(1) or real(*a))
    assert next(iter(engine.instances())).id == handles[-1].id
    assert len(calls) <= 10


def test_they_come_newest_first_whenever_they_closed_or_continued(engine):
    handles = [engine.start(item(True)) for _ in range(9)]
    middle = datetime.now(UTC)
    handles += [engine.start(item(True)) for _ in range(9)]
    for handle in handles[::-2]:
        handle.send("go")
        handle.result(PATIENCE)
    handles[0].send("go", "again")
    until(lambda: [each.run for each in engine.instances()][-1:] == [2], PATIENCE)
    settle(engine, 9, 9)
    ids = [handle.id for handle in handles[::-1]]
    assert listed(engine) == ids
    assert (listed(engine, since=middle), listed(engine, until=middle)) == (ids[:9], ids[9:])


def test_one_that_closes_or_continues_during_the_listing_comes_once(engine):
    handles = [engine.start(item(True)) for _ in range(20)]
    settle(engine, 20, 0)
    listing = iter(engine.instances())
    first = next(listing)
    for handle in (handles[0], handles[-1]):
        handle.send("go")
    handles[1].send("go", "again")
    until(lambda: handles[1].info().run == 2, PATIENCE)
    settle(engine, 18, 2)
    assert sorted(each.id for each in [first, *listing]) == sorted(each.id for each in handles)
