"""What the store encrypts stays out of logs."""

import logging

import pytest

from durable_actors import Blocked, Retry, WorkflowFailed, activity, workflow
from durable_actors.codecs import Encrypt, Offload

CARD = "4111-1111"


@activity(retry=Retry(attempts=2, first_delay=0))
def parse(card):
    return int(card)


@workflow(retry=Retry(attempts=2, first_delay=0))
async def failing(ctx, card):
    await ctx.race(parse(card))  # nobody looks at its failure, which leaves a note
    raise ValueError(card)


@workflow
async def undoing(ctx, card):
    ctx.undo(parse(card))
    raise ValueError


@workflow
def buggy(ctx, card):
    return {}[card]


@pytest.mark.parametrize("flow", [failing, undoing, buggy], ids=str)
@pytest.mark.parametrize("is_encrypted", [True, False])
def test_messages_reasons_and_notes_are_withheld(open_engine, tmp_path, caplog, flow, is_encrypted):
    caplog.set_level(logging.DEBUG)
    codec = Encrypt({"k": bytes(32)}, "k") if is_encrypted else Offload(tmp_path / "blobs")
    engine = open_engine(flow, parse, codec=codec)
    handle = engine.start(flow(CARD))
    with pytest.raises((WorkflowFailed, Blocked)):
        handle.result()
    assert CARD in handle.info().reason
    assert handle.id in caplog.text
    assert (CARD in caplog.text) != is_encrypted


def test_a_withheld_note_still_says_that_an_undo_failed(open_engine, caplog):
    engine = open_engine(undoing, parse, codec=Encrypt({"k": bytes(32)}, "k"))
    with pytest.raises(WorkflowFailed):
        engine.start(undoing(CARD)).result()
    assert "the undo activity 'parse' failed: ActivityFailed (withheld" in caplog.text
