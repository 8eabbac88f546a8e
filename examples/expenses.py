"""An expense waits for a decision, and is paid if it is approved. `web.py` is its HTTP front."""

from datetime import timedelta

from durable_actors import Context, Retry, Signal, TimedOut, activity, current_activity, workflow

decision = Signal("decision", bool)


@activity(retry=Retry(attempts=5))
def pay(person: str, cents: int) -> None:
    me = current_activity()
    me.log.info("paying %d cents to %s, with the idempotency key %s", cents, person, me.key)


@workflow
async def expense(ctx: Context, person: str, cents: int) -> str:
    try:
        approved = await ctx.receive(decision, timeout=timedelta(days=14))
    except TimedOut:
        return "expired"
    if not approved:
        return "rejected"
    await pay(person, cents)
    return "paid"
