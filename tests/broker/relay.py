"""A TCP proxy on loopback. Like any other, it hangs up while its back end is down or cut off."""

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
        self._lock, self._is_cut = threading.Lock(), False
        self._accepting = threading.Thread(target=self._accept)
        self._accepting.start()

    def cut(self):
        with self._lock:
            self._is_cut = True
            _hang_up(*self._sockets)

    def mend(self):
        self._is_cut = False

    def close(self):
        self._is_closing = True
        socket.create_connection(self._listener.getsockname()).close()
        self._accepting.join()
        self.cut()
        for pump in self._pumps:
            pump.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        while not self._is_closing:
            near, far = self._listener.accept()[0], socket.socket()
            self.connections += 1
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self._is_cut or far.connect_ex(self._target):
                    near.close()
                    far.close()
                    continue
                self._sockets += [near, far]
            for ends in ((near, far), (far, near)):
                self._pumps.append(threading.Thread(target=self._pump, args=ends))
                self._pumps[-1].start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2048 if self._rate else 65536):
                if self._rate:
                    time.sleep(len(data) / self._rate)
                self.carried += len(data)
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
