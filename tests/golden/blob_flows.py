"""The code of `format-1-blobs.tar.xz`, which has a store `state` and its folder `blobs`.

Commit 37a31e6 wrote it, by calling `write()` in an empty directory.
"""

from durable_actors import Context, Engine, activity, workflow
from durable_actors.codecs import Offload

TEXT = "large " * 500


@activity
def shout(text: str) -> str:
    return text.upper()


@workflow
async def keeping(ctx: Context, text: str) -> str:
    return await shout(text + await ctx.receive("go"))


def open_engine(store="state"):
    return Engine(store, [keeping, shout], codec=Offload("blobs", threshold=1000))


def write():
    with open_engine() as engine:
        engine.start(keeping(TEXT), id="open")
        done = engine.start(keeping(TEXT), id="done")
        done.send("go", TEXT)
        done.result()
