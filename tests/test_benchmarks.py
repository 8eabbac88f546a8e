"""The benchmarks run and report. Nothing here depends on how fast they are."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import targets
from benchmarks.plan import CASES
from benchmarks.results import Results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def bench(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "--tiny", "--rounds=1", *arguments],
        cwd=Path(__file__).parents[1],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("workload", ["chain", "latency", "fanout", "long"])
def test_a_workload_runs_on_the_engine_and_the_floor(workload, tmp_path):
    file = tmp_path / "run.json"
    done = bench(workload, "--only=engine", "--only=floor", f"--json={file}")
    assert done.returncode == 0, done.stderr
    subjects, *_ = json.loads(file.read_text())["samples"][workload].values()
    assert list(subjects) == ["engine", "floor"]


@pytest.mark.parametrize(
    "workload", [case.workload for case in CASES if case.module.startswith("actors.")]
)
def test_a_workload_on_actors_gives_the_figures_that_its_target_needs(workload, tmp_path):
    file = tmp_path / "run.json"
    done = bench(workload, "--only=engine", f"--json={file}")
    assert done.returncode == 0, done.stderr
    medians = [median for each in targets.TARGETS for median in (each.top, each.bottom)]
    needed = {median.unit for median in medians if median.workload == workload}
    assert needed and needed <= json.loads(file.read_text())["samples"][workload].keys()


def test_a_peer_that_is_not_installed_is_reported_as_such(tmp_path):
    if Path(sys.executable).with_name("restate-server").exists():
        pytest.skip("Restate is installed beside this interpreter")
    done = bench("chain", "--only=restate", PATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "restate: not installed" in done.stdout


def test_a_measurement_past_its_limit_is_stopped_and_reported():
    done = bench("footprint", "--only=engine", "--limit=0.01")
    assert done.returncode == 1
    assert "footprint on engine took over 0.01 s" in done.stdout


def test_a_target_is_judged_against_the_best_peer_that_was_measured():
    results = Results()
    figures = {
        "engine": {"activities/s": 1000, "p50 ms": 1},
        "dbos": {"activities/s": 10, "p50 ms": 6},
        "restate": {"activities/s": 100, "p50 ms": 9},
    }
    for case in CASES:
        if case.workload in ("chain", "latency"):
            results.add(case, figures.get(case.subject, {}))
    rows = {name: rest for name, _, *rest in (each.row(results) for each in targets.TARGETS)}
    assert rows["`chain` / best peer"] == ["10 (restate)", "missed, without temporal"]
    assert rows["`latency` p50, best peer / ours"] == ["6 (dbos)", "holds, without temporal"]
    assert rows["`chain` / the floor"] == ["", "not measured"]
