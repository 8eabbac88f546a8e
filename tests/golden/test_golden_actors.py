"""A store with actors, locks, a backlog and a value in pieces opens, and its work finishes."""

from contextlib import closing
from pathlib import Path

import pytest

from durable_actors import maintenance
from durable_actors.hosts.reader import Reader
from durable_actors.store.pieces import manifests
from durable_actors.store.snapshot import Snapshot
from tests.golden import flows
from tests.golden.actor_flows import CODE, LARGE, Account
from tests.golden.write import WRITTEN_AT, clock_at, unpack
from tests.waiting import until

ARCHIVES = sorted(Path(__file__).parent.glob("format-?-actors.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name, autouse=True)
def golden(request, store):
    unpack(request.param, store)


def test_it_is_sound_and_can_be_read_without_its_code(store):
    assert maintenance.verify(store) == []
    with closing(Snapshot(store)) as snapshot:
        cursor = snapshot._reader().cursor(snapshot._data)
        assert cursor.first() and manifests.is_piece(cursor.key())
    with Reader(store) as reader:
        held = {
            each.id: (each.inbox, len(each.failed), list(each.alarms), each.running, each.locked_by)
            for each in reader.actors("Account")
        }
        assert reader.get("tally").info().unread_signals == {"part": 49}
    assert held == {
        "ann": (1, 0, ["interest"], "pay", None),
        "bob": (0, 1, [], None, None),
        "cat": (0, 0, [], None, "holder"),
        "dan": (1, 0, [], None, "holder"),
        "eve": (0, 1, [], None, None),
    }


def test_every_message_takes_effect_once(open_engine):
    with clock_at(WRITTEN_AT + 2 * flows.DAY):
        engine = open_engine(*CODE, flows.Outside(is_up=True))
    ann, bob, eve = (engine.actor(Account.at(name)) for name in ("ann", "bob", "eve"))
    for id in ("holder", "waiter", "tally", ann.info().instance_id):
        engine.get(id).send("go")
    assert engine.ask(Account.at("ann").deposit(100), key="once") == 100
    assert engine.get("tally").result() == 50 + len(LARGE)
    assert [engine.get(id).result() for id in ("holder", "waiter")] == [7, 9]
    until(lambda: bob.info().state["balance"] == 10)
    assert (bob.redrive(), eve.redrive()) == (1, 1)

    def balances():
        return [each.state["balance"] for each in engine.actors(Account)]

    until(lambda: balances() == [66, 9, 9, 10, 2])
    assert list(ann.rows("orders")) == [(("bolt", 2), flows.Order("bolt", 2))]
    assert ann.info().state["last"] == flows.Order("bolt", 2)
    assert next(ann.stream("balances")) == 100
