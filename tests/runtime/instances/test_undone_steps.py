"""A step that a bug or a redrive has undone can be taken again, although a check has lapsed."""

import tracemalloc
from random import Random

import pytest
from pydantic import BaseModel, FilePath

from durable_actors import Blocked, Signal, WorkflowFailed, activity, workflow
from durable_actors.codecs import Offload
from durable_actors.hosts.reader import Reader
from tests.waiting import until, waiting_on


class Upload(BaseModel):
    path: FilePath
    note: str = ""


def version(error):
    @workflow(name="flow")
    async def flow(ctx) -> str:
        await ctx.receive("go")
        upload = await ctx.receive(Signal("upload", Upload))
        if error is not None:
            raise error
        return upload.path.name

    return flow


@pytest.mark.parametrize("unread", [0, 40], ids=["history", "backlog"])
@pytest.mark.parametrize(
    ("error", "size"), [(KeyError, 0), (ValueError, 0), (ValueError, 5000)], ids=str
)
def test_a_signal_that_was_valid_is_taken_again(open_engine, tmp_path, error, size, unread):
    (path := tmp_path / "file").touch()
    codec = Offload(tmp_path / "blobs", threshold=1000)
    handle = open_engine(flow := version(error), codec=codec).start(flow())
    for _ in range(unread):
        handle.send("other")
    handle.send("upload", {"path": str(path), "note": "x" * size})
    handle.send("go")
    with pytest.raises((Blocked, WorkflowFailed)):
        handle.result(10)
    path.unlink()
    handle = open_engine(flow := version(None), codec=codec).get(handle.id)
    if error is ValueError:
        handle.redrive()
    until(lambda: handle.info().status == "completed")
    assert handle.result() == "file"


@pytest.mark.no_audit
def test_neither_a_redrive_nor_a_check_holds_all_of_a_conversation_at_once(open_engine, store):
    @activity
    def answer(said: list[str]) -> None: ...

    @workflow
    async def chat(ctx):
        said = []
        for turn in range(200):
            said.append(Random(turn).randbytes(1000).hex())
            await answer(said)
        raise ValueError(await ctx.receive("go"))

    def peak_of(action):
        tracemalloc.start()
        try:
            action()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    handle = open_engine(chat, answer).start(chat())
    waiting_on(handle, "signal")
    with Reader(store) as reader:
        read = peak_of(lambda: [sum(1 for _ in history) for _, history in reader.open_runs()])
    handle.send("go")
    assert max(read, peak_of(handle.redrive)) < 15_000_000  # the arguments come to 40 MB
    until(lambda: handle.info().status == "failed")
    assert handle.info().run == 2
