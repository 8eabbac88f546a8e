"""Actors from other processes: what each role may do, and requests that are sent again."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import Actor, ActorFailed, NotFound, Refused, method, workflow
from durable_actors.client.arguments import ticket
from durable_actors.hosts.roles import Grants
from durable_actors.model.actor_requests import AskActor, AwaitAnswer
from durable_actors.store.store import Store
from durable_actors.workflow.machine import method_call
from durable_broker import Connection
from tests.broker.relay import Relay
from tests.command import Shell
from tests.remote.conftest import Site
from tests.runtime.actors.bank import Account, Bank, ann, bob, held, state
from tests.waiting import until


class Feed(Actor):
    @method
    def post(self, ctx, text: str) -> str:
        ctx.publish("posts", text)
        return text


@workflow(name="Feed")
def namesake(ctx):
    return "started"


CODE = Account, Bank(), Feed, namesake
feed = Feed.at("news")


@pytest.fixture
def scheme():
    return "tcp"


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def caller(site, name, actors=("Account",), workflows=()):
    site.keyring.add(name, "caller", site.store.parent / name, Grants(workflows, actors).scope())
    return site.client(key_file=site.store.parent / name)


def waiters(engine):
    return engine._parts.driver.loop.services.pending.by_number


def test_a_caller_uses_only_the_classes_that_its_key_names(site):
    engine = site.open(*CODE)
    teller = caller(site, "teller", workflows=("Feed",))
    teller.tell_many([ann.deposit(5)])
    assert teller.atomic(ann.deposit(-1), bob.deposit(1)) == [4, 1]
    assert (teller.ask(ann.total()), teller.start(namesake()).result(20)) == (4, "started")
    for act in (
        lambda: teller.ask(feed.post("x")),
        lambda: teller.tell_many([ann.deposit(1), feed.post("x")]),
        lambda: teller.atomic(ann.deposit(1), feed.post("x")),
        lambda: next(teller.actor(feed).stream("posts")),
    ):
        with pytest.raises(Refused, match="may not use actor class 'Feed'; it may use 'Account'"):
            act()
    handle = teller.actor(ann)
    for act in (
        *(handle.info, handle.redrive, handle.discard, handle.terminate, handle.resume),
        handle.delete,
        lambda: list(handle.rows("payouts")),
        lambda: list(handle.messages()),
        lambda: list(teller.actors(Account)),
    ):
        with pytest.raises(Refused, match="role 'caller'"):
            act()
    assert (state(engine)["balance"], list(engine.actors(Feed))) == (4, [])

    author = caller(site, "author", ("Feed",))
    author.tell(feed.post("hello"))
    assert next(author.actor(feed).stream("posts")) == "hello"
    with pytest.raises(Refused, match="may not start workflow 'Feed'"):
        author.start(namesake())
    with pytest.raises(Refused, match="may not use actor class 'Account'"):
        author.ask(Actor.named("Account").at("ann").total())


def test_key_add_names_classes_apart_from_workflows(site, tmp_path):
    site.open(*CODE)
    cli, add = Shell(tmp_path), ("key", "add", "till", "--out", "till.key", "--role")
    assert "--actor limits only" in cli(*add, "reader", "--actor", "Account", code=2).stderr
    assert "control character" in cli(*add, "caller", "--workflow", "actor\tFeed", code=2).stderr
    cli(*add, "caller", "--actor", "Account", "--workflow", "Feed")
    (listed,) = json.loads(cli("key", "list", "--json").stdout)
    assert (listed["workflows"], listed["actors"]) == (["Feed"], ["Account"])
    assert site.client(key_file=tmp_path / "till.key").ask(ann.deposit(1)) == 1


def test_a_reader_asks_read_only_methods_without_their_class(site, monkeypatch):
    engine = site.open(*CODE)
    engine.ask(ann.deposit(5), key="k")
    engine.tell(ann.hold())
    held(engine)
    reader, named = site.client(key_file=site.key("reader")), Actor.named("Account").at("ann")
    commits, commit = [], Store.commit
    monkeypatch.setattr(Store, "commit", lambda *given: (commits.append(1), commit(*given))[1])
    for client in (reader, caller(site, "teller"), site.client()):
        assert [client.ask(named.total(), key="k"), client.ask(ann.total())] == [5, 5]
    assert reader.actor(named).info().running == "hold"
    with pytest.raises(NotFound, match="it has deposit, note"):
        reader.ask(named.totl())
    for act in (
        lambda: reader.ask(named.deposit(1), key="k"),
        lambda: reader.tell(named.total()),
        lambda: reader.atomic(named.total(), named.deposit(1)),
        reader.actor(named).terminate,
    ):
        with pytest.raises(Refused, match="role 'reader'"):
            act()
    assert commits == []


def test_the_keys_of_messages_are_each_callers_own(site):
    engine = site.open(*CODE)
    one, other = caller(site, "one"), caller(site, "other")
    senders = [(engine, "k"), (engine, "one/k"), (one, "k"), (other, "k"), (other, "one/k")]
    for _ in range(2):
        assert [each.ask(ann.deposit(1), key=key) for each, key in senders] == [1, 2, 3, 4, 5]
        assert [each.atomic(bob.deposit(1), key=key)[0] for each, key in senders] == [1, 2, 3, 4, 5]
        for each, key in senders:
            each.tell(Account.at("cy").deposit(1), key=key)
        engine = site.open(*CODE)
        senders[:2] = [(engine, key) for _, key in senders[:2]]
    assert one.ask(Account.at("cy").deposit(0)) == 5


def test_only_its_sender_can_wait_for_a_message_that_had_no_key(site):
    engine = site.open(*CODE)
    one, other = caller(site, "one"), caller(site, "other")
    engine.tell(ann.hold())
    holder, call = held(engine), ann.deposit(7)
    call.used = True
    taken = one._channel.ask(AskActor([method_call(call)]))
    holder.send("go")
    site.open(*CODE)

    def wait(client, key, is_kept=False):
        request = AwaitAnswer(taken.wait, ticket(), [("Account", "ann")], key, is_kept, False)
        return client._channel.ask(request)

    assert wait(one, taken.key).value == b"\x07"
    for key in (taken.key, taken.key.partition(".")[0]):
        for is_kept in (False, True):
            with pytest.raises(NotFound):
                wait(other, key, is_kept)


def test_a_callers_wait_that_times_out_is_forgotten(site):
    engine, teller = site.open(*CODE), caller(site, "teller")
    for act in (
        lambda: teller.ask(ann.hold(), timeout=0.2),
        lambda: teller.atomic(ann.deposit(1), timeout=0.2),
    ):
        with pytest.raises(TimeoutError):
            act()
        teller.ask(ann.total())
        until(lambda: not waiters(engine))


@pytest.fixture(params=["ipc restart", "tcp restart", "tcp cut", "caller restart", "caller cut"])
def link(request, store, replay_equals_live):
    """A client, its site, and a function that breaks their connection."""
    way, fault = request.param.split()
    with contextlib.ExitStack() as cleanup:
        site = Site(store, "ipc" if way == "ipc" else "tcp", cleanup)
        cleanup.callback(site.stop)
        site.open(*CODE, threads=1)
        if fault == "cut":
            relay = cleanup.enter_context(contextlib.closing(Relay(site.place)))
            site.place = relay.address

        def interrupt():
            if fault == "restart":
                site.open(*CODE, threads=1)
            else:
                relay.cut()
                relay.mend()

        yield caller(site, "teller") if way == "caller" else site.client(), site, interrupt


def test_a_message_whose_answer_was_lost_takes_effect_once(link, background, monkeypatch):
    client, site, interrupt = link

    def without_its_answer(act, *calls):
        lost = []
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "reply", lambda *answer: lost.append(answer))
            future = background(act, *calls)
            until(lambda: lost)
        site.engine.ask(ann.deposit(100))  # after which a second run would end otherwise
        interrupt()
        return future.result(20)

    with pytest.raises(ActorFailed, match="overdrawn"):
        without_its_answer(client.ask, ann.deposit(-1))
    assert without_its_answer(client.ask, ann.deposit(1)) == 101
    without_its_answer(client.tell, ann.deposit(2))
    without_its_answer(client.tell_many, [ann.note("a"), ann.note("b")])
    assert without_its_answer(client.atomic, ann.deposit(-3), bob.deposit(3)) == [400, 3]
    with pytest.raises(ActorFailed, match="overdrawn"):
        without_its_answer(client.atomic, bob.deposit(1), ann.deposit(-550))
    assert without_its_answer(client.ask, ann.pay_out(50)) == 550
    assert state(site.engine) == {"balance": 650, "log": ["a", "b"]}
    assert state(site.engine, bob)["balance"] == 3


def test_a_message_that_waits_is_not_sent_twice(link, background):
    client, site, interrupt = link
    client.tell(ann.hold())
    held(site.engine)
    asking = background(client.ask, ann.deposit(5))
    until(lambda: len(waiters(site.engine)) == 1)
    moving = background(client.atomic, ann.deposit(-2), bob.deposit(2))
    until(lambda: len(waiters(site.engine)) == 2)
    interrupt()
    held(site.engine).send("go")
    assert (asking.result(20), moving.result(20)) == (5, [3, 2])
    assert (client.ask(ann.deposit(0)), client.ask(bob.total())) == (3, 2)
