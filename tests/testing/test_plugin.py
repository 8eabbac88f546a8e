import configparser
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

TESTS = """
import sys

def test_first():
    assert not {"durable_actors", "lmdb", "zmq"} & sys.modules.keys()

def test_second(virtual_engine):
    from durable_actors import workflow

    nap = workflow(lambda ctx: ctx.sleep(3600), name="nap")
    virtual_engine([nap]).start(nap()).result()
"""


def test_the_plugin_loads_the_engine_only_for_a_test_that_uses_its_fixture(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    plugin = setup["options.entry_points"]["pytest11"].split()[-1]
    (tmp_path / "test_app.py").write_text(TESTS)
    paths = os.pathsep.join([str(ROOT), str(ROOT / "broker")])
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "pytest", "-p", plugin]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
