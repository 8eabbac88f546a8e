"""Activities that fork, under the command line."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.command import read_until

FORKING = """
    import multiprocessing, os, signal, time

    # Hooks run in the order of their registration, so this is before the command's own.
    os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))

    from durable_actors.cli.processes import interrupts

    interrupts.install()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
    child.start()
    child.join()
    print(child.exitcode, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""

POOLS = """
    import multiprocessing, os, signal, time
    from durable_actors import activity, workflow

    @activity
    def total(n: int) -> int:
        with multiprocessing.get_context("fork").Pool(4) as pool:
            return sum(pool.map(abs, range(n)))

    @workflow
    async def totals(ctx) -> int:
        return sum([await total(10) for _ in range(20)])

    @activity
    def leave_child() -> int:
        if (child := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        return child

    @workflow
    async def parent(ctx) -> int:
        return await leave_child()
"""


def test_a_child_dies_of_a_sigterm_that_comes_right_after_the_fork(cli):
    cli.write("forking.py", FORKING)
    said = subprocess.check_output([sys.executable, cli.folder / "forking.py"], text=True)
    assert said.split() == ["-15", "set()"]


@pytest.mark.parametrize("worker", [None, [], ["--processes", "1"]], ids=str)
def test_an_activity_may_use_a_process_pool(cli, worker):
    cli.write("pools.py", POOLS)
    cli.serve("pools", "--threads", "1" if worker is None else "0")
    if worker is not None:
        cli.start("worker", "pools", *worker)
    assert cli("run", "pools", "totals").stdout.strip() == "900"


def test_a_standby_gets_the_port_though_a_forked_child_lives_on(cli):
    cli.write("pools.py", POOLS)
    first, address = cli.serve("pools", "--listen", "tcp://127.0.0.1:0")
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 20) as peer:
        child = int(cli("run", "pools", "parent").stdout)
        try:
            standby = cli.start("serve", "pools", "--listen", address, "--standby")
            read_until(standby.stderr, "Standing by")
            first.kill()
            assert address in read_until(standby.stderr, "Ready")
            assert peer.makefile("rb").read().startswith(b"\xff")  # the greeting, and then the end
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_forked_child_does_not_keep_the_http_port(cli):
    cli.write("pools.py", POOLS)
    first = cli.start("serve", "pools", "--http", "127.0.0.1:0")
    address = read_until(first.stderr, "Health and metrics").split("//")[1].strip()
    read_until(first.stderr, "Ready")
    child = int(cli("run", "pools", "parent").stdout)
    try:
        first.kill()
        first.wait()
        assert address in read_until(
            cli.start("serve", "pools", "--http", address).stderr, "Health"
        )
    finally:
        os.kill(child, signal.SIGKILL)
