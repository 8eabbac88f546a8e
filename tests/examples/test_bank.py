import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import ActorFailed
from durable_actors.testing import VirtualEngine
from examples.bank import MONTH, Account, Declined, standing_order, transfer


@pytest.fixture
def engine():
    with VirtualEngine([Account, standing_order]) as engine:
        engine.ask(Account.at("ann").deposit(100, "cash"))
        yield engine


def balances(engine, *names):
    return [engine.ask(Account.at(name).balance()) for name in names]


def statement(engine, name):
    return [entry for _, entry in engine.actor(Account.at(name)).rows("statement")]


def test_a_transfer_that_is_repeated_after_a_restart_moves_the_money_once(engine):
    for _ in range(2):
        assert engine.atomic(*transfer("ann", "bob", 30), key="invoice") == [70, 30]
        engine.restart()
    assert statement(engine, "ann") == [(100, "cash"), (-30, "to bob")]
    assert statement(engine, "bob") == [(30, "from ann")]


@pytest.mark.parametrize(
    ("payee", "cents", "why"),
    [("bob", 101, "only 100"), ("bob", -5, "positive"), ("cy", 5, "frozen")],
)
def test_a_declined_transfer_changes_neither_account(engine, payee, cents, why):
    engine.ask(Account.at("cy").freeze())
    with pytest.raises(ActorFailed, match=why) as raised:
        engine.atomic(*transfer("ann", payee, cents))
    assert raised.value.matches(Declined)
    assert balances(engine, "ann", payee) == [100, 0]
    assert statement(engine, "ann") == [(100, "cash")]


def test_a_standing_order_pays_once_a_month_while_there_is_money(engine):
    handle = engine.start(standing_order("ann", "bob", 40, months=4))
    for expected in ([60, 40], [20, 80], [20, 80]):
        assert balances(engine, "ann", "bob") == expected
        engine.restart(downtime=MONTH / 4)
        engine.advance(MONTH * 3 / 4 + 1)
    assert handle.result() == 2


def test_transfers_in_all_directions_at_once_conserve_the_money(open_engine):
    engine, names = open_engine(Account), ["ann", "bob", "cy", "di"]
    engine.tell_many([Account.at(name).deposit(100, "cash") for name in names])

    def pay(seed):
        chance = random.Random(seed)
        try:
            engine.atomic(*transfer(*chance.sample(names, 2), chance.randint(1, 150)))
        except ActorFailed as error:
            assert error.matches(Declined)
        return sum(engine.atomic(*(Account.at(name).balance() for name in names)))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(pay, range(200))) == {400}
    engine = open_engine(Account)
    statements = [statement(engine, name) for name in names]
    assert [sum(cents for cents, _ in each) for each in statements] == balances(engine, *names)
    assert sum(map(len, statements)) > 50
