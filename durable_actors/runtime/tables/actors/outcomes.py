"""How the messages that have a key have ended.

The user's keys are kept until retention deletes them, whatever becomes of their actors. The outcome
under a key that the engine made up is kept as a receipt is, for its client to fetch.
"""

from __future__ import annotations

from typing import Any

import msgspec

from durable_actors.model.actors.changes import Address
from durable_actors.model.failures.failure import Failure
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import KeptResult
from durable_actors.runtime.tables.writing import WritableTables

_encode = msgspec.msgpack.Encoder().encode
_PENDING = _encode(KeptResult(ending="running"))


def token_of(address: Address | None, key: str, is_kept: bool) -> bytes:
    """The key of an `atomic` belongs to no actor."""
    return keys.digest("message", address, key, is_kept)


def read(tables: Tables[Any], token: bytes, now: Now | None = None) -> KeptResult | None:
    """Its ending is "running" while the message waits. With `now`, receipts are looked at too."""
    data = tables.store.get(keys.MESSAGE_KEYS, token)
    if data is None and now is not None:
        data = tables.receipt(now, token)
    return None if data is None else tables.pipeline.reader(KeptResult)(data)


def expect(tables: WritableTables, token: bytes) -> None:
    tables.store.put(keys.MESSAGE_KEYS, token, _PENDING)


def write(
    tables: WritableTables, token: bytes, is_kept: bool, now: Now, outcome: bytes | Failure
) -> None:
    value, failure = (b"", outcome) if isinstance(outcome, Failure) else (outcome, None)
    data = _encode(tables.pipeline.write(KeptResult(value, failure, uptime=now.uptime), 0))
    tables.store.put(keys.MESSAGE_KEYS, token, data if is_kept else None)
    if is_kept:
        tables.note_expiring(keys.KEYS, 0, now.uptime)
    else:
        tables.put_receipt(now, token, data)
