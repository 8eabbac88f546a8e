"""A TCP proxy on loopback. Like any other, it hangs up while its back end is down."""

import contextlib
import socket
import threading
import time


class Relay:
    def __init__(self, address, rate=None):
        """It carries `rate` bytes a second each way."""
        self._target, self._rate = ("127.0.0.1", int(address.rpartition(":")[2])), rate
        self.connections = self.carried = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._pumps, self._is_closing = [], [], False
        self._accepting = threading.Thread(target=self._accept)
        self._accepting.start()

    def close(self):
        self._is_closing = True
        socket.create_connection(self._listener.getsockname()).close()
        self._accepting.join()
        hang_up(*self._sockets)
        for pump in self._pumps:
            pump.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        while not self._is_closing:
            self._sockets.append(near := self._listener.accept()[0])
            self.connections += 1
            try:
                self._sockets.append(far := socket.create_connection(self._target))
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pumps.append(threading.Thread(target=self._pump, args=ends))
                self._pumps[-1].start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2048):
                if self._rate:
                    time.sleep(len(data) / self._rate)
                self.carried += len(data)
                sink.sendall(data)
        hang_up(source, sink)


def hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
