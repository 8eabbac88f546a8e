"""A run of format 1 replays its past under its own rules, and its new steps block on bugs."""

import re
import tarfile
from pathlib import Path

import pytest

from durable_actors import Blocked, WorkflowFailed, testing
from tests.golden import rule_flows


@pytest.fixture
def engine(store, open_engine, monkeypatch):
    store.mkdir(mode=0o700)
    with tarfile.open(Path(__file__).with_name("format-1-rules.tar.xz")) as archive:
        for member in archive:
            (store / member.name).write_bytes(archive.extractfile(member).read())
    monkeypatch.setattr(rule_flows, "world", {"fee": 1, "is_up": True})
    return open_engine(*rule_flows.CODE)


@pytest.mark.parametrize(
    ("name", "result"),
    [("handling", [2]), ("catching", 7), ("sharing", "branch"), ("grouping", 7), ("account", 99)],
)
def test_its_past_replays_as_it_ran(engine, name, result):
    handle = engine.get(name)
    testing.replay(handle.export().replace(b'"format":2', b'"format":1'), rule_flows.CODE)
    handle.send("go", 7)
    assert handle.result() == result


def test_the_errors_that_its_handler_had_raised_are_still_only_notes(engine):
    handle = engine.get("handling")
    handle.send("buy", {"count": "few"})
    assert re.findall(r"raised (\w+)", " ".join(handle.info().notes)) == [
        "KeyError",
        *["ValueError"] * 2,
    ]


def test_a_bug_in_a_new_step_blocks(engine):
    engine.get("handling").send("buy", {})
    with pytest.raises(Blocked, match="KeyError: 'count'"):
        engine.get("handling").result()


def test_an_undo_that_had_failed_can_be_redriven(engine):
    handle = engine.get("undoing")
    handle.redrive()
    with pytest.raises(WorkflowFailed, match="sold out"):
        handle.result()
    assert [event.kind for event in handle.history()][-2:] == ["activity_completed", "failed"]
