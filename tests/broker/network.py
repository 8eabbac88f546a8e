"""A broker that the test's own thread turns, and peers on real sockets."""

import threading
import time
from concurrent.futures import Future

import zmq

from durable_broker import Broker, Consumer, Keyring, Link, Offer, Requester, Route, protocol
from tests.broker.bench import Hands
from tests.broker.relay import Relay

LEASE = 1.0


class Network:
    def __init__(self, folder):
        self.folder, self.keyring = folder, Keyring(folder / "keyring")
        self.context = zmq.Context()
        self.reports, self.requests, self.memo = [], [], None
        self.answers, self.broker = True, None
        self._links, self._sockets, self._relays = [], [], []
        self.addresses = {
            "inproc": "inproc://broker",
            "ipc": f"ipc://{folder}/socket",
            "tcp": "tcp://127.0.0.1:0",
        }
        self.start()

    def start(self, **settings):
        self.stop()
        self._broker_context = zmq.Context()
        self.broker = Broker(self._broker_context, LEASE, **settings)
        self.broker.restore(self.memo, time.monotonic)
        self.broker.service = self
        for scheme, address in self.addresses.items():
            self.addresses[scheme] = self.broker.bind(address, self.keyring)

    def stop(self):
        if self.broker is not None:
            self.broker.close()
            self._broker_context.term()
            self.broker = None

    def close(self):
        for link, thread in self._links:
            link.stop()
            thread.join()
        for socket in self._sockets:
            socket.close(0)
        for relay in self._relays:
            relay.close()
        self.context.term()
        self.stop()

    def on_request(self, caller, ticket, payload):
        self.requests.append(payload)
        if self.answers:
            caller.reply(ticket, bytes(int(payload)) if payload.isdigit() else payload)

    def on_gone(self, caller):
        pass

    def until(self, condition):
        deadline = time.monotonic() + 20
        while not (value := condition()):
            assert time.monotonic() < deadline, f"still false: {condition}"
            self.broker.flush()
            self.broker.wait(0.002)
            for report in self.broker.receive():
                if report[0] == "recovery":
                    self.memo = report[2]
                else:
                    self.reports.append(report)
        return value

    def key(self, role, name=None):
        return self.keyring.add(name or role, role, self.folder / f"{name or role}.key")

    def put(self, task_id, payload=b"", **settings):
        self.broker.put(task_id, Route("a"), payload, **settings)

    def _link(self, scheme, key):
        context = self._broker_context if scheme == "inproc" else self.context
        return Link(context, self.addresses.get(scheme, scheme), key)

    def _run(self, link, session):
        ended = Future()

        def run():
            try:
                ended.set_result(link.run(session))
            except Exception as error:
                ended.set_exception(error)

        self._links.append((link, threading.Thread(target=run)))
        self._links[-1][1].start()
        return ended

    def worker(self, scheme="ipc", key=None):
        hands = Hands()
        hands.link = link = self._link(scheme, key)
        hands.consumer = Consumer(hands, link.wake, f"w{len(self._links)}", None, link.is_local)
        hands.consumer.offer(Offer({"a": "long"}, {"long": 1}))
        hands.ended = self._run(link, hands.consumer)
        return hands

    def client(self, scheme="ipc", key=None, timeout=None):
        link = self._link(scheme, key)
        requester = Requester(link.wake, link.address, timeout)
        requester.ended = self._run(link, requester)
        return requester

    def relay(self, rate=None):
        self._relays.append(Relay(self.addresses["tcp"], rate))
        return self._relays[-1]

    def socket(self, kind):
        self._sockets.append(self.context.socket(kind))
        self._sockets[-1].linger = 0  # a failed handshake reads it, long before `close`
        return self._sockets[-1]

    def raw(self, scheme="ipc", key=None, **options):
        """A bare socket, and the monitor that tells when its connection has ended."""
        socket = self.socket(zmq.DEALER)
        for name, value in {"reconnect_ivl": -1, "sndhwm": 0, **options}.items():
            setattr(socket, name, value)
        if key is not None:
            socket.curve_serverkey = key.server.encode()
            socket.curve_publickey, socket.curve_secretkey = (
                key.public.encode(),
                key.secret.encode(),
            )
        self._sockets.append(ended := socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        socket.connect(self.addresses[scheme])
        return socket, ended


def hello(consumer):
    fields = {"id": "raw", "consumer": consumer, "epoch": b"", "holding": (), "about": {}}
    return protocol.HELLO, fields


def finish(worker, task_id, payload=b"result"):
    del worker.running[task_id]
    worker.consumer.finish(task_id, payload)
    worker.link.wake()


def ask(client, payload, **settings):
    answer = Future()
    client.ask(payload, answer.set_result, **settings)
    return answer
