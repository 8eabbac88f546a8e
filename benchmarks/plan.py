"""What a run measures: each workload, on which subjects, at what size and how often."""

from typing import NamedTuple

PEERS = ("dbos", "restate", "temporal")
SUBJECTS = ("engine", "floor", *PEERS)


class Case(NamedTuple):
    workload: str
    subject: str
    module: str
    function: str
    size: int | None
    #: The size that only shows that the case works.
    tiny: int | None
    #: A slow case is measured in one round of this many.
    every: int = 1


def shared(workload, size, tiny, subjects=SUBJECTS):
    return [
        Case(workload, name, f"peers.{name}" if name in PEERS else name, workload, size, tiny)
        for name in subjects
    ]


def alone(workload, function, size, tiny, every=1):
    return Case(workload, "engine", *function.rsplit(".", 1), size, tiny, every)


CASES = [
    *shared("chain", 1000, 10, ("engine", "floor", "restate")),
    # At their rates, 1,000 instances would take up a third of the whole run.
    *shared("chain", 200, 10, ("dbos", "temporal")),
    alone("chain_model", "values.chain_model", 1000, 10),
    *shared("chain_model", 1000, 10, ("restate",)),
    *shared("chain_model", 200, 10, ("dbos", "temporal")),
    alone("chain_dataclass", "values.chain_dataclass", 1000, 10),
    alone("chain_dict", "values.chain_dict", 1000, 10),
    alone("chain_10k", "engine.chain", 10_000, 20, every=2),
    alone("chain_100k", "engine.chain", 100_000, 30, every=5),
    alone("chain_async", "stress.chain_async", 1000, 10),
    alone("slow_disk", "stress.slow_disk", 1000, 10),
    alone("beside_cpu", "stress.beside_cpu", 1000, 10, every=2),
    alone("chain_worker", "scaling.chain", 1000, 10, every=2),
    *shared("latency", 200, 5),
    alone("loaded_latency", "stress.loaded_latency", 10, 1, every=2),
    *shared("fanout", 1000, 10),
    alone("fanout_100k", "engine.fanout", 100_000, 20, every=2),
    *shared("long", 2000, 200),
    alone("cold_replay", "stress.cold_replay", 100_000, 20, every=5),
    *shared("footprint", None, None, ("engine", *PEERS)),
    alone("sleepers", "stress.sleepers", 5000, 10, every=2),
    alone("values_1kb", "values.blobs", 1000, 1000, every=2),
    alone("values_1mb", "values.blobs", 1_000_000, 1_000_000, every=2),
    alone("fresh_1mb", "values.fresh_blobs", 1_000_000, 1_000_000, every=2),
    alone("conversation", "values.conversation", 400, 5, every=2),
    alone("signals_1", "stress.signals", 1, 1, every=2),
    alone("signals_64", "stress.signals", 64, 64, every=2),
    alone("listing", "stress.listing", 1_000_000, 5000, every=5),
    alone("cpu", "scaling.cpu", 100, 2, every=5),
    alone("waiting", "scaling.waiting", 160, 2, every=5),
    # These sizes are the calls of each caller. Restate gets fewer, and still takes longer.
    alone("asks", "actors.counter.asks", 100, 2),
    *shared("asks", 20, 2, ("restate",)),
    alone("lone_ask", "actors.counter.lone_ask", 1000, 5),
    *shared("lone_ask", 1000, 5, ("restate",)),
    alone("hot_actor", "actors.counter.hot_actor", 500, 2),
    *shared("hot_actor", 30, 2, ("restate",)),
    alone("tell_many", "actors.counter.tell_many", 10, 1),
    alone("old_actor", "actors.growth.old_actor", 1_000_000, 1000, every=5),
    alone("large_table", "actors.growth.large_table", 1_000_000, 1000, every=5),
    alone("many_actors", "actors.growth.many_actors", 1_000_000, 1000, every=5),
]
WORKLOADS = list(dict.fromkeys(case.workload for case in CASES))
