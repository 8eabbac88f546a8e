"""What the two sides send, and how it is signed.

All that a request asks for is in its body, so the signature covers that and the time. It leaves
the URL out, which gateways rewrite. A reply's signature covers the request's, so it answers no
other. Bodies are JSON because some gateways mangle anything but text.
"""

from __future__ import annotations

import hmac
import re
import time
from collections.abc import Sequence

import msgspec

from durable_actors import BadValue, Failure

HEADER = "durable-signature"
#: How far, in seconds, the time of a request may be from the server's clock.
WINDOW = 300
MIN_SECRET_BYTES = 32
#: Room for a value of 16 MiB in base64.
MAX_BODY_BYTES = 24 * 1024 * 1024

Secrets = str | bytes | Sequence[str | bytes]

_SIGNATURE = re.compile(r"t=([0-9]{1,12}),v1=([0-9a-f]{64})")


class AttemptRequest(msgspec.Struct):
    activity: str
    arguments: bytes
    instance_id: str
    run_id: str
    key: str
    attempt: int
    last_attempt: bool


class Reply(msgspec.Struct, omit_defaults=True):
    result: bytes = b""
    failure: Failure | None = None


def check_secrets(given: Secrets) -> list[bytes]:
    listed = given if isinstance(given, list | tuple) else [given]
    secrets = [each.encode() if isinstance(each, str) else each for each in listed]
    fit = [each for each in secrets if isinstance(each, bytes) and len(each) >= MIN_SECRET_BYTES]
    if not fit or len(fit) < len(secrets):
        raise BadValue(
            f"a secret needs at least {MIN_SECRET_BYTES} bytes; make one with secrets.token_hex()"
        )
    return fit


def sign_request(secret: bytes, body: bytes, now: float) -> str:
    return f"t={int(now)},v1={_digest(secret, f'request {int(now)}', body)}"


def sign_reply(secret: bytes, request_signature: str, body: bytes) -> str:
    return f"v1={_digest(secret, f'reply {request_signature}', body)}"


def fresh_time(signature: str) -> int | None:
    """The time in a signature, if that is well formed and within the window."""
    found = _SIGNATURE.fullmatch(signature)
    return int(found[1]) if found and abs(time.time() - int(found[1])) <= WINDOW else None


def is_same(expected: str, given: str) -> bool:
    return given.isascii() and hmac.compare_digest(expected, given)


def _digest(secret: bytes, label: str, body: bytes) -> str:
    mac = hmac.new(secret, f"durable-actors {label}\n".encode(), "sha256")
    mac.update(body)
    return mac.hexdigest()
