"""A store that an earlier release wrote must open, show what it holds and finish its work."""

from pathlib import Path

import pytest

from durable_actors import WorkflowCancelled, WorkflowFailed, maintenance
from durable_actors.hosts.reader import Reader
from tests.golden import flows
from tests.golden.write import WRITTEN_AT, clock_at, unpack
from tests.waiting import until

#: Each instance's status, and the kinds of what it waits on.
HELD = {
    "activity": ("running", ["activity"]),
    "retry": ("running", ["activity"]),
    "sleep": ("running", ["timer"]),
    "sleep_until": ("running", ["timer"]),
    "signal": ("running", ["signal"]),
    "race": ("running", ["signal", "timer"]),
    "condition": ("running", ["condition"]),
    "update": ("running", ["condition", "condition"]),
    "parent": ("running", ["child"]),
    "child": ("running", ["signal"]),
    "delayed": ("running", ["start"]),
    "rerun": ("running", ["start"]),
    "paused": ("paused", ["signal"]),
    "blocked": ("blocked", ["signal"]),
    "cleanup": ("running", ["signal"]),
    "undos": ("running", ["activity"]),
    "continued": ("running", ["signal"]),
    "redriven": ("running", ["signal"]),
    "patched": ("running", ["signal"]),
    "unpatched": ("running", ["signal"]),
    "completed": ("completed", []),
    "failed": ("failed", []),
    "cancelled": ("cancelled", []),
    "terminated": ("terminated", []),
}
RESULTS = {
    "activity": flows.Order("bolt", 5),
    "retry": (2, 512, True),
    "sleep": 8,
    "sleep_until": 8,
    "signal": ["now", "relayed"],
    "race": None,
    "condition": 10,
    "update": 10,
    "parent": "now",
    "delayed": "late",
    "rerun": "charged",
    "paused": "held",
    "blocked": "held",
    "continued": "now",
    "redriven": "charged now",
    "patched": True,
    "unpatched": False,
    "completed": flows.VALUES,
    "failed": "charged now",
}


ARCHIVES = sorted(Path(__file__).parent.glob("format-?.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name, autouse=True)
def golden(request, store):
    unpack(request.param, store)


def test_it_is_sound_and_can_be_read_without_its_code(store):
    assert maintenance.verify(store) == []
    with Reader(store) as reader:
        infos = {info.id: info for info in reader.instances()}
        assert [info.id for info in reader.instances(tags={"site": "oslo"})] == ["signal"]
    assert {
        id: (info.status, sorted(wait.kind for wait in info.waiting_on))
        for id, info in infos.items()
    } == HELD
    signal = infos["signal"]
    assert (signal.memo, signal.progress) == ({"by": "Ada"}, {"heard": 0})
    assert signal.unread_signals == {"early": 2}
    assert (infos["terminated"].reason, infos["completed"].version) == ("not needed", 2)


def test_every_open_instance_finishes(open_engine):
    outside = flows.Outside(is_up=True)
    with clock_at(WRITTEN_AT + 8 * flows.DAY):
        engine = open_engine(
            *flows.WORKFLOWS, flows.patching, flows.drifting, outside, flows.Remote()
        )
    get = engine.get
    assert get("update").query("total") == get("update").update_result("answered") == 3
    get("signal").send("early", "again", key="once")
    get("condition").update("add", 10, False)
    get("paused").resume()
    get("failed").redrive()
    for id in ("signal", "race", "update", "child", "cleanup", "continued", "redriven"):
        get(id).send("go", "now")
    for id in ("patched", "unpatched", "failed"):
        get(id).send("go", "now")

    assert {id: get(id).result() for id in RESULTS} == RESULTS
    with pytest.raises(WorkflowCancelled):
        get("cleanup").result()
    with pytest.raises(WorkflowFailed, match="sold out"):
        get("undos").result()
    assert sorted(outside.undone) == ["seat", "tidied"]
    assert get("update").update_result("under way") == 10
    assert list(get("signal").stream("news")) == ["one", "two"]
    assert get("signal").info().unread_signals == {"early": 1}
    assert len(get("continued").runs()) == 3
    [fired] = until(lambda: list(engine.instances(tags={"schedule": "weekly"})))
    assert get(fired.id).result() == "tick"
    assert not list(engine.instances(["running", "paused", "blocked"]))
