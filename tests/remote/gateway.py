"""Both ends of remote calls, and a link between them that can be cut."""

import contextlib
import socket
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from durable_actors import (
    ChildFailed,
    Engine,
    Remotes,
    activity,
    current_activity,
    remote,
    workflow,
)
from tests.broker.relay import hang_up


@dataclass
class Square:
    of: int
    value: int


@activity
def note(folder: str, number: int) -> None:
    with Path(folder, "notes").open("a") as file:
        file.write(f"{number} {current_activity().key}\n")


@workflow(fail_on=(KeyError,))
async def square(ctx, folder: str, number: int) -> Square:
    await note(folder, number)
    await ctx.receive("go")
    if number < 0:
        raise KeyError(number)
    return Square(number, number * number)


@workflow
async def ask(ctx, folder: str, number: int) -> int | str:
    try:
        return (await remote("server", square(folder, number))).value
    except ChildFailed as error:
        if error.matches(KeyError):
            return "no such key"
        raise


@workflow
async def leave(ctx, folder: str) -> None:
    ctx.call(remote("server", square(folder, 1)))
    await ctx.receive("go")


class Proxy:
    def __init__(self, address):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock, self._sockets, self._is_cut = threading.Lock(), [], False
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def cut(self):
        with self._lock:
            self._is_cut = True
            hang_up(*self._sockets)

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        hang_up(self._listener)
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                with self._lock:
                    if self._is_cut or far.connect_ex(self._target):
                        near.close()
                        far.close()
                        continue
                    self._sockets += [near, far]
                    for ends in ((near, far), (far, near)):
                        self._threads.append(threading.Thread(target=_pump, args=ends))
                        self._threads[-1].start()


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    hang_up(source, sink)


if __name__ == "__main__":
    store, address, *key = sys.argv[1:]
    if key:
        engine = Engine(store, [ask, Remotes({"server": (address, key[0])})])
    else:
        engine = Engine(store, [square, note], listen=address)
    sys.stdin.read()  # so that it ends with the test, however that ends
    engine.close(0)
