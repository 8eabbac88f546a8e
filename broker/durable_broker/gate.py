"""Lets TCP peers in by their keys.

CURVE alone accepts any client key. It takes a ZAP handler to refuse one, and
`ZAP_ENFORCE_DOMAIN` to make the absence of that handler a refusal too.
"""

from __future__ import annotations

from collections.abc import Callable

import zmq
from zmq.utils import z85

from durable_broker.addresses import Context, Socket
from durable_broker.errors import KeyProblem
from durable_broker.keys import Holder, Keyring
from durable_broker.waiting import has_input

_ZAP = "inproc://zeromq.zap.01"


class Gate:
    def __init__(self, context: Context, keyring: Keyring, complain: Callable[[str], None]) -> None:
        self._keyring = keyring
        self._complain = complain
        self.secret = keyring.server_secret().encode()
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind(_ZAP)

    def protect(self, server: Socket) -> None:
        server.curve_server = True
        server.curve_secretkey = self.secret
        server.zap_domain = b"durable-broker"
        server.set(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def holders(self) -> dict[str, Holder]:
        try:
            return self._keyring.holders()
        except KeyProblem as problem:
            self._complain(str(problem))
            return {}

    def answer(self) -> None:
        """Judge the peers that are in their handshake."""
        while has_input(self.socket):
            version, request, _, source, _, mechanism, *proof = self.socket.recv_multipart()
            public = z85.encode(proof[0]) if mechanism == b"CURVE" else b""
            if public.decode() in self.holders():
                answer = [b"200", b"OK", public]
            else:
                answer = [b"400", b"unknown key", b""]
                self._complain(f"refused {source.decode()}: its key is unknown or revoked")
            self.socket.send_multipart([version, request, *answer, b""])
