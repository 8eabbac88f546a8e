"""Authenticated encryption: the key's name, a salt, and AES-256-GCM's output."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping

from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.payloads.codec import Codec

_SALT_BYTES = 24
# Each value has a key of its own, made from its salt, so no count of values wears a key out.
_NONCE = bytes(12)


class Encrypt(Codec):
    """Encrypts with the key named `current`, and decrypts with whichever of `keys` was used.

    A key is 32 random bytes. One that is added to `keys` later is found from then on.
    """

    name = "encrypt"

    def __init__(self, keys: Mapping[str, bytes], current: str) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise Refused("Encrypt needs: pip install '.[encrypt]' in a clone") from None
        self._cipher, self._invalid = AESGCM, InvalidTag
        for name, key in keys.items():
            if not (isinstance(key, bytes) and len(key) == 32 and len(name.encode()) < 256):
                raise BadValue(f"the key {name!r} must be 32 bytes, and its name at most 255")
        if current not in keys:
            raise BadValue(f"the current key {current!r} is not among the keys")
        self._keys, self._key = keys, keys[current]
        self._label = bytes([len(current.encode())]) + current.encode()

    def encode(self, data: bytes) -> bytes:
        head = self._label + os.urandom(_SALT_BYTES)
        cipher = self._cipher(hmac.digest(self._key, head, "sha256"))
        return head + cipher.encrypt(_NONCE, data, None)

    def decode(self, data: bytes) -> bytes:
        end = 1 + data[0]
        name, head = data[1:end].decode(errors="replace"), data[: end + _SALT_BYTES]
        if (key := self._keys.get(name)) is None:
            raise LookupError(f"the key {name!r} is missing; add it to the codec's keys")
        cipher = self._cipher(hmac.digest(key, head, "sha256"))
        try:
            return cipher.decrypt(_NONCE, memoryview(data)[len(head) :], None)
        except self._invalid:
            raise ValueError(f"the key {name!r} is wrong, or the value was altered") from None
