import signal

import pytest

pytest.register_assert_rewrite("tests.audit")

from durable_actors import Engine  # noqa: E402
from durable_actors.runtime.clock import SystemClock  # noqa: E402
from durable_actors.runtime.loop.loop import Loop  # noqa: E402
from tests.audit import audited  # noqa: E402

# A shell starts background jobs with SIGINT ignored, and programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def replay_equals_live(request, monkeypatch):
    mismatches = []
    if not request.node.get_closest_marker("no_audit"):
        monkeypatch.setattr(Loop, "act", audited(mismatches.append))
    yield
    assert not mismatches, mismatches[0]


@pytest.fixture(autouse=True)
def synchronised_clock(monkeypatch):
    """A test that moves the clock must not depend on whether this machine's is synchronised."""
    monkeypatch.setattr(SystemClock, "is_synchronised", lambda clock: True)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def open_engine(store, replay_equals_live):
    """Opens an engine on the test's store. Calling it again is a restart."""
    engines = []

    def open_engine(*code, **settings):
        while engines:
            engines.pop().close(grace=0)
        engines.append(Engine(store, code, **settings))
        return engines[0]

    yield open_engine
    while engines:
        engines.pop().close(grace=0)
