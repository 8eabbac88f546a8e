"""What travels between an engine and its workers. The broker sees only the bytes."""

from __future__ import annotations

import msgspec

from durable_actors.model.events import Headers
from durable_actors.model.failure import Failure


class Order(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One attempt of an activity, for a worker to run."""

    instance_id: str
    run_id: str
    call: int
    arguments: bytes
    attempt: int = 1
    last_attempt: bool = True
    timeout: float | None = None
    heartbeat_timeout: float | None = None
    checkpoint: bytes | None = None
    headers: Headers = None


#: An attempt ends with its packed result, or with a failure.
Ending = bytes | Failure

encode = msgspec.msgpack.Encoder().encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_ending = msgspec.msgpack.Decoder(Ending).decode
