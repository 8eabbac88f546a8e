"""A kill keeps what the kernel has cached and a power cut does not, so this reads system calls."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.machine import unavailable

ROUNDS = 5

# Each word travels in one request or result, so the trace shows which write made it durable.
PROGRAM = """
import functools, os, sys, lmdb
from durable_actors import Context, Engine, activity, workflow

if sys.argv[2] != "synced":
    lmdb.open = functools.partial(lmdb.open, **{sys.argv[2]: False})

def show(word):
    os.write(1, f"shown {word}".encode())

@activity
def act(word: str) -> str:
    show(word)
    return word.replace("task", "result")

@workflow
async def flow(ctx: Context, n: int, word: str) -> str:
    await ctx.receive("go")
    return await act(await act(f"task-{n}-word"))

with Engine(sys.argv[1], [flow, act]) as engine:
    for n in range(int(sys.argv[3])):
        handle = engine.start(flow(n, f"start-{n}-word"))
        show(f"start-{n}-word")
        handle.send("go", f"signal-{n}-word")
        show(f"signal-{n}-word")
        handle.result()
"""


def trace(tmp_path, mode):
    """The calls in order: each "shown" as it begins, and the others as they end."""
    output = tmp_path / "trace"
    calls = "/^(openat|p?writev?(64|2)?|f(data)?sync|rename(at2?)?)$"
    strace = ["strace", "-f", "-y", "-s", "65536", "-e", f"trace={calls}", "-o", output]
    if not shutil.which("strace") or subprocess.run([*strace, "true"], check=False).returncode:
        unavailable("strace is missing, or may not trace here")
    program = [sys.executable, "-c", PROGRAM, tmp_path / "new" / "state", mode, str(ROUNDS)]
    subprocess.run([*strace, *program], check=True, stdout=subprocess.DEVNULL)
    begun = {}
    for line in output.read_text().splitlines():
        thread, call = line.split(maxsplit=1)
        if call.endswith("<unfinished ...>") and '"shown ' not in call:
            begun[thread] = call.removesuffix(" <unfinished ...>")
        elif not call.startswith("<..."):
            yield call
        elif thread in begun:
            yield begun.pop(thread) + call.partition("resumed>")[2]


def shown_too_soon(calls):
    """A commit is durable once its pages are synced, and after that the header that names them."""
    written, synced, named, durable = set(), set(), set(), set()
    self_syncing, shown, early = set(), [], []
    for call in calls:
        descriptor = re.match(r"\w+\((\d+)<[^>]*/data\.mdb>", call)
        if opened := re.match(r"openat.* = (\d+)<.*/data\.mdb>$", call):
            (self_syncing.add if "O_DSYNC" in call else self_syncing.discard)(opened[1])
        elif word := re.match(r'write\(1<.*"shown (\S+)"', call):
            shown.append(word[1])
            if word[1] not in durable:
                early.append(word[1])
        elif descriptor and re.match(r"f(data)?sync.* = 0$", call):
            synced |= written
            durable |= named
        elif descriptor and int(call.rpartition("= ")[2]) < 512:
            named |= synced
            if descriptor[1] in self_syncing:
                durable |= named
        elif descriptor:
            written.update(re.findall(r"(?:start|signal|task|result)-\d+-word", call))
    assert len(shown) == 4 * ROUNDS
    return early


def test_nothing_is_acknowledged_or_dispatched_before_it_is_synced(tmp_path):
    calls = list(trace(tmp_path, "synced"))
    assert not shown_too_soon(calls)

    first = next(n for n, call in enumerate(calls) if '"shown ' in call)
    marked = next(n for n, call in enumerate(calls) if re.match(r"rename.*format\.new", call))

    def synced(some):
        return {found[1] for call in some if (found := re.match(r"fsync\(\d+<(.*)>.* = 0", call))}

    store = tmp_path.resolve() / "new" / "state"
    needed = (store / "data.mdb", store / "format.new", store, store.parent, store.parent.parent)
    assert synced(calls[:marked]) >= set(map(str, needed))
    assert str(store) in synced(calls[marked:first])


@pytest.mark.parametrize("turned_off", ["sync", "metasync"])
def test_the_trace_shows_a_missing_sync(tmp_path, turned_off):
    assert shown_too_soon(trace(tmp_path, turned_off))
