import contextlib

import pytest

from tests.command import Shell
from tests.runtime.conftest import clock  # noqa: F401

APP = """
    import os, time
    from dataclasses import dataclass
    from pathlib import Path
    from durable_actors import Context, activity, workflow

    @activity
    def note(text: str) -> None:
        with open("notes", "a") as notes:
            print(text, file=notes)

    @activity
    def hold() -> None:
        Path("holding").touch()
        while not Path("released").exists():
            time.sleep(0.005)

    @activity
    def shout() -> None:
        print("from print")
        os.system("echo from a child")

    @workflow
    def echo(ctx, text: str, number: int = 0):
        return f"{text} {number}"

    @workflow
    async def held(ctx, name: str, then_wait: bool = False) -> str:
        await note(name)
        await hold()
        if then_wait:
            await ctx.receive("approved")
        return f"done {name}"

    @workflow
    async def waits(ctx):
        await note("[/bold]")
        await ctx.receive("[/red]approved")

    @workflow
    async def staged(ctx):
        ctx.set_progress("[/b]3 of 7")
        await ctx.wait_until(lambda: False)

    @dataclass
    class Point:
        x: int

    @workflow
    async def noisy(ctx) -> Point:
        ctx.log.info("a log line")
        await shout()
        return Point(1)

    @workflow
    def fails(ctx, message: str):
        raise ValueError(message)
"""


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.write("app.py", APP)
        yield shell
