"""The workflows and codecs that these tests share."""

import threading
import time

from durable_actors import (
    ActivityFailed,
    Query,
    Retry,
    Signal,
    Update,
    activity,
    current_activity,
    workflow,
)
from durable_actors.codecs import Offload

MARKER = "xyzzy-plugh"
BIG = MARKER * 500
KEYS = {"old": bytes(32), "new": bytes(range(32))}

go = Signal("go", str)
peek = Query("peek", int)
swap = Update("swap", str)


@activity
def echo(text: str) -> str:
    return text


@activity
async def shout(text: str) -> str:
    return text + "!"


@activity
def zeros(size: int) -> bytes:
    return bytes(size)


@activity(retry=Retry(attempts=2))
def fail(text: str) -> None:
    current_activity().heartbeat(text)
    raise ValueError(text)


@workflow
async def huge(ctx, size: int) -> bytes:
    return await zeros(size)


@workflow
async def child(ctx, text: str) -> str:
    return await shout(text)


@workflow
async def relay(ctx, text: str) -> str:
    ctx.on_query(peek, lambda: len(text))
    first = await child(await echo(text))
    return first + await ctx.receive(go)


@workflow
async def again(ctx, text: str, left: int) -> str:
    if left:
        await ctx.continue_as_new(again(text, left - 1))
    return text


@workflow
async def timed(ctx, text: str) -> str:
    return await echo(text + ctx.now().isoformat()) + await ctx.receive(go)


@workflow
async def gossip(ctx, text: str) -> None:
    ctx.on_update(swap, lambda given: given + text)
    ctx.set_progress(text)
    ctx.publish("news", text)
    heard = await ctx.receive(go)
    try:
        await fail(heard)
    except ActivityFailed as error:
        raise RuntimeError(text) from error


CODE = [echo, shout, zeros, fail, huge, child, relay, again, timed, gossip]


class Gated(Offload):
    def __init__(self, location):
        super().__init__(location, threshold=1000)
        self.entered, self.gate = threading.Event(), threading.Event()
        self.deleted = []

    def delete(self, reference):
        super().delete(reference)
        self.deleted.append(reference)

    def put(self, data):
        if threading.current_thread().name.startswith("durable-actors-codec"):
            self.entered.set()
            assert self.gate.wait(20)
        return super().put(data)


class Slow(Offload):
    """No errand ends within the turn that began it."""

    def get(self, reference):
        if threading.current_thread().name.startswith("durable-actors-codec"):
            time.sleep(0.01)
        return super().get(reference)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def has_marker(folder):
    return any(MARKER.encode() in path.read_bytes() for path in files(folder))
