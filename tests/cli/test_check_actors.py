"""`check`, on a store that has actors."""

import gc
import runpy
import tracemalloc

import pytest

from durable_actors import Actor, Client, Engine, method
from durable_actors.cli.actor_check import MOST_NAMED, ActorCheck, Findings
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.workflow.registry import Registry
from tests.runtime.actors.test_actor_upkeep import spoil_word
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.slow

OLD = """
import time
from durable_actors import Actor, Table, activity, method

@activity
def wire(cents: int) -> None: ...

class Till(Actor):
    cents: int = 0
    sales: Table[int, int]

    @method
    def sell(self, ctx, price: int) -> None:
        self.cents += price
        self.sales.update({len(self.sales) + n: price for n in range(300)})

    @method
    def remind(self, ctx) -> None:
        ctx.set_alarm("own", self.sell(1), 3600)
        ctx.set_alarm("other", Bell.at("door").ring(), 3600)

    @method
    async def settle(self, ctx) -> None:
        await wire(self.sales[0])
        await ctx.receive("go")

class Bell(Actor):
    @method
    def ring(self, ctx) -> None: ...
"""
VERSION_2 = """class Till(Actor, version=2):
    @classmethod
    def migrate(cls, state, version):
        BODY
"""
Till = Actor.named("Till")


def check(cli, *changes, code=7):
    source = OLD
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    cli.write("new.py", source)
    report = cli.json("check", "new.py", code=code)
    found = sorted((each["status"], each["id"], each["reason"]) for each in report["blocked"])
    return found, report["actors"]


def migrating(body):
    return "class Till(Actor):", VERSION_2.replace("BODY", body)


@pytest.fixture
def client(cli, store):
    """Till "a" runs a method and has a message in its inbox. Till "b" has timers."""
    cli.write("old.py", OLD)
    cli.serve("old.py")
    with Client(store) as client:
        a, b = Till.at("a"), Till.at("b")
        client.tell_many([a.sell(5), a.settle(), a.sell(6), b.sell(7), b.remind()])
        client.tell(b.sell(8), delay=3600)
        waiting_on(client.get(until(lambda: client.actor(a).info().instance_id)), "signal")
        yield client


def test_harmless_changes_pass_and_nothing_is_written(cli, client):
    before = list(client.actors("Till"))
    counts = {"Till": {"checked": 2, "actors": 0, "methods": 0, "messages": 0}}
    changes = *migrating("return {'total': state['cents']}"), "    cents: int =", "    total: int ="
    changes += "price: int", "price: int, tax: int = 0"
    assert check(cli, *changes, code=0) == ([], counts)
    assert [(i.version, i.state) for i in client.actors("Till")] == [(1, i.state) for i in before]
    assert cli("check", "new.py").stdout.splitlines() == [
        "Open instances checked: 1. Would block: 0.",
        "Actors of Till checked: 2. Would block: 0.",
    ]


def test_state_and_rows_that_do_not_fit_are_named(cli, client):
    for changes, reason in [
        (("    cents: int =", "    total: int ="), "the stored field 'cents'"),
        (migrating("return state['pence']"), "raised KeyError"),
        (("Table[int, int]", "Table[int, list[int]]"), "the row at 0 does not fit"),
        (("Table[int, int]", "Table[str, int]"), "a key of Till.sales"),
    ]:
        found, counts = check(cli, *changes)
        blocked = [each for each in found if each[0] == "actor"]
        assert [each[1] for each in blocked] == ["a", "b"]
        assert reason in blocked[0][2]
        assert counts["Till"]["actors"] == 2


def test_a_damaged_state_is_not_taken_for_an_empty_one(cli, store):
    class Rich(Actor, name="Till"):
        cents: int = 0

        @method
        def fill(self, ctx) -> None:
            self.cents = 2**10_000  # large enough for a row of its own

    with Engine(store, [Rich]) as engine:
        engine.ask(Rich.at("a").fill())
    spoil_word(store, b"D")
    [(status, id, reason)], _ = check(cli)
    assert (status, id) == ("actor", "a") and "its state cannot be read" in reason


def test_a_row_beyond_the_first_page_is_tried(cli, client):
    client.ask(Till.at("b").sell(9))
    changes = "import time", "from typing import Literal", "int, int]", "int, Literal[5, 7]]"
    ((status, name, reason),), _ = check(cli, *changes)
    assert (status, name, "the row at 300" in reason) == ("actor", "b", True)


def test_a_running_method_is_replayed_against_its_rows(cli, client):
    assert check(cli, "wire(self.sales[0])", "wire(self.sales[299])", code=0)[0] == []
    ((status, name, reason),), counts = check(cli, "self.sales[0]", "self.sales[0] + 1")
    assert (status, name, counts["Till"]["methods"]) == ("method", "a", 1)
    assert "calls activity 'wire' at new.py:" in reason
    assert "'a' would block in its running method" in cli("check", "new.py", code=7).stdout


def test_messages_that_no_longer_fit_are_named_wherever_they_wait(cli, client):
    with pytest.raises(TimeoutError):
        client.atomic(Till.at("a").sell(1), Actor.named("Bell").at("x").ring(), timeout=0)
    client.ask(Till.at("b").remind())  # which is committed no earlier than the atomic
    assert "is async" in check(cli, "def ring", "async def ring")[0][0][2]
    found, counts = check(cli, "price: int", "price: list[int]", "def ring", "def chime")
    assert [(name, reason.partition(": ")[0]) for _, name, reason in found] == [
        ("a", "Till.sell (in an atomic)"),
        ("a", "Till.sell (in its inbox)"),
        ("b", "Bell.ring (the alarm 'other')"),
        ("b", "Till.sell (delayed)"),
        ("b", "Till.sell (the alarm 'own')"),
        ("x", "Bell.ring (in an atomic)"),
    ]
    assert "has no method 'ring' (it has chime)" in found[2][2]
    assert counts["Till"] == {"checked": 2, "actors": 0, "methods": 0, "messages": 5}


def test_a_missing_class_is_named_once(cli, client):
    found, counts = check(cli, "class Till", "class Register")
    assert [each[:2] for each in found] == [("class", ""), ("method", "a")]
    assert "there are Bell, Register" in found[0][2]
    assert counts["Till"]["actors"] == 2


def test_a_migration_that_hangs_is_given_up_once(cli, client):
    hurry = "import time", "import time\nsettings = {'step_limit': 1}"
    ((_, name, reason),), _ = check(cli, *migrating("time.sleep(600)"), *hurry)
    assert (name, "longer than step_limit at new.py:" in reason) == ("a", True)


def test_encoded_actors_are_tried_with_the_codec_and_refused_without(cli, open_engine):
    pytest.importorskip("cryptography")
    codec = "from durable_actors.codecs import Encrypt\nsettings = {'codec': Encrypt(KEYS, 'k')}"
    codec = codec.replace("KEYS", "{'k': KEY}")
    cli.write("old.py", OLD.replace("import time", codec.replace("KEY", "b'1' * 32")))
    app = runpy.run_path(str(cli.folder / "old.py"))
    open_engine(app["Till"], **app["settings"]).ask(app["Till"].at("a").sell(5))
    assert check(cli, "import time", codec.replace("KEY", "b'1' * 32"), code=0)[0] == []
    assert check(cli, "import time", codec.replace("KEY", "b'2' * 32"))[0][0][:2] == ("actor", "a")
    cli.write("new.py", OLD)
    assert "codec" in cli("check", "new.py", code=4).stderr


def test_memory_does_not_grow_with_the_actors_that_do_not_fit(store):
    class Before(Actor, name="Meter"):
        count: int = 0

        @method
        def add(self, ctx) -> None:
            self.count += 1

    class After(Actor, name="Meter"):
        total: int = 0

    def held_with(count):
        with Engine(store, [Before]) as engine:
            engine.atomic(*(Before.at(str(n)).add() for n in range(count)))
        findings, watchdog, held = Findings(), Watchdog(None, lambda: None), []

        def advance(done):
            """At the last actor. A peak would count garbage, and other tests' threads too."""
            if findings.counts["Meter"]["checked"] == count:
                gc.collect()
                ours = tracemalloc.Filter(True, "*/durable_actors/*")
                traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
                held.append(sum(trace.size for trace in traces))

        with Reader(store) as reader:
            stored = reader.stored_actors()
            next(stored.of_class("Meter"))  # which sorts the journal's keys
            tracemalloc.start()
            ActorCheck(stored, Registry([After]), findings, advance).run(watchdog)
            tracemalloc.stop()
        assert (findings.counts["Meter"]["actor"], len(findings.named)) == (count, MOST_NAMED)
        return held[0]

    few = held_with(500)
    assert held_with(3_000) - few < 2_500 * 20
