"""Runs seeds for a while, or one seed again."""

import argparse
import itertools
import secrets
import shlex
import sys
import time
import traceback
from collections import Counter

from tests.simulation.violation import Violation
from tests.simulation.world import STRESSES, World

_MOST_FAILURES = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="how long to run")
    parser.add_argument("--first", type=int, help="the seed to count up from (default: random)")
    parser.add_argument("--seed", type=int, nargs="+", help="run only these, and print digests")
    parser.add_argument("--trace", action="store_true", help="with --seed, print all that happens")
    parser.add_argument(
        "--stress", nargs="+", default=[], choices=STRESSES, help="what is to happen often"
    )
    options = parser.parse_args()
    for seed in options.seed or ():
        world = World(seed, print if options.trace else lambda line: None, options.stress)
        print(seed, world.run().digest)
    if not options.seed:
        first = secrets.randbelow(10**9) if options.first is None else options.first
        sys.exit(run_for(options.minutes * 60, first, options.stress))


def run_for(seconds, first, stress):
    again = shlex.join(["--trace", *(["--stress", *stress] if stress else [])])
    events, faults, failures = Counter(), Counter(), 0
    print(f"from seed {first}", flush=True)
    started = time.monotonic()
    for count, seed in enumerate(itertools.count(first), 1):
        world = World(seed, stress=stress)
        try:
            world.run()
        except (Violation, Exception) as error:
            failures += 1
            print(f"seed {seed} FAILED: {traceback.format_exception_only(error)[0][:500].strip()}")
            print(f"  python -m tests.simulation --seed {seed} {again}", flush=True)
        events.update(world.events)
        faults.update(world.faults)
        if (took := time.monotonic() - started) >= seconds or failures == _MOST_FAILURES:
            print(f"{count:,} seeds in {took:.0f} s ({count / took:.1f}/s), {failures} failed")
            break
    for title, counts in (("events", events), ("faults", faults)):
        print(f"{counts.total():,} {title}")
        for kind, number in sorted(counts.items()):
            print(f"  {number:>12,}  {kind}")
    return 1 if failures else 0


if __name__ == "__main__":
    main()
