"""`actor`, and what the other commands say of actors."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from durable_actors import Actor, Client
from durable_actors.cli.main import commands
from durable_actors.cli.rendering.output import Output
from durable_actors.client.actors import ActorHandle
from tests.command import read_until
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.slow

BANK = """
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from durable_actors import Actor, Table, activity, method, workflow

@dataclass
class Receipt:
    balance: Decimal
    note: str

class Account(Actor):
    balance: Decimal = Decimal(0)
    notes: Table[int, str]

    @method
    def deposit(self, ctx, amount: Decimal, note: str = "") -> Receipt:
        self.balance += amount
        if self.balance < 0:
            raise ValueError(f"overdrawn {note}")
        self.notes[len(self.notes)] = note
        ctx.publish("notes", note)
        return Receipt(self.balance, note)

    @method
    def remind(self, ctx) -> None:
        ctx.set_alarm("fee", self.deposit(Decimal(-1)), 3600)

    @method
    async def hold(self, ctx) -> str:
        return await ctx.receive("go")

    @method(readonly=True)
    def total(self, ctx) -> Decimal:
        return self.balance
"""
FLOWS = """
@activity
def wire() -> None:
    Path("bank is up").stat()

class Payer(Actor):
    paid: int = 0

    @method
    async def pay(self, ctx) -> None:
        await wire()
        self.paid += 1

@workflow
async def sweep(ctx, name: str):
    one = Account.at(name)
    ctx.tell(one.remind())
    await one.deposit(Decimal(1))
    async with ctx.lock(one):
        await ctx.atomic(one.deposit(Decimal(1)))
        await ctx.receive("go")
    await one.hold()
"""
ANN = "Account", "ann"
Account = Actor.named("Account")


@pytest.fixture
def actor(cli):
    cli.write("bank.py", BANK)
    cli.write("flows.py", BANK + FLOWS)
    return lambda *words, code=0: cli("actor", *words, code=code)


@pytest.fixture
def client(cli, actor, store):
    with Client(store) as client:
        client.process = cli.serve("flows.py")[0]
        yield client


def stop(client):
    client.process.terminate()
    client.process.wait()


def test_ask_converts_arguments_and_needs_no_running_engine(cli, actor, store):
    assert "does not exist" in actor("ask", "bank.py", *ANN, "total", code=4).stderr
    ask = "actor", "ask", "bank.py", *ANN, "deposit"
    for _ in range(2):
        assert cli.json(*ask, "1.10", "note=007", "--key", "k") == {
            **{"actor": "Account", "id": "ann", "method": "deposit", "key": "k"},
            "result": {"balance": "1.10", "note": "007"},
        }
    failed = cli.json(*ask, "-5", code=1)["error"]
    assert (failed["type"], failed["failure"]["message"]) == ("ActorFailed", "overdrawn")
    assert actor("ask", "bank.py", *ANN, "total").stdout == '"1.10"\n'


@pytest.mark.slow
def test_ask_opens_the_store_if_its_engine_goes(cli, client):
    client.tell(Account.at("ann").hold())
    asking = cli.start("actor", "ask", "flows.py", *ANN, "deposit", "5")
    info = until(lambda: (info := client.actor(Account.at("ann")).info()).inbox and info)
    stop(client)
    read_until(asking.stderr, "The engine has gone")
    cli("send", info.instance_id, "go", '"now"')
    assert '"balance": "5"' in cli.finish(asking, 0).stdout


def test_bad_input_names_its_cause_and_makes_no_store(cli, actor, store):
    for words, code, cause in [
        (("ask", "Acount", "a", "total"), 3, "(it has Account, Payer); did you mean 'Account'?"),
        (("tell", *ANN, "withdraw"), 3, "(it has deposit, hold, remind, total)"),
        (("ask", *ANN, "deposit", "much"), 2, "'much' is not a decimal number"),
        (("ask", *ANN, "deposit"), 2, "it takes AMOUNT [NOTE]"),
        (("ask", "Account", "", "remind"), 2, "id is empty"),
        (("ask", *ANN, "remind", "--key", ""), 2, "key is empty"),
    ]:
        assert cause in actor(words[0], "flows.py", *words[1:], code=code).stderr
    assert "`actor ask`" in cli("run", "bank.py", "Account.deposit", code=3).stderr
    assert "did you mean 'actor tell'" in cli("tell", code=2).stderr
    assert not store.exists()


def test_an_app_of_only_actors_is_served_with_its_settings(cli, actor, store):
    cli.write("small.py", BANK + "\ncode = [Account]\nsettings = {'max_inbox': 1}")
    cli.serve("small.py")
    actor("tell", "small.py", *ANN, "deposit", "2")
    waited = cli.json("actor", "ask", "small.py", *ANN, "hold", "--timeout", "0.1", code=10)
    assert f"--key {waited['key']}" in waited["error"]["message"]
    actor("tell", "small.py", *ANN, "deposit", "3")
    assert "max_inbox" in actor("tell", "small.py", *ANN, "deposit", "4", code=4).stderr
    with Client(store) as client:
        client.get(client.actor(Account.at("ann")).info().instance_id).send("go", "done")
        assert actor("ask", "small.py", *ANN, "hold", "--key", waited["key"]).stdout == "done\n"
        until(lambda: client.ask(Account.at("ann").total()) == 5)


def test_show_says_all_that_an_actor_keeps_with_or_without_an_engine(cli, actor, client):
    ann = Account.at("ann")
    client.tell_many([ann.deposit(1, f"n{n}") for n in range(12)])
    client.tell_many([ann.deposit(-99, "\x1b[2J[/b]"), ann.remind(), ann.hold(), ann.deposit(7)])
    actor("tell", "flows.py", *ANN, "deposit", "8", "note=later", "--delay", "2h")
    for has_engine in (True, False):
        text = actor("show", *ANN).stdout
        for expected in (
            "Status       running\nRunning      'hold', as instance 'Account.hold/",
            'State        balance="12"\nTable        notes, 12 rows\n             0: "n0"\n',
            "2 more, which `actor rows` lists",
            "Inbox        deposit(",
            'Alarm        deposit("-1") at ',
            'Delayed      deposit("8", "later") at ',
            "Failed       1: deposit(",
            "ValueError: overdrawn \\x1b[2J[/b]",
            "  durable-actors actor discard Account ann 1\n",
        ):
            assert expected in text
        assert "\x1b" not in text
        assert ("No engine answers" in text) != has_engine
        shown = cli.json("actor", "show", *ANN)
        assert (shown["state"], shown["first_rows"]["notes"][1]) == ({"balance": "12"}, [1, "n1"])
        assert shown["first_delayed"][1]["arguments"] == [["8", "later"], {}]
        assert cli.json("actor", "rows", *ANN, "notes")[11] == [11, "n11"]
        assert "overdrawn" in actor("messages", *ANN, "failed").stdout
        stop(client)
    assert "have any: notes" in actor("rows", *ANN, "note").stderr


def test_lists_and_status_lead_to_what_needs_attention(cli, actor, client):
    client.tell_many([Account.at(name).deposit(1) for name in ("ann", "anna", "[b]ob", "-x")])
    client.tell(Account.at("anna").deposit(-5))
    until(lambda: client.status().actors["Account"].failed_messages)
    status = cli("status").stdout
    assert "Actors     4 in all, 0 blocked, 1 failed message\n" in status
    advised = shlex.split(status.splitlines()[-1])[1:]
    assert [each["id"] for each in cli.json(*advised)] == ["anna"]
    stop(client)
    counts = {"actor": "Account", "count": 4, "blocked": 0, "failed_messages": 1}
    assert cli.json("actor", "list") == [counts]
    lines = actor("list", "Account").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["ID", "-x", "[b]ob", "ann", "anna"]
    some = cli.json("actor", "list", "Account", "--prefix", "an", "--limit", "1")
    assert [(each["id"], each["state"]) for each in some] == [("ann", {"balance": "1"})]
    assert "classes that have actors: Account" in actor("list", "Cart").stderr
    assert "classes that have actors: Account" in actor("show", "Cart", "ann", code=3).stderr
    assert "did you mean 'anna'?" in actor("delete", "Account", "anaa", code=3).stderr


@pytest.mark.parametrize("is_offline", [False, True])
def test_stepping_in(cli, actor, client, is_offline):
    ann, bob, payer = Account.at("ann"), Account.at("bob"), Actor.named("Payer").at("p")
    client.tell_many([ann.deposit(-1), ann.deposit(-50), ann.deposit(5), ann.hold()])
    client.tell_many([bob.deposit(1), payer.pay()])
    (kept,) = until(lambda: client.actor(payer).info().failed)
    assert "actor show Payer p\n" in cli("show", kept.instance_id).stdout
    if is_offline:
        stop(client)
    (cli.folder / "bank is up").touch()
    assert "NUMBER" in actor("discard", *ANN, code=2).stderr
    assert "number 9" in actor("discard", *ANN, "9", code=3).stderr
    assert cli.json("actor", "discard", *ANN, "2")["count"] == 1
    assert "is running 'hold'" in actor("delete", *ANN, code=4).stderr
    done = {"count": 1, "deferred": is_offline}
    for words in (("terminate", *ANN), ("redrive", *ANN), ("redrive", "Payer", "p")):
        assert cli.json("actor", *words) == {"actor": words[1], "id": words[2], **done}
    assert cli.json("actor", "terminate", "Account", "bob")["count"] == 0
    actor("delete", "Account", "bob")
    for _ in range(2):
        told = cli.json("actor", "tell", "flows.py", *ANN, "deposit", "10", "--key", "once")
        assert told["deferred"] == is_offline
    if is_offline:
        cli.serve("flows.py")
    assert client.ask(ann.deposit(0))["balance"] == 14
    until(lambda: client.actor(payer).info().state == {"paid": 1})
    assert [(info.id, info.failed) for info in client.actors("Account")] == [("ann", [])]


def test_a_blocked_actor_is_counted_explained_and_resumed(cli, actor):
    actor("ask", "bank.py", *ANN, "deposit", "1")
    cli.write("new.py", BANK.replace("    balance: Decimal = ", "    cents: Decimal = "))
    process, _ = cli.serve("new.py")
    assert "is blocked" in actor("ask", "new.py", *ANN, "remind", code=7).stderr
    assert "actor list --status blocked Account" in cli("status").stdout
    assert "'balance' is not one of" in actor("list", "--status", "blocked", "Account").stdout
    assert "durable-actors check APP" in actor("show", *ANN).stdout
    assert "still blocked" in actor("resume", *ANN, code=7).stderr
    process.terminate()
    process.wait()
    assert cli.json("actor", "resume", *ANN)["deferred"]
    assert actor("ask", "bank.py", *ANN, "total").stdout == '"1"\n'


def test_a_stream_is_followed_from_before_its_actor_exists(cli, actor, client):
    following = cli.start("actor", "stream", *ANN, "notes", "--json")
    assert "Waiting, though there is no actor" in following.stderr.readline()
    client.tell_many([Account.at("ann").deposit(1, note) for note in "ab"])
    printed = following.stdout.readline() + following.stdout.readline()
    following.send_signal(signal.SIGINT)
    assert json.loads(printed + cli.finish(following, 130).stdout) == ["a", "b"]
    assert actor("stream", *ANN, "notes", "--limit", "1").stdout == "a\n"
    stop(client)
    assert actor("stream", *ANN, "notes", "--start", "1").stdout == "b\n"


def test_a_workflow_shows_its_waits_for_actors(cli, actor, client):
    name = "it's, actor X 'y'"
    for instance in ("first", "second"):
        cli("start", "flows.py", "sweep", name, "--id", instance)
    first, second = client.get("first"), client.get("second")
    waiting_on(first, "signal")
    waiting_on(second, "actor")
    text = cli("show", "second").stdout
    assert "Waiting for  method 'Account.deposit' at flows.py:" in text
    shown = cli(*shlex.split(text.splitlines()[-1])[1:]).stdout
    assert "Locked by    instance 'first'" in shown
    assert "asked by instance 'second'" in shown
    first.send("go")
    waiting_on(second, "lock")
    assert "Waiting for  a lock at flows.py:" in cli("show", "second").stdout
    assert "Wanted by    instance 'second'" in actor("show", "Account", name).stdout
    history = " ".join(cli("history", "first").stdout.split())
    for expected in (
        "tell_completed Account.remind accepted",
        'ask_completed Account.deposit {"balance": "1", "note": ""}',
        "lock_completed lock granted",
        'atomic_completed atomic [{"balance": "2", "note": ""}]',
        "lock_cancel_requested lock flows.py:",
    ):
        assert expected in history


def test_an_encoded_actor_shows_what_it_can_without_the_codec(cli, actor):
    pytest.importorskip("cryptography")
    codec = "settings = {'codec': Encrypt({'k': b'1' * 32}, 'k')}"
    cli.write("secret.py", f"{BANK}\nfrom durable_actors.codecs import Encrypt\n{codec}")
    actor("tell", "secret.py", *ANN, "remind", code=4)
    actor("ask", "secret.py", *ANN, "deposit", "1", "hush")
    actor("tell", "secret.py", *ANN, "deposit", "2", "hush")
    text = actor("show", *ANN).stdout
    assert ("deposit(encoded)" in text, "notes, 1 row" in text, "hush" in text) == (1, 1, 0)
    assert cli.json("actor", "messages", *ANN, "inbox")[0]["arguments"] is None
    assert actor("show", *ANN, "--app", "secret.py").stdout.count("hush") == 2


def test_classes_ids_and_tables_are_completed(cli, client):
    client.atomic(*(Account.at(name).deposit(1) for name in ("ann", "a$(x)", "bob")))

    def complete(line):
        words = f"durable-actors actor {line}"
        asking = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        env = os.environ | asking | {"_DURABLE_ACTORS_COMPLETE": "bash_complete"}
        return cli.finish(cli.start(env=env), 0).stdout.replace("plain,", "").split()

    assert complete("show A") == ["Account"]
    assert complete("ask bank.py Account a") == ["ann"]
    assert complete("rows Account bob ") == ["notes"]


def test_a_worker_takes_an_app_with_actors_and_a_bundle_implies_it(cli, actor):
    cli.serve("flows.py", "--threads", "0")
    cli.start("worker", "flows.py")
    (cli.folder / "bank is up").touch()
    program = (
        "from durable_actors.cli import main; from durable_actors.cli.processes import bundled"
    )
    program += "; bundled._imply(main.commands, 'flows'); main.main()"
    for words in (("ask", "Payer", "p", "pay"), ("show", "Payer", "p")):
        command = [sys.executable, "-c", program, "actor", *words]
        done = subprocess.run(command, cwd=cli.folder, capture_output=True, text=True, check=True)
    assert "paid=1" in done.stdout


def test_a_resume_has_succeeded_though_its_engine_goes_right_after(store, client, monkeypatch):
    client.ask(Account.at("ann").deposit(1))
    resume = ActorHandle.resume

    def resume_and_stop(handle):
        resume(handle)
        stop(client)

    monkeypatch.setattr(ActorHandle, "resume", resume_and_stop)
    words = ["actor", "resume", *ANN, "--store", str(store)]
    result = CliRunner().invoke(commands, words, obj=Output(as_json=False))
    assert (result.exception, result.output) == (None, "The actor Account 'ann' is not blocked.\n")
