"""A workflow gets the same values on every replay, whatever the time and the code."""

import dataclasses
import uuid

import pytest
from pydantic import BaseModel, Field, PrivateAttr, create_model

from durable_actors import Blocked, Retry, Signal, Update, activity, current_activity, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on


class Ticket(BaseModel):
    title: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@dataclasses.dataclass
class Order:
    cents: int


class Keyed(BaseModel):
    title: str
    _key: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)


PLAIN = {"title": "a"}


def test_plain_data_is_validated_once_wherever_it_enters(host):
    @workflow
    async def flow(ctx, first: Ticket):
        seen = [first.id]

        def note(ticket: Ticket) -> None:
            seen.append(ticket.id)

        ctx.on_signal("note", note)
        ctx.on_update("note", note, validate=lambda ticket: validated.append(ticket.id))
        ctx.on_query("seen", lambda: seen)
        await ctx.receive("go")
        return seen

    validated = []
    engine = host.open(flow)
    handle = engine.start(workflow.named("flow")(PLAIN), "it")
    handle.send("note", PLAIN)
    handle.update("note", PLAIN)
    before = handle.query("seen")
    assert len(set(before)) == 3
    assert before[-1] in validated
    assert engine.start(workflow.named("flow")(PLAIN), "it").id == handle.id
    handle = host.open(flow).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == before


def test_every_attempt_of_a_named_call_gets_what_the_first_validated(host):
    seen = []

    @activity
    def file(ticket: Ticket) -> None:
        seen.append(ticket.id)
        assert current_activity().attempt == 2

    @workflow
    async def flow(ctx):
        await ctx.call(activity.named("file")(PLAIN), retry=Retry(first_delay=0.01))

    host.run(flow(), file)
    assert seen == [seen[0]] * 2


def test_every_attempt_of_a_named_child_gets_what_the_first_validated(host):
    seen = set()

    @workflow(retry=Retry(attempts=2, first_delay=0.01))
    async def child(ctx, ticket: Ticket):
        seen.add(ticket.id)
        raise ValueError

    @workflow
    async def flow(ctx):
        with pytest.raises(Exception, match="2 attempts"):
            await workflow.named("child")(PLAIN)

    host.run(flow(), child)
    assert len(seen) == 1


def test_a_typed_update_arrives_as_it_was(host):
    @workflow
    async def flow(ctx):
        ctx.on_update(add, lambda ticket: sorted(ticket.model_fields_set))
        await ctx.receive("go")

    add = Update("add", args=[Ticket])
    assert host.start(flow()).update(add, Ticket(title="a")) == ["title"]


def test_a_run_keeps_the_defaults_that_it_began_with(host):
    def version(amount, token):
        @workflow
        async def flow(ctx, /, cents: int = amount, order: Order = Order(amount), token=token):  # noqa: B008
            await ctx.receive("go")
            return [cents, order.cents, token]

        return flow

    handle = host.start(version(100, "old")())
    waiting_on(handle, "signal")
    handle = host.open(version(900, "new")).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == [100, 100, "new"]


@pytest.mark.parametrize("annotation", [object, dict, "Missing"])
def test_an_object_never_turns_into_plain_data(host, annotation):
    def version(kind):
        @workflow
        async def flow(ctx, order: kind):
            await ctx.receive("go")
            return type(order).__name__

        return flow

    handle = host.start((old := version(Order))(Order(5)))
    waiting_on(handle, "signal")
    handle = host.open(version(annotation)).get(handle.id)
    handle.send("go")
    with pytest.raises(Blocked, match="Order"):
        handle.result(PATIENCE)
    handle = host.open(old).get(handle.id)
    until(lambda: handle.info().status != "blocked", PATIENCE)
    assert handle.result(PATIENCE) == "Order"


def test_a_reader_that_never_had_an_annotation_still_gets_plain_data(host):
    @activity
    def make() -> Order:
        return Order(5)

    @workflow
    async def flow(ctx):
        order = await activity.named("make")()
        await ctx.receive("go")
        return order

    handle = host.start(flow(), make)
    waiting_on(handle, "signal")
    handle = host.open(flow, make).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == {"cents": 5}


@pytest.mark.parametrize(
    ("changed", "reason"),
    [(("amount", 0), "'cents' is not one of Order"), (("cents", 1), "the field 'cents' differs")],
)
def test_a_changed_field_of_an_argument_is_named_in_the_reason(host, changed, reason):
    def version(name, default=0):
        kind = dataclasses.make_dataclass("Order", [(name, int, default)])

        @activity
        def save(order: kind) -> None:
            return None

        @workflow
        async def flow(ctx):
            await save(kind())
            await ctx.receive("go")

        return flow, save

    flow, save = version("cents")
    handle = host.start(flow(), save)
    waiting_on(handle, "signal")
    handle = host.open(*version(*changed)).get(handle.id)
    handle.send("go")
    with pytest.raises(Blocked, match=reason):
        handle.result(PATIENCE)


def test_a_client_may_send_a_smaller_class_of_its_own(host):
    @workflow
    async def flow(ctx):
        ticket = await ctx.receive(Signal("ticket", Ticket))
        ctx.on_query("id", lambda: ticket.id)
        await ctx.receive("go")

    draft = dataclasses.make_dataclass("Draft", ["title"])
    handle = host.start(flow())
    handle.send(Signal("ticket", draft), draft("a"))
    waiting_on(handle, "signal", "go")
    assert handle.query("id") == host.open(flow).get(handle.id).query("id")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ((dict, PLAIN), (Ticket, PLAIN), r"value\.id"),
        ((dict, PLAIN), (create_model("Untitled"), PLAIN), "Untitled would drop"),
        ((dict, PLAIN), (Keyed, PLAIN), r"value\._key"),
        ((int, 60), (str, "60"), "argument wait"),
    ],
)
def test_a_new_annotation_never_gives_a_guess(host, old, new, named):
    def version(kind, default):
        @workflow
        async def flow(ctx, wait: kind = default):
            await ctx.receive("go")

        return flow

    handle = host.start(version(*old)(*([PLAIN] if old[0] is dict else [])))
    waiting_on(handle, "signal")
    handle = host.open(version(*new)).get(handle.id)
    handle.send("go")
    with pytest.raises(Blocked, match=named):
        handle.result(PATIENCE)


def test_an_attribute_that_a_new_hook_makes_up_blocks_by_its_name(host):
    def version(**methods):
        kind = dataclasses.make_dataclass("Order", [("cents", int)], namespace=methods)

        @workflow
        async def flow(ctx, order: kind):
            await ctx.receive("go")

        return flow, kind

    def derive(self):
        self.total = uuid.uuid4()

    flow, kind = version()
    waiting_on(handle := host.start(flow(kind(5))), "signal")
    handle = host.open(version(__post_init__=derive)[0]).get(handle.id)
    handle.send("go")
    with pytest.raises(Blocked, match="'total'"):
        handle.result(PATIENCE)


def test_an_unread_signal_whose_class_has_changed_waits_for_a_rollback(host):
    def version(name):
        kind = dataclasses.make_dataclass("Payment", [(name, int)])

        @workflow
        async def flow(ctx):
            await ctx.receive("go")
            return vars(await ctx.receive(Signal("pay", kind)))

        return flow, kind

    old, kind = version("cents")
    handle = host.start(old())
    handle.send(Signal("pay", kind), kind(5))
    handle = host.open(version("amount")[0]).get(handle.id)
    handle.send("go")
    with pytest.raises(Blocked, match="'cents' is not one of Payment"):
        handle.result(PATIENCE)
    handle = host.open(old).get(handle.id)
    until(lambda: handle.info().status != "blocked", PATIENCE)
    assert handle.result(PATIENCE) == {"cents": 5}
