import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, folder):
    done = subprocess.run([sys.executable, EXAMPLES / name], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_hello_greets_and_ends_by_itself(tmp_path):
    assert output_of("hello.py", tmp_path) == "Hello, Ada!\n"


def test_the_rollout_upgrades_its_fleet(tmp_path):
    assert output_of("rollout.py", tmp_path) == "Approved by ops; upgraded 5 of 5 devices.\n"


def test_the_bank_pays_an_invoice_once_and_declines_a_transfer_whole(tmp_path):
    output = output_of("bank.py", tmp_path)
    assert output.count("ann has 7500, and bob has 2500") == 2
    assert "Declined: the account of cy is frozen." in output
    assert output.endswith(" 7000 left\n")


@pytest.mark.timeout(240)
def test_the_demo_survives_its_kill_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = output_of("demo.py", tmp_path).replace(",", "")
    verified = int(re.search(r"Verified (\d+)", output)[1])
    spared = int(re.search(r"(\d+) files were not done again", output)[1])
    assert 0 < spared < verified
    assert not os.listdir(tmp_path)
