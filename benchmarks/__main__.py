"""Runs each workload on each subject in turn, each time in a new process, and prints medians."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict

#: Each workload, and the subjects that have it.
WORKLOADS = {
    "chain": ("engine", "floor", "scaling"),
    "latency": ("engine", "floor"),
    "fanout": ("engine", "floor"),
    "long": ("engine", "floor"),
    "sleepers": ("engine",),
    "cpu": ("scaling",),
    "waiting": ("scaling",),
    "footprint": ("engine",),
}


def measure(subject, workload):
    command = [sys.executable, "-m", "benchmarks.one", subject, workload]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    for workload in options.workloads or WORKLOADS:
        samples = defaultdict(list)
        for _ in range(options.rounds):
            for subject in WORKLOADS[workload]:
                for unit, number in measure(subject, workload).items():
                    samples[unit, subject].append(number)
        for (unit, subject), numbers in sorted(samples.items()):
            median = figure(statistics.median(numbers))
            spread = f"({figure(min(numbers))} to {figure(max(numbers))})"
            print(f"{workload:<12}{subject:<10}{median:>10} {unit:<20}{spread}", flush=True)


if __name__ == "__main__":
    main()
