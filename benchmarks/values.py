"""Workloads with real values: orders, large blobs and a growing conversation."""

import base64
import os
import random
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel

from benchmarks import measures, orders
from benchmarks.engine import warm_engine
from durable_actors import Context, Engine, activity, maintenance, workflow


@dataclass
class Line:
    sku: str
    count: int
    price: Decimal


@dataclass
class Order:
    id: int
    placed: datetime
    lines: list[Line]


def _chain(kind, advance, make, n):
    @activity
    def step(order: kind) -> kind:
        return advance(order)

    @workflow
    async def steps(ctx: Context, order: kind) -> kind:
        for _ in range(10):
            order = await step(order)
        return order

    given = [make(i) for i in range(n)]
    with warm_engine(step, steps) as engine:
        engine.start(steps(given[0])).result()
        began = time.perf_counter()
        results = [handle.result() for handle in engine.start_many(list(map(steps, given)))]
        took = time.perf_counter() - began
    measures.check(results, [make(i + 10) for i in range(n)])
    return {"activities/s": n * 10 / took}


def chain_model(n=1000):
    return _chain(orders.Order, orders.advanced, orders.order, n)


def chain_dataclass(n=1000):
    return _chain(Order, orders.advanced, lambda i: orders.order(i, Order, Line), n)


def chain_dict(n=1000):
    def advanced(order):
        order["id"] += 1
        return order

    return _chain(dict, advanced, lambda i: orders.order(i, dict, dict), n)


_NEXT_BYTE = bytes([*range(1, 256), 0])


@activity
def pass_on(data: bytes, is_changed: bool) -> bytes:
    """A changed result has nothing in common with any value before it."""
    return data.translate(_NEXT_BYTE) if is_changed else data


@workflow
async def carry(ctx: Context, data: bytes, is_changed: bool) -> int:
    for _ in range(10):
        data = await pass_on(data, is_changed)
    return len(data)


def blobs(size=1000, is_changed=False):
    given = [os.urandom(size) for _ in range(min(1000, 20_000_000 // size))]
    with warm_engine(pass_on, carry) as engine:
        began = time.perf_counter()
        handles = engine.start_many([carry(data, is_changed) for data in given])
        results = [handle.result() for handle in handles]
        took = time.perf_counter() - began
    measures.check(results, [size] * len(given))
    return {"activities/s": len(given) * 10 / took}


def fresh_blobs(size):
    return blobs(size, is_changed=True)


class Message(BaseModel):
    role: Literal["user", "assistant"]
    text: str


def _text(number):
    return base64.b64encode(random.Random(number).randbytes(420)).decode()


@activity
def answer(history: list[Message]) -> Message:
    return Message(role="assistant", text=_text(len(history)))


@workflow
async def chat(ctx: Context, turns: int) -> int:
    history = []
    for _ in range(turns):
        history.append(Message(role="user", text=await ctx.receive("say")))
        history.append(await answer(history))
    await ctx.receive("end")
    return sum(len(message.text) for message in history)


def conversation(turns=400):
    with tempfile.TemporaryDirectory() as folder:
        with Engine(folder, [chat, answer]) as engine:
            handle = engine.start(chat(turns), id="chat")
            for turn in range(turns):
                handle.send("say", _text(2 * turn))
                while handle.info().calls_done <= turn:
                    time.sleep(0.001)
        began = time.perf_counter()
        with Engine(folder, [chat, answer]) as engine:
            engine.get("chat").send("end")
            measures.check(text := engine.get("chat").result(), 2 * turns * 560)
            took = time.perf_counter() - began
        allocated, used = maintenance.compact(folder)
    return {"replay s": took, "stored/text": used / text, "file/text": allocated / text}
