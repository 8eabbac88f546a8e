"""A redrive never makes up the outcome of a send."""

from durable_actors import Context, testing, workflow
from durable_actors.model.events import CallCompleted
from durable_actors.runtime.tables.messages import Deliver
from durable_actors.runtime.turn.outbox import Outbox


@workflow
async def linger(ctx: Context) -> None:
    await ctx.receive("never")


@workflow
async def sender(ctx: Context) -> None:
    ctx.undo(linger())
    ctx.send("nobody", "news", 1)
    raise ValueError("as planned")


def test_a_send_on_its_way_at_a_terminate_does_not_count_as_delivered(monkeypatch):
    post, settled = Outbox.post, []

    def slow(outbox, message):
        settled.append(getattr(message, "event", None))
        if not isinstance(message, Deliver):
            post(outbox, message)

    monkeypatch.setattr(Outbox, "post", slow)
    with testing.VirtualEngine([sender, linger]) as engine:
        handle = engine.start(sender())
        engine.advance(1)
        handle.terminate()
        handle.redrive()
        engine.advance(1)
    assert settled and not any(isinstance(event, CallCompleted) for event in settled)
