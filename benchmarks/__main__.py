"""Measures this engine, the floor and the peers in turn, each time in a new process."""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.peers import installed
from benchmarks.plan import CASES, PEERS, SUBJECTS, WORKLOADS
from benchmarks.results import Results


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--rounds", type=int, default=5, metavar="N", help="slow workloads get fewer (default 5)")
    add("--json", type=Path, metavar="FILE", help="write every sample here")
    add("--chart", type=Path, metavar="FILE", help="draw the chart, as in docs/performance.svg")
    add("--only", action="append", choices=SUBJECTS, help="just this subject; may be repeated")
    add("--limit", type=float, default=300, metavar="SECONDS", help="for one measurement")
    add("--tiny", action="store_true", help="only check that the workloads run")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}; --help lists them")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for file in filter(None, (options.json, options.chart)):
        if not file.parent.is_dir():
            parser.error(f"cannot write {file}: there is no folder {file.parent}")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib; `make bench-peers` installs it")
    return options


def measure(case, size, limit):
    command = [sys.executable, "-m", "benchmarks.one", case.module, case.function]
    command += [str(size)] if size else []
    # With a folder and a process group of its own, even one that is cut short leaves nothing.
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, env={**os.environ, "TMPDIR": folder}, process_group=0
        ) as process,
    ):
        try:
            output, _ = process.communicate(timeout=limit)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return json.loads(output.splitlines()[-1])


def run(cases, options):
    """Each round visits every case, so that a drift in the machine's speed falls on all alike."""
    results, failures = Results(), {}
    for number in range(options.rounds):
        for case in cases:
            if number % case.every or case in failures:
                continue
            print(f"round {number + 1}: {case.workload} on {case.subject}", file=sys.stderr)
            size = case.tiny if options.tiny else case.size
            try:
                results.add(case, measure(case, size, options.limit))
            except subprocess.TimeoutExpired:
                failures[case] = f"took over {options.limit:g} s"
            except subprocess.CalledProcessError as error:
                failures[case] = f"failed with status {error.returncode}"
    return results, [f"{case.workload} on {case.subject} {why}" for case, why in failures.items()]


def main():
    options = parse()
    cases = [
        case
        for case in CASES
        if case.workload in (options.workloads or WORKLOADS)
        and case.subject in (options.only or SUBJECTS)
    ]
    setup = {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
    }
    for peer in sorted({case.subject for case in cases}.intersection(PEERS)):
        try:
            setup[peer] = installed.versions(peer)
        except installed.NotInstalled as missing:
            setup[peer] = f"not installed (no {missing}); run `make bench-peers`"
            cases = [case for case in cases if case.subject != peer]
    print(*(f"{name}: {text}" for name, text in setup.items()), sep="\n", flush=True)

    results, failures = run(cases, options)
    print("", *results.lines(), *failures, sep="\n")
    if not options.tiny:
        print("", *targets.table(results), sep="\n")
    if options.json:
        record = {"setup": setup, "samples": results.samples, "failures": failures}
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    if options.chart:
        from benchmarks import chart

        chart.draw(results, options.chart)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
