"""Lets TCP peers in by their keys.

CURVE alone accepts any client key. It takes a ZAP handler to refuse one, and
`ZAP_ENFORCE_DOMAIN` to make the absence of that handler a refusal too.
"""

from __future__ import annotations

from collections.abc import Callable

import zmq
from zmq.utils import z85

from durable_broker.addresses import Context, Socket
from durable_broker.errors import KeyProblem, KeyringUnavailable
from durable_broker.keys import Holder, Keyring
from durable_broker.waiting import has_input

_ZAP = "inproc://zeromq.zap.01"


class Gate:
    def __init__(self, context: Context, keyring: Keyring, complain: Callable[[str], None]) -> None:
        self._keyring = keyring
        self._complain = complain
        self._holders: dict[str, Holder] = {}
        self._is_outdated = False
        #: The request that is being judged. Until it is answered, the socket shows no other.
        self.pending: list[bytes] = []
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
        """While the keyring is unavailable, these are the last that were read."""
        was_outdated, self._is_outdated = self._is_outdated, False
        try:
            self._holders = self._keyring.holders()
        except KeyringUnavailable as problem:
            self._is_outdated = True
            if not was_outdated:
                self._complain(str(problem))
        except KeyProblem as problem:
            self._complain(str(problem))
            self._holders = {}
        return self._holders

    def answer(self) -> None:
        """Judge the peers that are in their handshake."""
        while self.pending or has_input(self.socket):
            self.pending = self.pending or self.socket.recv_multipart()
            version, request, _, source, _, mechanism, *proof = self.pending
            public = z85.encode(proof[0]) if mechanism == b"CURVE" else b""
            is_known = public.decode() in self.holders()
            if self._is_outdated:
                # The key may be new, or newly revoked. So the peer waits: on the status for
                # "try again", ZeroMQ may hang up just as it does on a wrong key.
                return
            self.pending = []
            if is_known:
                answer = [b"200", b"OK", public]
            else:
                answer = [b"400", b"unknown key", b""]
                self._complain(f"refused {source.decode()}: its key is unknown or revoked")
            self.socket.send_multipart([version, request, *answer, b""])
