"""What a cluster cannot keep is refused by name."""

import socket

import pytest

from durable_actors import Refused, Unreachable, activity, workflow
from tests.conformance.hosts import Temporal

pytestmark = pytest.mark.temporal


@pytest.fixture
def host(temporal):
    return temporal


@pytest.fixture
def dead_address():
    """Bound, so that nothing else can take it, and not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@workflow
async def waiter(ctx):
    await ctx.receive("go")


@pytest.mark.parametrize("method", ["pause", "redrive", "retry_now"])
def test_steering_that_temporal_lacks_is_refused(host, method):
    handle = host.start(waiter())
    with pytest.raises(Refused, match=method):
        getattr(handle, method)()
    assert handle.info().status == "running"


@pytest.mark.parametrize("option, value", [("concurrency", 1), ("rate", (1, 1))])
def test_limits_across_workers_are_refused_at_start_up(host, option, value):
    @activity(**{option: value})
    def limited():
        pass

    with pytest.raises(Refused, match=option):
        host.open(limited)


@pytest.mark.parametrize("setting, value", [("max_size", 1 << 30), ("keep_runs", 5)])
def test_a_stores_settings_are_refused_at_start_up(host, setting, value):
    with pytest.raises(Refused, match=setting):
        host.open(waiter, **{setting: value})


def test_a_server_that_is_not_there_is_unreachable(dead_address):
    with pytest.raises(Unreachable, match=dead_address), Temporal(dead_address).client() as client:
        client.start(waiter())


def test_the_command_line_names_a_server_that_is_not_there(shell, dead_address):
    shell.write("app.py", "from durable_actors import workflow\n@workflow\ndef w(ctx): ...")
    process = shell.start("run", "app.py", "w", "--temporal", dead_address)
    assert dead_address in process.communicate()[1]
    assert process.returncode != 0
    assert not (shell.folder / "state").exists()
