"""A class that is renamed as it gains a factory field is not taken for a sender's own class."""

from dataclasses import field, make_dataclass

import pytest

from durable_actors import Blocked, Engine, Signal, Worker, activity, workflow
from tests.waiting import until, waiting_on

Draft = make_dataclass("Draft", [("title", str)])
Ticket = make_dataclass("Ticket", [("title", str), ("id", int, field(default_factory=lambda: 7))])
MISSING = "the field 'id' of Ticket is missing"


def taking(kind):
    @workflow
    async def flow(ctx, first: kind | None = None):
        await ctx.receive("go")
        return vars(first or await ctx.receive(Signal("ticket", kind)))

    return flow


def test_in_an_unread_signal(tmp_path):
    with Engine(tmp_path, [flow := taking(Draft)]) as engine:
        engine.start(flow(), "it").send(Signal("ticket", Draft), Draft("a"))
    with Engine(tmp_path, [taking(Ticket)]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match=MISSING):
            engine.get("it").result(10)


def test_a_senders_own_class_is_still_filled_in_after_a_restart(tmp_path):
    with Engine(tmp_path, [flow := taking(Ticket)]) as engine:
        engine.start(flow(), "it").send(Signal("ticket", Draft), Draft("a"))
    with Engine(tmp_path, [taking(Ticket)]) as engine:
        engine.get("it").send("go")
        assert engine.get("it").result(10) == {"title": "a", "id": 7}


def test_in_the_argument_of_a_run_that_has_not_begun(tmp_path):
    with Engine(tmp_path, [flow := taking(Draft)]) as engine:
        engine.start(flow(Draft("a")), "it", paused=True)
    with Engine(tmp_path, [taking(Ticket)]) as engine:
        engine.get("it").resume()
        with pytest.raises(Blocked, match=MISSING):
            engine.get("it").result(10)


def test_in_the_argument_of_a_schedule(tmp_path):
    with Engine(tmp_path, [flow := taking(Draft)]) as engine:
        engine.schedules.create("job", flow(Draft("a")), every=86_400_000)
    with Engine(tmp_path, [taking(Ticket)]) as engine:
        engine.schedules.trigger("job")
        [info] = engine.instances()
        with pytest.raises(Blocked, match=MISSING):
            engine.get(info.id).result(10)


def test_in_a_result_that_was_held(tmp_path):
    def version(kind):
        @activity
        def make() -> kind:
            engine.get("it").pause()
            return kind("a")

        @workflow
        async def flow(ctx):
            return vars(await make())

        return flow, make

    with Engine(tmp_path, code := version(Draft)) as engine:
        handle = engine.start(code[0](), "it")
        until(lambda: handle.info().calls_done == 1, 10)
    with Engine(tmp_path, version(Ticket)) as engine:
        engine.get("it").resume()
        with pytest.raises(Blocked, match=MISSING):
            engine.get("it").result(10)


def calling(file):
    @workflow
    async def flow(ctx):
        return await file(Draft("a"))

    return flow


@activity(name="file")
def file_ticket(ticket: Ticket) -> int:
    return ticket.id


def test_in_the_argument_of_a_call_that_waits_for_a_worker(tmp_path):
    @activity(name="file")
    def file_draft(draft: Draft) -> int:
        return len(draft.title)

    with Engine(tmp_path, [flow := calling(file_draft)]) as engine:
        waiting_on(handle := engine.start(flow(), "it"), "activity")
        with Worker(tmp_path, [file_ticket]):
            until(lambda: any("does not fit" in w.detail for w in handle.info().waiting_on), 10)


def test_a_declaration_may_have_a_class_of_its_own(tmp_path):
    @activity(name="file")
    def declared(draft: Draft) -> int: ...

    with Engine(tmp_path, [flow := calling(declared), file_ticket]) as engine:
        assert engine.start(flow()).result(10) == 7
