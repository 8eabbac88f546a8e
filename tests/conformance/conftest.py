"""Every test that takes `host` runs on both engines, and expects the same of them."""

import contextlib
import threading

import pytest

from tests.command import Shell
from tests.conformance.hosts import Embedded, Temporal, dev_server


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


@pytest.fixture
def temporal(temporal_address):
    with contextlib.closing(Temporal(temporal_address)) as host:
        yield host


@pytest.fixture
def embedded(store, replay_equals_live):
    with contextlib.closing(Embedded(store)) as host:
        yield host


@pytest.fixture(params=["embedded", pytest.param("temporal", marks=pytest.mark.temporal)])
def host(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def gate(host):
    """Holds activities up, and lets them go before the engine closes."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def shell(host, tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips", False) and "skipped" in reporter.stats:
        reporter.write_line("\nA scenario was skipped, and every one must run on both engines.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped.")
