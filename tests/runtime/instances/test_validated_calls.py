"""Under one idempotency key, a call by name always has the same arguments."""

import uuid

import pytest
from pydantic import BaseModel, Field, NewPath

from durable_actors import BadValue, Engine, NonRetryable, WorkflowFailed, activity, workflow
from durable_actors.codecs import Encrypt, Offload


class Ticket(BaseModel):
    body: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@workflow
async def flow(ctx, size: int):
    await activity.named("file")({"body": "x" * size})


@pytest.mark.parametrize("codec", [None, Encrypt({"a": bytes(32)}, current="a")])
@pytest.mark.parametrize("size", [1, 5_000])
def test_every_redrive_passes_on_what_was_first_validated(tmp_path, codec, size):
    seen = []

    @activity
    def file(ticket: Ticket) -> None:
        seen.append(ticket.id)
        raise NonRetryable("down")

    for number in range(3):
        with Engine(tmp_path, [flow, file], codec=codec) as engine:
            handle = engine.start(flow(size), id="it")
            if number:
                handle.redrive()
            with pytest.raises(WorkflowFailed, match="down"):
                handle.result(10)
    assert seen == [seen[0]] * 3


def test_a_made_up_field_is_refused_if_its_object_is_too_large_to_keep(tmp_path):
    @activity
    def file(ticket: Ticket) -> None:
        return None

    codec = Offload(tmp_path / "blobs", threshold=2_000)
    with Engine(tmp_path / "state", [flow, file], codec=codec, max_value_size=10_000) as engine:
        engine.start(flow(5_000)).result(10)
        with pytest.raises(WorkflowFailed, match=r"\.id: it differs each time"):
            engine.start(flow(20_000)).result(10)


def test_start_refuses_invalid_plain_data_that_would_be_offloaded(tmp_path):
    @workflow
    async def triage(ctx, ticket: Ticket): ...

    blobs, named = tmp_path / "blobs", workflow.named("triage")
    with Engine(tmp_path / "state", [triage], codec=Offload(blobs, threshold=2_000)) as engine:
        with pytest.raises(BadValue, match=r"ticket\.id"):
            engine.start(named({"body": "x" * 5_000, "id": 5}))
        engine.start(named({"body": "x" * 5_000})).result(10)


class Export(BaseModel):
    out: NewPath


def test_a_start_may_be_repeated_once_a_check_has_lapsed(tmp_path):
    @workflow
    async def export(ctx, job: Export):
        return await ctx.receive("go")

    def call(name="out"):
        return workflow.named("export")({"out": str(tmp_path / name)})

    with Engine(tmp_path / "state", [export]) as engine:
        engine.start(call(), "it")
        (tmp_path / "out").touch()
        engine.start(call(), "it")
        assert engine.start(call(), "it", if_exists="attach", signal=("go", 1)).result(10) == 1
        for name, id, rule in (
            ("state", "it", "same"),
            ("out", "new", "same"),
            ("out", "it", "replace"),
        ):
            with pytest.raises(BadValue, match="path_exists"):
                engine.start(call(name), id, if_exists=rule)
