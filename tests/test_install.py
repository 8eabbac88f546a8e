"""The project as a user gets it: installed with its dependencies, far from this checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "durable_actors", ROOT / "broker/durable_broker"]
PLUGIN = "pytest_durable_actors"


def run(*command, cwd):
    # GIT_DIR and its kin, as a hook sets them, would point git at the real checkout.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=source)
    [built] = (source / "dist").iterdir()
    return built


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy", cwd=source)
    return f"git+{source.as_uri()}"


def sources(package):
    return {p.relative_to(package) for p in package.rglob("*") if p.suffix in (".py", ".typed")}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_works_beside_an_applications_broker_module(tmp_path, requirement):
    source, env, work = tmp_path / "source", tmp_path / "env", tmp_path / "work"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "state")
    shutil.copytree(ROOT, source, ignore=litter)
    venv.create(env, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    run(*pip, "install", "--no-compile", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)

    [installed] = env.glob("lib/*/site-packages")
    [names] = installed.glob("durable_actors-*.dist-info/top_level.txt")
    assert names.read_text().split() == [*(package.name for package in PACKAGES), PLUGIN]
    assert (installed / f"{PLUGIN}.py").exists()
    assert f"durable_actors = {PLUGIN}" in names.with_name("entry_points.txt").read_text()
    for package in PACKAGES:
        assert sources(installed / package.name) == sources(package)

    work.mkdir()
    (work / "broker.py").write_text("NAME = 'the application'\n")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (work / "readme.py").write_text(example)
    assert run(env / "bin/python", "readme.py", cwd=work).splitlines()[-1] == "Hello, Ada!"

    hello = (ROOT / "examples/hello.py").read_text()
    (work / "app.py").write_text(f"{hello}\nfrom broker import NAME\n")
    command = [env / "bin/durable-actors", "run", "app", "hello", "007", "--store", "other"]
    assert run(*command, cwd=work) == "Hello, 007!\n"
