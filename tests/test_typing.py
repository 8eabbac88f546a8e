"""What `mypy --strict` makes of a user's code. It must complain of the marked lines alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
from durable_actors import Context, Engine, Retry, Signal, activity, workflow

approved = Signal("approved", str)

@activity(retry=Retry(attempts=5), timeout=600)
def flash(device: str, version: str) -> None: ...

@workflow
async def rollout(ctx: Context, devices: list[str], version: str) -> str:
    await flash(devices[0], version)
    approver = await ctx.receive(approved, timeout=24 * 3600)
    await ctx.gather(*(flash(d, version) for d in devices[1:]), limit=20)
    return approver

with Engine("state", [rollout, flash]) as engine:
    handle = engine.start(rollout(["a", "b"], "2.0"), id="fw-2.0")
    handle.send(approved, "ops")
    print(handle.result())

from abc import ABC, abstractmethod
from typing import assert_type
from durable_actors import Flow

assert_type(handle.result(), str)

class Payments(ABC):
    @activity(timeout=5)
    @abstractmethod
    def charge(self, cents: int) -> bool: ...

class Bank(Payments):
    @activity
    def charge(self, cents: int) -> bool:
        return True

@activity
async def fetch(url: str) -> bytes:
    return b""

@workflow
def generator(ctx: Context, url: str) -> Flow[int]:
    body = yield from fetch(url)
    assert_type(body, bytes)
    return len(body)

from durable_actors import Actor, Table, method

class Account(Actor, version=2):
    balance: int = 0
    payouts: Table[int, bytes]

    @method
    def deposit(self, ctx: Context, cents: int) -> int:
        self.balance += cents
        return self.balance

    @method(timeout=5)
    async def pay_out(self, ctx: Context, url: str) -> bytes:
        async with ctx.lock(other := Account.at("other")):
            assert_type(await other.deposit(1), int)
        ctx.set_alarm("again", self.pay_out(url), 60)
        self.payouts[0] = await fetch(url)
        return next(self.payouts.scan(reverse=True))[1]

    @method(readonly=True)
    def total(self, ctx: Context) -> int:
        return self.balance

ann = Account.at("ann")
assert_type(engine.ask(ann.total()), int)
assert_type(engine.ask(ann.pay_out("url"), key="k"), bytes)
assert_type(engine.atomic(ann.deposit(1), ann.total()), list[int])
assert_type(next(engine.actors(Account)).inbox, int)
ann.deposit("five")  # rejected
ann.blance = 5  # rejected

@workflow(timeout=60)
def plain(ctx: Context) -> float:
    return 1.0

@workflow
async def checkout(ctx: Context) -> None:
    assert_type(await Payments.charge(5), bool)
    assert_type(await ctx.receive(approved), str)
    assert_type(await ctx.gather(fetch("a"), fetch("b")), list[bytes])
    assert_type(await generator("a"), int)
    await flash("a", 2)  # rejected
    await flash("a")  # rejected
    await Payments.charge("5")  # rejected
    await ctx.send("other", approved, 1)  # rejected

Engine("state", [checkout, Bank()])
assert_type(engine.start(generator("a")).result(), int)
assert_type(engine.start(plain()).result(), float)
engine.start(rollout("a", "2.0"))  # rejected
handle.send(approved, 1)  # rejected

from durable_actors import Query, Update

total = Query("total", int)
add = Update("add", int, args=[int])

@workflow
async def counter(ctx: Context) -> None:
    async def slowly(amount: int) -> int:
        return amount

    def wrongly(amount: int) -> str:
        return ""

    ctx.on_query(total, lambda: 1)
    ctx.on_update(add, slowly)
    ctx.on_update(add, lambda amount: 1, validate=lambda amount: amount > 0)
    ctx.on_signal(approved, wrongly)  # rejected
    ctx.on_query(total, wrongly)  # rejected
    ctx.on_update(add, wrongly)  # rejected

assert_type(handle.query(total), int)
assert_type(handle.update(add, 1, key="k"), int)
assert_type(handle.update_result("k", add), int)
handle.query(add)  # rejected

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol
from durable_actors import AsyncClient, AsyncHandle, Client, Firing, Handle, HistoryEvent, Info

closed = Signal("closed", None)

def blocking(client: Client) -> None:
    handle = client.start(plain())
    assert_type(handle, Handle[float])
    assert_type(client.start_many([plain()]), list[Handle[float]])
    assert_type(client.start_many({"a": generator("a")}), list[Handle[int]])
    assert_type(client.get("a"), Handle[Any])
    assert_type(client.instances(status="running"), Iterator[Info])
    assert_type(client.schedules.trigger("a"), Firing)
    assert_type(handle.history(), Iterator[HistoryEvent])
    assert_type(handle.query("total"), Any)
    assert_type(handle.update("add", 1), Any)
    assert_type(handle.update_result("k"), Any)
    wider: Handle[object] = handle
    handle.send(closed)
    handle.send("anything", 1, key="k")
    handle.send(approved)  # rejected
    handle.result(limit=1)  # rejected
    client.schedules.create("a", plain(), overlap="never")  # rejected
    narrower: Handle[str] = handle  # rejected
    text: str = handle.query(total)  # rejected

async def awaiting(client: AsyncClient) -> None:
    handle = await client.start(plain())
    assert_type(handle, AsyncHandle[float])
    assert_type(await client.start_many([plain()]), list[AsyncHandle[float]])
    assert_type(await client.get("a"), AsyncHandle[Any])
    assert_type(client.instances(status="running"), AsyncIterator[Info])
    assert_type(await client.schedules.trigger("a"), Firing)
    assert_type(asyncio.create_task(handle.result()), asyncio.Task[float])
    assert_type(handle.history(), AsyncIterator[HistoryEvent])
    assert_type(await handle.query(total), int)
    assert_type(await handle.query("total"), Any)
    assert_type(await handle.update(add, 1, key="k"), int)
    assert_type(await handle.update("add", 1), Any)
    assert_type(await handle.update_result("k", add), int)
    assert_type(await handle.update_result("k"), Any)
    await handle.send(approved, "ops")
    await handle.send(closed)
    await handle.send(approved, 1)  # rejected
    await handle.send(approved)  # rejected
    await handle.query(add)  # rejected
    await client.start(plain)  # rejected
    handle.cancel()  # rejected

class Counting(Client):
    def retry_now(self) -> int:
        return super().retry_now() + 1

    def status(self) -> str:  # rejected
        return ""

class AsyncCounting(AsyncClient):
    async def retry_now(self) -> int:
        return await super().retry_now() + 1

class Cancellable(Protocol):
    def cancel(self) -> None: ...

cancellable: Cancellable = handle
"""


@pytest.mark.timeout(240)
def test_mypy_infers_results_and_rejects_only_the_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Silent imports are how mypy treats an installed package.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    env = os.environ | {"MYPYPATH": os.pathsep.join(map(str, [ROOT, ROOT / "broker"]))}
    env.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    errors = {int(line) for line in re.findall(r"^program\.py:(\d+): error", done.stdout, re.M)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    marked = {number for number, line in lines if line.endswith("# rejected")}
    assert errors == marked, done.stdout + done.stderr
