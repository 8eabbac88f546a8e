import pytest

from durable_actors import TimedOut, WorkflowCancelled, WorkflowFailed
from durable_actors.testing import VirtualEngine
from examples.rollout import Fleet, Unhealthy, approved, install, rollout

DEVICES = ["a", "b", "c"]
HOUR = 3600


@pytest.fixture
def fleet():
    return Fleet(DEVICES, "1.0")


@pytest.fixture
def engine(fleet):
    with VirtualEngine([rollout, install, fleet]) as engine:
        yield engine


@pytest.fixture
def handle(engine):
    """A rollout that has waited an hour for its approval."""
    handle = engine.start(rollout(DEVICES, "2.0"))
    engine.advance(HOUR)
    return handle


def versions(fleet):
    return list(fleet.running.values())


def test_only_the_canary_is_upgraded_before_the_approval(engine, fleet, handle):
    assert versions(fleet) == ["2.0", "1.0", "1.0"]
    assert handle.info().progress == "1 of 3 devices"
    engine.restart()
    handle.send(approved, "ops")
    assert handle.result() == "ops"
    assert versions(fleet) == ["2.0"] * 3


def test_the_canary_is_rolled_back_if_nobody_approves(fleet, handle):
    with pytest.raises(WorkflowFailed) as failed:
        handle.result()
    assert failed.value.matches(TimedOut)
    assert versions(fleet) == ["1.0"] * 3
    assert fleet.boots == {"a": 2, "b": 0, "c": 0}


def test_one_bad_device_rolls_all_back(fleet, handle):
    fleet.faults.add(("c", "2.0"))
    handle.send(approved, "ops")
    with pytest.raises(WorkflowFailed) as failed:
        handle.result()
    assert failed.value.matches(Unhealthy)
    assert versions(fleet) == ["1.0"] * 3


def test_a_cancel_rolls_back(fleet, handle):
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result()
    assert versions(fleet) == ["1.0"] * 3


def test_a_reboot_that_could_not_report_is_not_repeated(fleet):
    real, asked = fleet.reboot.fn, []

    def reboot(device, boot):
        real(device, boot)
        asked.append(device)
        if len(asked) == 1:
            raise ConnectionResetError

    with VirtualEngine([install, fleet], mocks={Fleet.reboot: reboot}) as engine:
        engine.start(install("a", "2.0")).result()
    assert (asked, fleet.boots["a"]) == (["a", "a"], 1)
