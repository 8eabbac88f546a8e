"""Both ends of remote calls."""

import sys
from dataclasses import dataclass
from pathlib import Path

from durable_actors import (
    ChildFailed,
    Engine,
    Remotes,
    activity,
    current_activity,
    remote,
    workflow,
)


@dataclass
class Square:
    of: int
    value: int


@activity
def note(folder: str, number: int) -> None:
    with Path(folder, "notes").open("a") as file:
        file.write(f"{number} {current_activity().key}\n")


@workflow(fail_on=(KeyError,))
async def square(ctx, folder: str, number: int) -> Square:
    await note(folder, number)
    await ctx.receive("go")
    if number < 0:
        raise KeyError(number)
    return Square(number, number * number)


@workflow
async def ask(ctx, folder: str, number: int) -> int | str:
    try:
        return (await remote("server", square(folder, number))).value
    except ChildFailed as error:
        if error.matches(KeyError):
            return "no such key"
        raise


@workflow
async def leave(ctx, folder: str) -> None:
    ctx.call(remote("server", square(folder, 1)))
    await ctx.receive("go")


if __name__ == "__main__":
    store, address, *key = sys.argv[1:]
    if key:
        engine = Engine(store, [ask, Remotes({"server": (address, key[0])})])
    else:
        engine = Engine(store, [square, note], listen=address)
    sys.stdin.read()  # so that it ends with the test, however that ends
    engine.close(0)
