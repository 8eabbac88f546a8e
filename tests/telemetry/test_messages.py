"""What interceptors, traces and metrics say of the messages to actors."""

import contextlib

import pytest
from prometheus_client import CollectorRegistry

from durable_actors import (
    Actor,
    ActorFailed,
    Blocked,
    Client,
    Context,
    Interceptor,
    StoreFull,
    method,
    workflow,
)
from durable_actors.cli.processes.telemetry import engine_health
from durable_actors.codecs import Encrypt
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.actors import interceptors
from durable_actors.telemetry.prometheus import Metrics
from tests.telemetry.flows import plain
from tests.telemetry.scraping import samples
from tests.telemetry.test_extras import spans, traced  # noqa: F401
from tests.waiting import until, waiting_on


class Till(Actor):
    cents: int = 0

    @method
    def add(self, ctx: Context, text: str) -> None:
        self.cents += int(text)

    @method
    def close(self, ctx: Context) -> None:
        ctx.set_alarm("float", self.add("1"), 0)
        ctx.tell(Till.at("office").bank())
        ctx.tell(report(), id="report")

    @method
    async def bank(self, ctx: Context) -> None:
        await ctx.receive("go")
        await plain()
        await Till.at("safe").add("1")

    @method
    async def parse(self, ctx: Context, text: str) -> None:
        int(text)

    @method(readonly=True)
    def total(self, ctx: Context) -> int:
        return self.cents


class Misfit(Actor, name="Till"):
    cents: list[str] = []  # noqa: RUF012

    @method
    def add(self, ctx: Context, text: str) -> None: ...


@workflow
async def report(ctx: Context) -> None: ...


CODE = Till, plain, report
till, office = Till.at("till-7"), Till.at("office")


class Listener(Interceptor):
    def __init__(self):
        self.heard = []

    def message_handled(self, message):
        self.heard.append(message)

    def said(self):
        return [(each.id, each.method, each.kind, each.outcome) for each in self.heard]


class Tenant(Interceptor):
    @contextlib.contextmanager
    def client_call(self, call):
        call.headers["tenant"] = "acme"
        yield


def release(engine):
    handle = engine.get(until(lambda: engine.actor(office).info().instance_id))
    waiting_on(handle, "signal")
    handle.send("go")
    engine.ask(office.add("0"))


def test_each_handled_message_is_heard_of_once(open_engine):
    engine = open_engine(*CODE, interceptors=[Tenant(), listener := Listener()])
    for _ in range(2):
        engine.ask(till.add("5"), key="once")
    engine.tell(till.add("five"))
    engine.ask(till.total())
    engine.atomic(till.add("1"), office.add("1"))
    with pytest.raises(ActorFailed):
        engine.atomic(till.add("1"), office.add("one"))
    with pytest.raises(ActorFailed):
        engine.ask(till.parse("x"))
    assert listener.said() == [
        ("till-7", "add", "ask", "completed"),
        ("till-7", "add", "tell", "failed"),
        ("till-7", "total", "ask", "completed"),
        ("till-7", "add", "atomic", "completed"),
        ("office", "add", "atomic", "completed"),
        ("till-7", "add", "atomic", "failed"),
        ("office", "add", "atomic", "failed"),
        ("till-7", "parse", "ask", "failed"),
    ]
    first, last = listener.heard[0], listener.heard[-1]
    assert (first.actor, first.instance_id, first.seconds > 0) == ("Till", None, True)
    assert last.failure.type == "ValueError" and last.instance_id.startswith("Till.parse/")
    assert all(each.headers == {"tenant": "acme"} for each in listener.heard)


def test_a_message_whose_method_is_gone_has_failed(open_engine):
    engine = open_engine(*CODE)
    engine.tell_many([office.bank(), office.close()])
    engine.actor(office).info()

    class Fewer(Actor, name="Till"):
        cents: int = 0

    engine = open_engine(Fewer, interceptors=[listener := Listener()])
    engine.actor(office).terminate()
    until(lambda: len(listener.heard) == 2)
    assert [each.failure.type for each in listener.heard] == ["WorkflowTerminated", "NotFound"]


def test_a_message_is_heard_of_only_once_it_is_durable(store, open_engine, disk):
    seen = []

    class Looker(Interceptor):
        def message_handled(self, message):
            with Reader(store) as reader:
                seen.append(reader.actor(till).info().state["cents"])

    engine = open_engine(*CODE, interceptors=[Looker()])
    engine.ask(till.add("1"))
    disk.is_full = lambda: True
    with pytest.raises(StoreFull):
        engine.ask(till.add("10"))
    assert seen == [1]


def test_a_faulty_interceptor_changes_nothing(open_engine, caplog):
    class Faulty(Interceptor):
        def message_ending(self, message):
            message.headers["n"] = 1

        def message_handled(self, message):
            raise RuntimeError

    engine = open_engine(*CODE, interceptors=[Faulty()])
    engine.ask(till.close())
    until(lambda: engine.ask(till.total()) == 1)
    assert "keeps its headers" in caplog.text and "RuntimeError" in caplog.text


def test_with_no_interceptor_nothing_is_prepared(open_engine, monkeypatch):
    monkeypatch.delattr(interceptors, "message_ending")
    engine = open_engine(*CODE)
    engine.tell_many([till.close(), till.add("x"), till.parse("x")])
    release(engine)
    assert engine.actor(till).info().failed_count == 2


def test_one_trace_follows_a_message_across_a_restart(store, open_engine, spans, traced):  # noqa: F811
    engine = open_engine(*CODE, **traced())
    with Client(store, **traced()) as client:
        client.tell(till.close())
        until(lambda: client.actor(till).info().state["cents"])
        list(client.actors(Till)), list(client.actor(till).messages())
    release(engine := open_engine(*CODE, **traced()))
    engine.close()
    found = spans.get_finished_spans()
    [root] = [span for span in found if span.name == "tell Till.close"]
    names = {span.context.span_id: span.name for span in found}
    ours = [span for span in found if span.context.trace_id == root.context.trace_id]
    assert sorted((s.name, s.parent and names[s.parent.span_id]) for s in ours) == [
        ("activity plain", "open Till.bank"),
        ("handle Till.add", "handle Till.close"),
        ("handle Till.add", "open Till.bank"),
        ("handle Till.close", "tell Till.close"),
        ("open Till.bank", "handle Till.close"),
        ("open report", "handle Till.close"),
        ("run Till.bank", "open Till.bank"),
        ("run report", "open report"),
        ("tell Till.close", None),
    ]
    assert root.attributes["durable_actors.actor_id"] == "till-7"
    others = {span.name for span in found if span.parent is None} - {root.name}
    assert others == {"send go", "ask Till.add"}  # no read or wait begins a trace


@pytest.mark.parametrize("codec", [None, Encrypt({"k": bytes(32)}, "k")], ids=["plain", "private"])
def test_nothing_private_is_exported(open_engine, spans, traced, codec, caplog):  # noqa: F811
    metrics = Metrics(CollectorRegistry())
    engine = open_engine(*CODE, codec=codec, interceptors=[*traced()["interceptors"], metrics])
    metrics.watch(engine)
    engine.tell_many([till.add("card-4111"), till.parse("card-4111")])
    for call in (till.add("card-4111"), till.parse("card-4111")):
        with pytest.raises(ActorFailed):
            engine.ask(call)
    failures = [span for span in spans.get_finished_spans() if not span.status.is_ok]
    assert [span.attributes["error.type"] for span in failures] == ["ValueError"] * 4
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert ["card-" in text for text in (exported, caplog.text)] == [codec is None] * 2
    assert "card-" not in metrics.text()


def test_metrics_count_by_class_and_a_blocked_actor_is_no_illness(open_engine):
    metrics = Metrics(CollectorRegistry(), max_names=1)
    engine = open_engine(*CODE, interceptors=[metrics])
    metrics.watch(engine)
    engine.tell_many([till.add("1"), office.add("1"), till.add("x")])
    engine.ask(till.total())
    found = samples(text := metrics.text())
    assert {name: n for name, n in found.items() if name.startswith("messages_total")} == {
        "messages_total Till add completed": 2,
        "messages_total Till add failed": 1,
        "messages_total Till (other) completed": 1,
    }
    assert found["message_seconds_count Till add"] == 3
    gauges = "actors Till", "blocked_actors Till", "failed_messages Till"
    assert [found[name] for name in gauges] == [2, 0, 1]
    assert "till-7" not in text
    metrics.watch(engine := open_engine(Misfit))
    with pytest.raises(Blocked):
        engine.ask(Misfit.at("office").add("1"))
    assert [samples(metrics.text())[name] for name in gauges] == [2, 1, 1]
    assert engine_health(engine, "Serving")() == (True, True, "Serving")
