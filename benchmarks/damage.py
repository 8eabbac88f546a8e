"""Damages a store in many seeded ways, and checks that an engine never gives a wrong result.

    python -m benchmarks.damage [--cases 1000] [--seed 0] [--mode checked|unchecked]

Each case flips one bit in a page that is in use, or cuts the file. A forked process then opens the
store, reads everything, repeats every start, keyed signal and schedule, which must all be known,
and finishes the open instances. A small store has every page checked when it is opened, and a
large one does not; the mode "unchecked" treats this small one as large.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

from durable_actors import (
    Blocked,
    Context,
    Engine,
    StoreDamaged,
    activity,
    maintenance,
    workflow,
)
from durable_actors.store import inspection
from durable_actors.store.store import Store

TIME_LIMIT = 3
#: "count" is the field of a page that says how many rows it has, whose damage hides some.
KINDS = ("header", "branch", "leaf", "count", "overflow", "free list", "truncation")
#: "refused" is `StoreDamaged` on opening, and "reported" is that or `Blocked` later.
OUTCOMES = ("right", "refused", "reported", "killed", "wrong")
RIGHT, REFUSED, REPORTED, KILLED, WRONG = OUTCOMES

CLOSED, WAITING, JOURNALED = range(0, 12), range(12, 36), range(30, 36)
#: These have nothing recorded yet, and finish only if the store tells the engine to wake them.
IN_FLIGHT, DELAYED = range(36, 40), range(40, 44)
EVERY = range(44)

measured: list[int] = []


def name(n: int) -> str:
    """Ids and keys are long, so that they fill pages of their own."""
    return f"s{n}".ljust(200, ".")


def ballast(n: int) -> bytes:
    return Random(n).randbytes(6_000 if n % 6 == 0 else 300)


@activity
def measure(n: int) -> bytes:
    measured.append(n)
    return ballast(n)


@workflow
async def survey(ctx: Context, n: int) -> list[object]:
    reading = await measure(n)
    if n in IN_FLIGHT or n in DELAYED:
        return [reading]
    return [await ctx.receive("go"), await ctx.receive("note"), reading]


def result_of(n: int) -> list[object]:
    return [ballast(n)] if n in IN_FLIGHT or n in DELAYED else [-n, n, ballast(n)]


def build(path: Path) -> dict[str, list[str]]:
    """Make a store with folded and journaled work. Returns the kinds of event in each history."""
    with Engine(path, [survey, measure]) as engine:
        for n in (*CLOSED, *WAITING):
            handle = engine.start(survey(n), id=name(n))
            while not handle.info().calls_done:
                time.sleep(0.001)
            if n not in JOURNALED:
                handle.send("note", n, key=name(n))
            if n in CLOSED:
                handle.send("go", -n)
                handle.result()
    with Engine(path, [survey], threads=0) as engine:
        for n in (*IN_FLIGHT, *DELAYED):
            engine.start(survey(n), id=name(n), delay=0.5 if n in DELAYED else None)
        for n in WAITING:
            engine.schedules.create(name(n), survey(n), every=10**6)
    with contextlib.closing(Store(path)) as store:
        store.fold()
    with Engine(path, [survey], threads=0) as engine:
        for n in JOURNALED:
            engine.get(name(n)).send("note", n, key=name(n))
        histories = {name(n): [e.kind for e in engine.get(name(n)).history()] for n in EVERY}
    measured.clear()
    return histories


def spans_in_use(data: bytes) -> dict[str, list[range]]:
    """By kind of page, the bytes in use. A page's header is a span apart, so it is often hit."""
    spans: dict[str, list[range]] = defaultdict(list)
    (size,) = struct.unpack_from("=I", data, 40)

    def walk(number: int, is_free_list: bool) -> None:
        base = number * size
        flags, lower, upper = struct.unpack_from("=HHH", data, base + 10)
        kind = "free list" if is_free_list else "branch" if flags & 1 else "leaf"
        spans[kind] += [range(base, base + lower), range(base + upper, base + size)]
        if not is_free_list:
            spans["count"].append(range(base + 12, base + 13))
        for (offset,) in struct.iter_unpack("=H", data[base + 16 : base + lower]):
            length, node_flags, key_size = struct.unpack_from("=IHH", data, base + offset)
            body = base + offset + 8 + key_size
            if flags & 1:
                walk(length, is_free_list)
            elif node_flags & 1:
                start = struct.unpack_from("=Q", data, body)[0] * size
                spans["overflow"] += [range(start, start + 16), range(start, start + 16 + length)]
            elif node_flags & 2:
                walk(struct.unpack_from("=Q", data, body + 40)[0], False)

    newest = max((0, size), key=lambda base: struct.unpack_from("=Q", data, base + 144))
    walk(struct.unpack_from("=Q", data, newest + 80)[0], True)
    walk(struct.unpack_from("=Q", data, newest + 128)[0], False)
    spans["header"] = [range(0, 152), range(size, size + 152)]
    spans["truncation"] = [range((struct.unpack_from("=Q", data, newest + 136)[0] + 1) * size)]
    return spans


def spoil(data: bytes, kind: str, span: range, random: Random) -> tuple[bytes, str]:
    at, bit = random.choice(span), random.randrange(8)
    if kind == "truncation":
        return data[:at], f"cut at {at}"
    flipped = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    return flipped, f"bit {bit} of byte {at}, {at - span.start} into its span"


def exercise(path: Path, histories: dict[str, list[str]]) -> str:
    try:
        engine = Engine(path, [survey, measure], threads=2)
    except StoreDamaged:
        return REFUSED
    reports = []

    @contextlib.contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except (StoreDamaged, Blocked) as error:
            reports.append(error)

    with noting_damage():
        assert sorted(info.id for info in engine.instances()) == sorted(histories), "the listing"
        # Listing wakes no instance, so a lost alarm shows as a hang.
        woken = {name(n) for n in (*IN_FLIGHT, *DELAYED)}
        while woken & {i.id for i in engine.instances(status="running") if i.status == "running"}:
            time.sleep(0.001)
    for n in WAITING:
        with noting_damage():
            engine.schedules.create(name(n), survey(n), every=10**6)
    with noting_damage():
        found = sorted(schedule.id for schedule in engine.schedules.list())
        assert found == sorted(map(name, WAITING)), "the schedules"
    for n in EVERY:
        with noting_damage():
            handle, before = engine.get(name(n)), histories[name(n)]
            assert [e.kind for e in handle.history()][: len(before)] == before, f"history of {n}"
            assert engine.start(survey(n), id=name(n)).info().run_id == handle.info().run_id
            if n in WAITING:
                handle.send("note", n, key=name(n))
                assert len(list(handle.history())) == len(before), f"the key of {n}"
                handle.send("go", -n)
            assert handle.result() == result_of(n), f"result of {n}"
    assert len(set(measured)) == len(measured) and min(measured, default=99) >= IN_FLIGHT.start
    engine.close()
    # A fold writes all over the file, which is when a damaged free list does its harm.
    with noting_damage():
        with contextlib.closing(Store(path)) as store:
            store.fold()
        with Engine(path, [survey], threads=0) as engine:
            if not reports:
                assert len(list(engine.instances(status="completed"))) == len(EVERY), "the index"
                assert all(engine.get(name(n)).result() == result_of(n) for n in EVERY)
    return REPORTED if reports else RIGHT


def in_a_process(action: Callable[..., str], *arguments: object) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(TIME_LIMIT)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(writing, action(*arguments).encode())
        except BaseException as error:
            os.write(writing, f"{WRONG}:{error!r}"[:300].encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        outcome, _, detail = pipe.read().partition(":")
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGALRM:
        return WRONG, "it hung"
    return (KILLED, signal.Signals(-code).name) if code else (outcome, detail)


def verdict(path: Path) -> str:
    return REPORTED if maintenance.verify(path) else RIGHT


def campaign(sound: Path, histories: dict[str, list[str]], seeds: range) -> int:
    """Print a table of outcomes, and return the number of failures."""
    data, case = (sound / "data.mdb").read_bytes(), sound.with_name("case")
    spans, counts, failures = spans_in_use(data), Counter[tuple[str, str]](), 0

    def attempt(content: bytes, action: Callable[..., str], *rest: object) -> tuple[str, str]:
        shutil.copytree(sound, case, ignore=shutil.ignore_patterns("*.mdb", "*.sock"))
        (case / "data.mdb").write_bytes(content)
        try:
            return in_a_process(action, case, *rest)
        finally:
            shutil.rmtree(case)

    assert attempt(data, exercise, histories) == attempt(data, verdict) == (RIGHT, "")
    for seed in seeds:
        random, kind = Random(seed), KINDS[seed % len(KINDS)]
        content, what = spoil(data, kind, random.choice(spans[kind]), random)
        outcome, detail = attempt(content, exercise, histories)
        counts[kind, outcome] += 1
        counts["all", outcome] += 1
        if outcome != RIGHT:
            is_found = attempt(content, verdict)[0] == REPORTED
            failures += outcome == WRONG or not is_found
            if outcome in (KILLED, WRONG) or not is_found:
                found = "verify reports it" if is_found else "VERIFY DOES NOT REPORT IT"
                print(f"seed {seed}, {kind}, {what}: {outcome} ({detail}); {found}", flush=True)
    print(f"{'':12}" + "".join(f"{outcome:>10}" for outcome in OUTCOMES))
    for kind in (*KINDS, "all"):
        print(f"{kind:12}" + "".join(f"{counts[kind, outcome]:10}" for outcome in OUTCOMES))
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description="Flip bits in a store, and cut it.")
    parser.add_argument("--cases", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--mode", choices=("checked", "unchecked"), help="the default is both")
    options, failures = parser.parse_args(), 0
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        histories = build(sound := Path(folder, "sound"))
        for mode, limit in (("checked", inspection.CHECKED_WHOLE), ("unchecked", 0)):
            if options.mode in (None, mode):
                print(f"\n{mode}", flush=True)
                inspection.CHECKED_WHOLE = limit
                seeds = range(options.seed, options.seed + options.cases)
                failures += campaign(sound, histories, seeds)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
