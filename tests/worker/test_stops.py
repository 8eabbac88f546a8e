"""An attempt that raises while its process is stopping is lost, and has not failed."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from signal import SIGINT, SIGTERM

import psutil
import pytest

from durable_actors import (
    AsyncEngine,
    Client,
    Engine,
    Worker,
    WorkflowFailed,
    activity,
    current_activity,
)
from durable_actors.http import over_http
from durable_actors.worker import stops
from tests.command import COMMAND
from tests.waiting import until
from tests.worker import stopping
from tests.worker.stopping import flow

APP = stopping.__file__
SECRET = "s" * 32


@pytest.fixture
def launch(tmp_path):
    """Starts Python in a process group of its own, as a shell does."""
    processes = []

    def launch(*command):
        options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield launch
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def stop(tmp_path):
    def stop(process, number, kill=os.killpg, code=0):
        until((tmp_path / "begun").exists)
        kill(process.pid, number)
        assert "Traceback" not in process.communicate(timeout=20)[1]
        assert process.returncode == code

    return stop


@pytest.fixture
def resume(open_engine):
    """Carries on with an activity that works, and returns the number of its attempt."""

    def resume(name):
        works = activity(lambda *_: current_activity().attempt, name=name.partition(":")[0])
        return open_engine(flow, works, lease=0.1).get("it").result(20)

    return resume


@pytest.fixture
def heard():
    """The test's own process handles both signals, and carries on."""
    heard = []
    before = [signal.signal(each, lambda n, _: heard.append(n)) for each in (SIGINT, SIGTERM)]
    yield heard
    for number, handler in zip((SIGINT, SIGTERM), before, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("host", "name", "number"),
    [
        ("engine", "program", SIGINT),
        ("engine", "async_program", SIGINT),
        ("worker", "program", SIGINT),
        ("async_engine", "async_program", SIGINT),
        ("async_worker", "program", SIGINT),
        ("other_thread", "program", SIGINT),
        ("later_handler", "program", SIGTERM),
        ("loop_handler", "async_program", SIGTERM),
        ("later_loop", "program", SIGTERM),
    ],
)
def test_a_signal_to_the_group_loses_the_attempt(launch, stop, resume, host, name, number):
    stop(launch(sys.executable, APP, host, name), number)
    assert resume(name) == 1


@pytest.mark.parametrize("host", ["later_handler", "loop_handler", "later_loop_handler"])
def test_a_signal_to_the_process_alone_covers_what_its_handler_tears_down(
    launch, stop, resume, host
):
    stop(launch(sys.executable, APP, host, "connection"), SIGTERM, os.kill)
    assert resume("connection") == 1


def test_sigterm_without_a_handler_still_kills(launch, stop, resume):
    stop(launch(sys.executable, APP, "engine", "program"), SIGTERM, code=-SIGTERM)
    assert resume("program") == 1


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("exit_handler", "pool"),
        ("exit_handler", "connection"),
        ("surviving_thread", "pool"),
        ("loop_ends", "rude"),
        ("loop_ends", "on_the_loop"),
    ],
)
def test_the_end_of_the_program_or_its_loop_loses_the_attempt(launch, resume, host, name):
    assert launch(sys.executable, APP, host, name).communicate(timeout=20)[1] == ""
    assert resume(name) == 1


def test_run_is_stopped_and_resumes(launch, stop, resume):
    stop(launch(*COMMAND, "run", APP, "flow", "program", "--id", "it"), SIGINT, code=130)
    assert resume("program") == 1


@pytest.mark.parametrize(
    ("words", "number"),
    [
        (["serve"], SIGTERM),
        (["worker"], SIGTERM),
        (["worker", "--processes", "1"], SIGINT),
        (["worker", "--processes", "1"], SIGTERM),
    ],
)
def test_a_service_is_stopped_with_its_group(
    launch, stop, resume, open_engine, store, words, number
):
    if words != ["serve"]:
        open_engine(flow, threads=0)
    process = launch(*COMMAND, *words, APP)
    with Client(store) as client:
        client.start(flow("program"), "it")
    stop(process, number)
    assert resume("program") == 1


@pytest.mark.parametrize("kind", ["NonRetryable", "BadValue", "KeyError"])
def test_a_final_error_stays_final(launch, stop, resume, kind):
    stop(launch(sys.executable, APP, "engine", f"final:{kind}"), SIGINT)
    with pytest.raises(WorkflowFailed) as failed:
        resume("final")
    assert failed.value.failure.cause.type == kind


def test_even_the_last_attempt_is_lost(launch, stop, resume):
    stop(launch(sys.executable, APP, "engine", "final:OSError"), SIGINT)
    assert resume("final") == 1


SERVER = f"""
import socket, sys, uvicorn
from durable_actors.http import ActivityApp
sys.path.insert(0, {os.path.dirname(APP)!r})
from stopping import program
listening = socket.create_server(("127.0.0.1", 0))
print(listening.getsockname()[1], file=sys.stderr, flush=True)
config = uvicorn.Config(ActivityApp([program], secret={SECRET!r}), log_config=None, ws="none")
uvicorn.Server(config).run([listening])
"""


def test_the_stop_of_an_http_server_loses_the_attempt(launch, stop, resume, open_engine):
    server = launch(sys.executable, "-c", SERVER)
    url = f"http://127.0.0.1:{int(server.stderr.readline())}/"
    engine = open_engine(flow, *over_http(url, [stopping.program], secret=SECRET))
    engine.start(flow("program"), "it")
    stop(server, SIGTERM, code=-SIGTERM)  # uvicorn raises it again once it has shut down
    engine.close()
    assert resume("program") == 1


def test_a_signal_that_reaches_the_child_first_is_waited_for(heard, open_engine, monkeypatch):
    monkeypatch.setattr(stops, "DOUBT", 60)

    @activity(name="it")
    def killed():
        subprocess.run(["sh", "-c", "kill $$"], check=True)

    engine = open_engine(flow, killed)
    engine.start(flow("it"), "it")
    held = engine._parts._runner._executor.held
    until(lambda: any(attempt.failure for attempt in list(held.values())))
    signal.raise_signal(SIGTERM)
    engine.close()
    assert open_engine(flow, activity(lambda: 1, name="it")).get("it").result(20) == 1


def test_a_signal_counts_before_the_main_thread_has_run_its_handler(heard, open_engine):
    near, far = socket.socketpair()

    @activity(name="it")
    def signalled():
        signal.pthread_kill(threading.get_ident(), SIGINT)
        raise OSError

    def run_and_close():
        held = engine._parts._runner._executor.held
        try:
            engine.start(flow("it"), "it")
            until(lambda: any(attempt.failure for attempt in list(held.values())))
            engine.close()
        finally:
            far.close()

    engine = open_engine(flow, signalled)
    # The main thread runs no handler while it waits below.
    threading.Thread(target=run_and_close).start()
    with near:
        near.recv(1)
    assert open_engine(flow, activity(lambda: 1, name="it")).get("it").result(20) == 1
    assert heard == [SIGINT]


def test_a_program_that_carries_on_has_its_failures_count_again(heard, open_engine, monkeypatch):
    monkeypatch.setattr(stops, "LENGTH", 0.2)
    attempts = []

    @activity(name="it")
    def broken():
        if not attempts:
            signal.pthread_kill(threading.get_ident(), SIGINT)
        attempts.append(current_activity().attempt)
        raise OSError("really")

    with pytest.raises(WorkflowFailed, match="OSError: really"):
        open_engine(flow, broken).start(flow("it")).result(20)
    assert attempts == [1, 1]


def test_losses_by_a_stop_back_off(heard, open_engine, monkeypatch, caplog):
    monkeypatch.setattr(stops, "LENGTH", 0.01)
    engine = open_engine(flow, activity(lambda: 1 / 0, name="it"))
    signal.raise_signal(SIGTERM)
    engine.start(flow("it"))
    until(lambda: "attempt 1] was lost 5 times" in caplog.text)


def test_a_signal_from_before_the_opening_is_no_stop(heard, open_engine, tmp_path):
    with Engine(tmp_path / "other"):
        signal.raise_signal(SIGTERM)
        engine = open_engine(flow, activity(lambda: 1 / 0, name="it"))
        with pytest.raises(WorkflowFailed):
            engine.start(flow("it")).result(20)


@pytest.mark.parametrize("how", ["close", "drain"])
def test_a_plain_close_or_a_drain_is_no_stop(open_engine, store, how):
    begun = threading.Event()

    @activity(name="it")
    def broken():
        begun.set()
        until(lambda: worker.status().draining)
        subprocess.run(["sh", "-c", "kill $$"], check=True)

    engine = open_engine(flow, threads=0)
    with Worker(store, [broken], build="old") as worker:
        handle = engine.start(flow("it"))
        begun.wait()
        worker.close() if how == "close" else engine.drain(build="old")
        with pytest.raises(WorkflowFailed, match="CalledProcessError"):
            handle.result(20)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_signal_to_a_forked_child_is_no_stop(heard, open_engine):
    @activity(name="it")
    def forks():
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[SIGTERM])
        child.start()
        child.join()
        raise OSError("really")

    with pytest.raises(WorkflowFailed, match="really"):
        open_engine(flow, forks).start(flow("it")).result(20)


def test_asyncio_still_gets_to_handle_ctrl_c(open_engine):
    async def main():
        signal.raise_signal(SIGINT)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "cancelled"

    before = signal.signal(SIGINT, signal.default_int_handler)
    try:
        open_engine(flow)
        assert asyncio.run(main()) == "cancelled"
    finally:
        signal.signal(SIGINT, before)


@pytest.mark.parametrize("has_handler", [False, True])
def test_closing_leaves_the_process_as_it_was(store, has_handler):
    def state():
        descriptor = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(descriptor)
        handlers = [signal.getsignal(number) for number in (SIGINT, SIGTERM)]
        return descriptor, handlers, psutil.Process().children(), asyncio.all_tasks()

    async def main():
        if has_handler:
            asyncio.get_running_loop().add_signal_handler(SIGTERM, print)
        before = state()
        async with AsyncEngine(store, [flow, activity(lambda: 1, name="it")]) as engine:
            await (await engine.start(flow("it"))).result()
        assert state() == before

    with Engine(store):
        pass  # an earlier test may have closed its engine on another thread, which cannot tidy up
    asyncio.run(main())
