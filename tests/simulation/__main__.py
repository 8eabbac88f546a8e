"""Runs seeds for a while, or one seed again."""

import argparse
import itertools
import math
import secrets
import shlex
import sys
import time
import traceback
from collections import Counter

from tests.simulation.actors.clients import WISHES
from tests.simulation.actors.world import ActorWorld
from tests.simulation.violation import Violation
from tests.simulation.world import STRESSES, World

_MOST_FAILURES = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="how long to run")
    parser.add_argument("--count", type=int, help="run this many seeds, however long that takes")
    parser.add_argument("--actors", action="store_true", help="run actors, locks and atomics")
    parser.add_argument("--first", type=int, help="the seed to count up from (default: random)")
    parser.add_argument("--seed", type=int, nargs="+", help="run only these, and print digests")
    parser.add_argument("--trace", action="store_true", help="with --seed, print all that happens")
    parser.add_argument(
        "--stress",
        nargs="+",
        default=[],
        choices=list(dict.fromkeys([*STRESSES, *WISHES])),
        help="what is to happen often",
    )
    options = parser.parse_args()
    kind = ActorWorld if options.actors else World
    for seed in options.seed or ():
        world = kind(seed, print if options.trace else lambda line: None, options.stress)
        print(seed, world.run().digest)
    if not options.seed:
        first = secrets.randbelow(10**9) if options.first is None else options.first
        seconds = math.inf if options.count else options.minutes * 60
        sys.exit(run_for(kind, seconds, options.count, first, options.stress))


def run_for(kind, seconds, most, first, stress):
    flags = ["--trace", *["--actors"] * (kind is ActorWorld)]
    again = shlex.join([*flags, *(["--stress", *stress] if stress else [])])
    events, faults, failures = Counter(), Counter(), 0
    print(f"from seed {first}", flush=True)
    started = time.monotonic()
    for count, seed in enumerate(itertools.count(first), 1):
        world = kind(seed, stress=stress)
        try:
            world.run()
        except (Violation, Exception) as error:
            failures += 1
            print(f"seed {seed} FAILED: {traceback.format_exception_only(error)[0][:500].strip()}")
            print(f"  python -m tests.simulation --seed {seed} {again}", flush=True)
        events.update(world.events)
        faults.update(world.faults)
        took = time.monotonic() - started
        if took >= seconds or count == most or failures == _MOST_FAILURES:
            print(f"{count:,} seeds in {took:.0f} s ({count / took:.1f}/s), {failures} failed")
            break
    for title, counts in (("events", events), ("faults", faults)):
        print(f"{counts.total():,} {title}")
        for kind, number in sorted(counts.items()):
            print(f"  {number:>12,}  {kind}")
    return 1 if failures else 0


if __name__ == "__main__":
    main()
