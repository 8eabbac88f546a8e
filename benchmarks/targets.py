"""The speed targets. Each is a ratio of two medians of one run, since only ratios carry over."""

import operator
from fractions import Fraction
from typing import NamedTuple

from benchmarks.plan import PEERS
from benchmarks.results import figure

BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Median(NamedTuple):
    """The best median among some subjects."""

    workload: str
    unit: str
    subjects: tuple[str, ...] = ("engine",)
    per: int = 1

    def read(self, results):
        medians = results.medians(self.workload, self.unit)
        found = [(medians[name] / self.per, name) for name in self.subjects if name in medians]
        return (max if self.unit.endswith("/s") else min)(found, default=None)


class Target(NamedTuple):
    name: str
    top: Median
    bottom: Median
    bound: str
    limit: str

    def row(self, results):
        top, bottom = self.top.read(results), self.bottom.read(results)
        cells = [self.name, f"{self.bound} {self.limit}"]
        # A file system in memory counts no bytes written, which leaves nothing to divide by.
        if not (top and bottom and bottom[0]):
            return [*cells, "", "not measured"]
        ratio = top[0] / bottom[0]
        peer = "".join(f" ({name})" for _, name in (top, bottom) if name in PEERS)
        verdict = "holds" if BOUNDS[self.bound](ratio, Fraction(self.limit)) else "missed"
        if PEERS in (self.top.subjects, self.bottom.subjects):
            measured = results.of(self.top.workload, self.top.unit).keys()
            measured |= results.of(self.bottom.workload, self.bottom.unit).keys()
            if absent := [name for name in PEERS if name not in measured]:
                verdict += f", without {' and '.join(absent)}"
        return [*cells, figure(ratio) + peer, verdict]


def rate(workload, subjects=("engine",)):
    return Median(workload, "activities/s", subjects)


def of_chain(name, workload, limit):
    return Target(f"{name} / `chain`", rate(workload), rate("chain"), "at least", limit)


def ahead(name, workload, unit, limit):
    top, bottom = Median(workload, unit, PEERS), Median(workload, unit)
    return Target(f"{name}, best peer / ours", top, bottom, "at least", limit)


def of_dbos(name, unit, limit):
    top, bottom = Median("footprint", unit), Median("footprint", unit, ("dbos",))
    return Target(f"{name} / DBOS", top, bottom, "at most", limit)


def over_restate(name, workload, limit):
    top, bottom = Median(workload, "calls/s"), Median(workload, "calls/s", ("restate",))
    return Target(f"{name} / Restate", top, bottom, "at least", limit)


def stays_flat(name, workload):
    top, bottom = Median(workload, "large CPU µs/call"), Median(workload, "small CPU µs/call")
    return Target(name, top, bottom, "at most", "1.5")


TARGETS = [
    Target("`chain` / the floor", rate("chain"), rate("chain", ("floor",)), "at least", "1/5"),
    Target("`chain` / best peer", rate("chain"), rate("chain", PEERS), "at least", "12"),
    Target(
        "`chain_model` / best peer",
        rate("chain_model"),
        rate("chain_model", PEERS),
        "at least",
        "4",
    ),
    of_chain("pydantic models", "chain_model", "1/3"),
    of_chain("dataclasses", "chain_dataclass", "1/3"),
    of_chain("dicts", "chain_dict", "1/3"),
    of_chain("10,000 instances", "chain_10k", "0.7"),
    of_chain("100,000 instances", "chain_100k", "0.7"),
    of_chain("async activities", "chain_async", "0.7"),
    ahead("`latency` p50", "latency", "p50 ms", "5"),
    Target(
        "p99 beside half of full load / unloaded p50",
        Median("loaded_latency", "p99 ms"),
        Median("latency", "p50 ms"),
        "under",
        "25",
    ),
    ahead("`fanout` time", "fanout", "s", "30"),
    Target(
        "cost per activity, 100,000 wide / 1,000 wide",
        Median("fanout_100k", "s", per=100_000),
        Median("fanout", "s", per=1000),
        "at most",
        "2",
    ),
    ahead("`long` time", "long", "s", "4"),
    of_chain("cold replay of 100,000 steps", "cold_replay", "1"),
    Target(
        "bytes per activity, folds included / best peer",
        # The chain of 1,000 instances ends before the first fold.
        Median("chain_10k", "bytes/activity"),
        Median("chain", "bytes/activity", PEERS),
        "under",
        "1",
    ),
    of_chain("20 ms added to each commit", "slow_disk", "0.4"),
    of_chain("beside a CPU-bound activity", "beside_cpu", "0.15"),
    of_dbos("start to first result", "start s", "1/3"),
    of_dbos("idle memory", "idle MB", "1/2"),
    over_restate("`asks`", "asks", "15"),
    Target(
        "`lone_ask` p50, Restate / ours",
        Median("lone_ask", "p50 ms", ("restate",)),
        Median("lone_ask", "p50 ms"),
        "at least",
        "10",
    ),
    over_restate("`hot_actor`", "hot_actor", "50"),
    Target(
        "`tell_many` / `chain`", Median("tell_many", "messages/s"), rate("chain"), "at least", "1.5"
    ),
    stays_flat("cost of a call, after a million messages / at first", "old_actor"),
    stays_flat("cost of a call, with a million rows / ten", "large_table"),
    Target(
        "random calls of a million actors / cached calls",
        Median("many_actors", "random calls/s"),
        Median("many_actors", "cached calls/s"),
        "at least",
        "1/3",
    ),
]


def table(results):
    """The lines of a Markdown table."""
    rows = [["Ratio", "Target", "This run", "Verdict"], *(each.row(results) for each in TARGETS)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
