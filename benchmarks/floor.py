"""The floor: the least that any engine on this stack must do, with no features at all.

Generators are stepped on one thread and activities run on four others. Events are packed with
msgpack, each batch is one synced LMDB commit, and no task leaves before its cause is on disk.
"""

import queue
import struct
import tempfile
import threading
import time

import lmdb
import msgpack

from benchmarks import measures

KEY = struct.Struct(">QI").pack


def work(tasks, inbox):
    while (task := tasks.get()) is not None:
        inbox.put((task[0], msgpack.packb(msgpack.unpackb(task[1]) + 1)))


def flow(steps):
    x = 0
    for _ in range(steps):
        x = yield x
    return x


def run_round(env, tables, tasks, inbox, numbers, steps, width):
    log, heads = tables
    began, live = time.perf_counter(), {}
    for number in numbers:
        live[number] = [flow(steps), 0, 1]  # generator, events so far, results awaited
        inbox.put((number, msgpack.packb(None)))
    while live:
        batch, out = [inbox.get()], []
        while not inbox.empty():
            batch.append(inbox.get())
        with env.begin(write=True) as txn:
            for who, payload in batch:
                state = live[who]
                state[1] += 1
                state[2] -= 1
                txn.put(KEY(who, state[1]), msgpack.packb((1, time.time(), payload)), db=log)
                if state[2]:
                    continue
                try:
                    argument = msgpack.packb(state[0].send(msgpack.unpackb(payload)))
                except StopIteration as stop:
                    measures.check(stop.value, steps)
                    txn.put(KEY(who, 0), msgpack.packb(stop.value), db=heads)
                    del live[who]
                    continue
                state[2] = width
                for _ in range(width):
                    state[1] += 1
                    txn.put(KEY(who, state[1]), msgpack.packb((2, "add", argument)), db=log)
                    out.append((who, argument))
        for task in out:
            tasks.put(task)
    return time.perf_counter() - began


def run(rounds, instances, steps, width):
    """The seconds that each round took."""
    inbox, tasks = queue.SimpleQueue(), queue.SimpleQueue()
    for _ in range(4):
        threading.Thread(target=work, args=(tasks, inbox), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder, 1 << 32, max_dbs=2) as env:
        tables = env.open_db(b"log"), env.open_db(b"heads")
        return [
            run_round(env, tables, tasks, inbox, range(first, first + instances), steps, width)
            for first in range(0, rounds * instances, instances)
        ]


def chain(n=1000):
    return {"activities/s": n * 10 / run(1, n, 10, 1)[0]}


def latency(n=200):
    return measures.percentiles(run(n, 1, 3, 1))


def fanout(n=1000):
    return {"s": run(1, 1, 1, n)[0]}


def long(n=2000):
    return {"s": run(1, 1, n, 1)[0]}
