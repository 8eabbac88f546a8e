"""A store among other readers, and on hosts that refuse things."""

import contextlib
import errno
import os
import shutil
import signal
import struct
import subprocess
import sys
import textwrap
import threading

import pytest

from durable_actors import Context, Refused, StoreDamaged, StoreFull, maintenance, workflow
from durable_actors.hosts.reader import Reader
from durable_actors.model.limits import Urgency
from durable_actors.store import environment, inspection, rows, space
from durable_actors.store.pages import Pages
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store
from tests.command import COMMAND

PRELUDE = """
import contextlib, os, resource, sys, pytest
from durable_actors import StoreFull, maintenance
from durable_actors.model.limits import Urgency
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store
path = sys.argv[1]
"""

FAILING_HEADER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* LMDB writes nothing but its headers with O_DSYNC. */
ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    ssize_t (*real)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    if (getenv("FAIL") && (fcntl(file, F_GETFL) & O_DSYNC)) { errno = EIO; return -1; }
    return real(file, data, size, at);
}
ssize_t pwrite(int file, const void *data, size_t size, off_t at) {
    return pwrite64(file, data, size, at);
}
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def program(source, store):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source), store]


def run(source, store, **variables):
    subprocess.run(program(source, store), check=True, timeout=60, env=os.environ | variables)


def write(opened, number, size=100, urgency=Urgency.PROGRESS):
    opened.put(b"t", number.to_bytes(8), bytes(size))
    opened.commit(urgency)


@contextlib.contextmanager
def reader_process(store, source):
    command = program(source, store)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@workflow
def keep(ctx: Context, data: bytes) -> int:
    return len(data)


@on_linux
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_a_failed_write_of_a_header_is_a_failed_commit(store, tmp_path):
    library = tmp_path / "failing.so"
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(compiler, input=FAILING_HEADER, text=True, check=True)
    source = """
        store = Store(path)
        for key in (b"a", b"b", b"c"):
            store.put(b"t", key, b"kept")
            store.commit()
            reader = Snapshot(path)
            os.environ["FAIL"] = "1"
            for action in (store.commit, store.commit, store.fold):
                store.put(b"t", key, b"lost")
                with pytest.raises(StoreFull, match="refused a write"):
                    action()
                store.rollback()
                assert store.get(b"t", key) == b"kept" and store.get(b"t", b"z") is None
            del os.environ["FAIL"]
            assert reader.get(b"t", b"z") is None
            reader.close()
        os._exit(0)
    """
    run(source, store, LD_PRELOAD=str(library))
    with contextlib.closing(Store(store)) as opened:
        assert dict(opened.scan(b"t")) == dict.fromkeys([b"a", b"b", b"c"], b"kept")


@on_linux
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
@pytest.mark.parametrize(("commits", "size", "is_kept"), [(3, 300_000, False), (40, 10, True)])
def test_a_kill_before_a_failed_header_is_repaired_is_no_damage(
    store, tmp_path, commits, size, is_kept
):
    library = tmp_path / "failing.so"
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(compiler, input=FAILING_HEADER, text=True, check=True)
    source = f"""
        from durable_actors.store.pages import Pages
        store = Store(path)
        for _ in range({commits}):
            store.put(b"t", b"a", b"kept")
            store.commit()
        Pages.disown_after = lambda *arguments: os._exit(0)
        os.environ["FAIL"] = "1"
        store.put(b"t", b"unanswered", bytes({size}))
        store.commit()
        os._exit(1)
    """
    run(source, store, LD_PRELOAD=str(library))
    with contextlib.closing(Store(store)) as opened:
        assert set(dict(opened.scan(b"t"))) == {b"a", *[b"unanswered"] * is_kept}
        write(opened, 0, 100_000)
        opened.fold()
    assert inspection.structural_problems(store) == rows.problems(store) == []


@pytest.mark.parametrize("commits", [3, 30, 300])
@pytest.mark.parametrize("by", [2, 4])
def test_a_last_commit_that_a_wrong_number_hides_is_never_lost_in_silence(store, commits, by):
    with contextlib.closing(Store(store)) as opened:
        for number in range(commits):
            write(opened, number, number % 7 * 3_000)
            if number % 20 == 9:
                opened.fold()
        write(opened, commits)
    with (store / "data.mdb").open("r+b") as file:
        newest = Pages(file).metas[0]
        start = newest.page_size * (newest.transaction % 2)
        numbers = struct.pack("@NN", newest.last_page, newest.transaction)
        file.seek(start + os.pread(file.fileno(), 200, start).rindex(numbers))
        file.write(struct.pack("@NN", newest.last_page, newest.transaction - by))
    with pytest.raises(StoreDamaged):
        Snapshot(store)
    if by == 2:  # which is how a failed write looks too
        with contextlib.closing(Store(store)) as opened:
            assert len(list(opened.scan(b"t"))) == commits + 1
    else:
        with pytest.raises(StoreDamaged):
            Store(store)


def test_killed_readers_that_took_every_slot_hurt_nobody(store):
    source = """
        import lmdb
        env, held = lmdb.open(path, readonly=True), []
        with contextlib.suppress(lmdb.ReadersFullError):
            while True:
                held.append(env.begin())
        os._exit(0)
    """
    with contextlib.closing(Store(store)) as opened:
        write(opened, 0)
        run(source, store)
        assert opened.get(b"t", b"absent") is None
        write(opened, 1)
        run("Snapshot(path).close()", store)


def test_live_readers_leave_a_slot_for_the_engine(store):
    with contextlib.closing(Store(store)) as opened, contextlib.ExitStack() as readers:
        write(opened, 0)
        with pytest.raises(Refused, match="too many readers"):
            for _ in range(environment.MOST_READERS + 1):
                readers.enter_context(contextlib.closing(Snapshot(store)))
        write(opened, 1)
        assert opened.get(b"t", b"absent") is None


@on_linux
def test_a_backup_is_read_on_a_read_only_mount(store, open_engine, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    open_engine(keep).start(keep(b""), id="kept").result()
    maintenance.backup(store, tmp_path / "copy")
    script = (
        'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" '
        '&& "$@" verify --store "$0" && "$@" list --store "$0"'
    )
    command = ["unshare", "-rm", "sh", "-c", script, tmp_path / "copy", *COMMAND]
    assert "kept" in subprocess.check_output(command, text=True, timeout=60)


def test_without_fallocate_the_file_gets_real_blocks_all_the_same(store, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    with contextlib.closing(Store(store)) as opened:
        for number in range(5):
            write(opened, number, 500_000)
        assert opened.space.size == (store / "data.mdb").stat().st_size
    with (store / "data.mdb").open("rb") as file:
        assert file.seek(0, os.SEEK_HOLE) == opened.space.size
    with contextlib.closing(Store(store)) as opened:
        assert len(list(opened.scan(b"t"))) == 5


def test_a_store_grows_with_no_descriptor_left(store):
    source = """
        store = Store(path)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        store.put(b"t", b"k", bytes(3_000_000))
        store.commit()
        store.fold()
    """
    run(source, store)


@on_linux
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_the_end_of_the_address_space_is_a_full_store(store, is_foreseen):
    source = f"""
        from durable_actors.store import space
        store = Store(path)
        can_map = space.can_map
        if not {is_foreseen}:
            space.can_map = lambda size: True
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 40 * 2**20, -1))
        with pytest.raises(StoreFull, match="address space"):
            store.admit(2**25)
        space.can_map = can_map
        with pytest.raises(StoreFull, match="address space"):
            for number in range(1000):
                store.put(b"t", number.to_bytes(8), bytes(100_000))
                store.commit()
                store.fold()
        store.drop(b"t")
        store.commit(Urgency.PURGING)
        store.fold()
        store.put(b"t", b"k", bytes(100_000))
        store.commit()
        store.close()
        Store(path).close()
        assert len(Snapshot(path).get(b"t", b"k")) == 100_000
    """
    run(source, store)


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_reader_keeps_its_moment_while_its_own_process_grows_the_store(store, comes_first):
    with contextlib.closing(Store(store)) as opened:
        for number in range(50):
            write(opened, number)
        opened.fold()
        before = list(opened.scan(b"t"))
    opened = None if comes_first else Store(store)
    with contextlib.closing(Snapshot(store)) as snapshot:
        scan = snapshot.scan(b"t")
        seen = [next(scan)]
        with contextlib.closing(opened or Store(store)) as opened:
            for number in range(20):
                write(opened, number, 300_000)
                opened.fold()
                seen.append(next(scan))
        assert [*seen, *scan] == before
    with contextlib.closing(Store(store)) as opened:
        assert len(opened.get(b"t", bytes(8))) == 300_000


def test_a_closed_store_writes_nothing_and_does_not_open_itself_again(store):
    opened = Store(store)
    write(opened, 0)
    with contextlib.closing(Snapshot(store)):
        opened.close()
        with pytest.raises(Refused, match="is closed"):
            opened.fold()
    with pytest.raises(Refused, match="is closed"):
        opened.get(b"t", b"absent")


def test_a_reader_gives_way_to_the_engine_of_its_own_process(store):
    with contextlib.closing(Store(store, 2**21)) as opened:
        snapshot = Snapshot(store)
        for _ in range(200):
            write(opened, 0)
        assert opened.file_size() <= 2**21
        with pytest.raises(Refused, match="open the store again"):
            snapshot.get(b"t", b"k")
        snapshot.close()


PAUSED_READER = """
    from durable_actors import Refused
    first, second = Snapshot(path), Snapshot(path)
    rows = first.scan(b"t")
    next(rows)
    second.close()
    print(flush=True)
    input()
    for read in (lambda: next(rows), lambda: first.get(b"t", bytes(8)), first.confirm):
        with pytest.raises(Refused, match="open the store again"):
            read()
    first.close()
    assert len(list(Snapshot(path).scan(b"t"))) == 50
"""


def test_a_stopped_reader_in_another_process_gives_way_and_is_never_misled(store):
    with contextlib.closing(Store(store, 2**21)) as opened:
        for number in range(50):
            write(opened, number)
        opened.fold()
        with reader_process(store, PAUSED_READER) as reader:
            reader.send_signal(signal.SIGSTOP)
            for number in range(300):
                opened.admit(1_000)
                write(opened, number % 50, 1_000)
            assert opened.file_size() <= 2**21
            reader.send_signal(signal.SIGCONT)
            reader.communicate(b"\n", timeout=60)
            assert reader.returncode == 0


def test_a_reader_in_another_process_keeps_its_moment_while_there_is_room(store):
    source = """
        held = Snapshot(path)
        print(flush=True)
        input()
        assert held.get(b"t", bytes(8)) == bytes(100)
    """
    with contextlib.closing(Store(store)) as opened:
        write(opened, 0)
        opened.fold()
        with reader_process(store, source) as reader:
            for _ in range(100):
                write(opened, 0, 10_000)
                opened.fold()
            reader.communicate(b"\n", timeout=60)
            assert reader.returncode == 0


def test_a_reader_that_outlasts_the_wide_map_is_refused_and_never_misled(store, monkeypatch):
    monkeypatch.setattr(space, "_MOST_HEADROOM", 2**20)
    with contextlib.closing(Store(store)) as opened, contextlib.closing(Snapshot(store)) as old:
        for number in range(10):
            write(opened, number, 500_000)
        with pytest.raises(Refused, match="open the store again"):
            old.get(b"t", bytes(8))


def test_a_busy_engine_is_backed_up_from_its_own_process(store, open_engine, tmp_path):
    engine, is_done, finished = open_engine(keep), threading.Event(), []

    def work():
        while not is_done.is_set() and len(finished) < 500:
            finished.append(engine.start(keep(os.urandom(30_000))).result())

    engine.start(keep(b"")).result()
    worker = threading.Thread(target=work)
    worker.start()
    try:
        for number in range(4):
            least, copy = len(finished), tmp_path / f"copy-{number}"
            maintenance.backup(store, copy)
            assert maintenance.verify(store) == maintenance.verify(copy) == []
            with Reader(copy) as then, Reader(store) as now:
                assert least < len(list(then.instances())) <= len(list(now.instances()))
    finally:
        is_done.set()
        worker.join()
    assert engine.start(keep(b"ab")).result() == 2


def test_a_paused_reader_leaves_the_room_for_stopping_and_is_named(store):
    with contextlib.closing(Store(store, 2**22)) as opened:
        write(opened, 0)
        source = (
            "import lmdb; held = lmdb.open(path, readonly=True).begin(); print(flush=True); input()"
        )
        with reader_process(store, source) as reader:
            with pytest.raises(StoreFull, match=f"reader in process {reader.pid} "):
                for _ in range(1000):
                    write(opened, 0)
            write(opened, 0, urgency=Urgency.STOPPING)
            write(opened, 0, urgency=Urgency.PURGING)
        for _ in range(300):
            write(opened, 0)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_listing_that_nobody_reads_holds_nothing(store, open_engine, form):
    engine = open_engine(keep)
    engine.start_many({f"{number:0100}": keep(b"") for number in range(1200)})[-1].result()
    engine.close()
    command = [*COMMAND, "list", "--store", store, *form]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as listing:
        first = listing.stdout.read(1)
        with contextlib.closing(Store(store)) as opened:
            assert listing.poll() is None
            assert {process for _, process in opened._shared.readers()} <= {os.getpid()}
        assert (first + listing.stdout.read()).count(b"keep") == 1200
