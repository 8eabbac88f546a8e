"""The names of the tables and the layout of their keys. `docs/store-format.md` lists the same."""

from __future__ import annotations

import struct
from functools import lru_cache
from hashlib import blake2b

import msgspec

from durable_actors.model.requests import REPEATABLE_FOR
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables.rows import Term

META, IDS, RECORDS, ORIGINS, BUSY, OUTBOX = b"m", b"i", b"r", b"o", b"b", b"p"
#: Alarms on the engine clock and on the wall clock.
ELAPSED, WALL = b"e", b"w"
#: Each of these is followed by an instance's number.
PENDING, KEYS, HISTORY = b"j", b"k", b"h"

#: The signal keys that a line of replacements shares. Followed by the number of the first.
LEGACY = b"l"
#: The signals that wait outside any history. A line of replacements shares these too.
BACKLOG = b"I"
#: Followed by a generation.
RECEIPTS = b"q"
#: The table's name, a digest and an instance's number.
UPDATE_RECEIPT_BYTES = 9 + 16 + 8
UPDATES, STREAMS = b"u", b"s"  # each followed by an instance's number
PROGRESS, SCHEDULES, SCHEDULE_IDS = b"g", b"c", b"d"
#: Followed by the digest of a term.
INDEX = b"x"
#: For each block of instance numbers, the earliest and latest time of creation.
BLOCKS, BLOCK = b"t", 1024
#: Instances that retention may purge, oldest first; and by parent, those that it has passed over.
DONE, SET_ASIDE = b"z", b"y"
#: Followed by `KEYS` or `STREAMS`: the instances that have such rows, by the oldest one's uptime.
#: The instance's own table has that uptime under the empty key.
EXPIRING = b"E"
#: The parents whose children are on their way back to the queue. No instance has the number 0.
REQUEUING = SET_ASIDE + bytes(8)
#: Actors by class and id; their class and id by number; and by number, states that are large.
ACTORS, ADDRESSES, STATES = b"A", b"N", b"D"
#: Each of these is followed by an actor's number, and `ROWS` then by the digest of a table's name.
INBOX, TIMERS, ALARMS, FAILED, PARKED, ROWS = b"M", b"T", b"L", b"F", b"W", b"R"
#: What runs and clients wait for of actors, and the locks that they hold.
CLAIMS = b"K"
#: The outcomes of all actors' messages that have a key. No instance has the number 0.
MESSAGE_KEYS = UPDATES + bytes(8)
#: Tables that belong to one instance, or whose keys do.
OWNED_TABLES = (PENDING, KEYS, UPDATES, STREAMS)
OWNED_ROWS = (RECORDS, ORIGINS, PROGRESS)
#: The tables, and with `STATES` the keys, that begin with an actor's number.
ACTOR_TABLES = (STATES, INBOX, TIMERS, ALARMS, FAILED, PARKED, ROWS)
#: How many instances have each status, and how many are stopping.
COUNTS = b"n"
_DERIVED = (
    COUNTS,
    IDS,
    BUSY,
    ELAPSED,
    WALL,
    INDEX,
    BLOCKS,
    DONE,
    SET_ASIDE,
    SCHEDULE_IDS,
    ADDRESSES,
    EXPIRING,
)
#: The chore that looks for damage.
SCRUB = "scrub"
FINDINGS = (META + b"damage", META + b"cursor " + SCRUB.encode())
SPAN = struct.Struct(">dd")

HISTORY_NAME = struct.Struct(">cQQ")
PENDING_KEY = struct.Struct(">QQ")
#: What follows the key of a pending activity or a schedule, for each large value of it that has a
#: row of its own.
ARGUMENTS, CHECKPOINT, VALIDATED = b"a", b"c", b"v"
# Doubles that are not negative sort as their big-endian bytes do.
ALARM_KEY = struct.Struct(">dQ")


_encode = msgspec.msgpack.Encoder().encode


def is_derived(key: bytes) -> bool:
    """Whether the row or table with this key can be rebuilt from the others."""
    return key.startswith(_DERIVED)


def owner_of(key: bytes) -> int | None:
    """The number of the instance that a row belongs to."""
    is_owned = key.startswith((*OWNED_TABLES, *OWNED_ROWS, HISTORY, BACKLOG))
    return int.from_bytes(key[1:9]) if is_owned else None


def address_in(key: bytes) -> tuple[str, str]:
    """The class and id in a key of `ACTORS`."""
    actor, _, id = key.decode().partition("\0")
    return actor, id


def stamp(uptime: float) -> bytes:
    return struct.pack(">d", uptime)


def uptime_in(data: bytes) -> float:
    return float(struct.unpack_from(">d", data)[0])


def backlog_holder(number: int) -> int:
    """The number under which a backlog holds blobs, since it may outlive its first instance."""
    return 2**62 + number


def digest(*words: object) -> bytes:
    return blake2b(_encode(words), digest_size=16).digest()


@lru_cache(maxsize=1024)
def index_of(term: Term) -> bytes:
    return INDEX + digest(*term)


def generation_of(now: Now) -> int:
    return int(now.uptime // (2 * REPEATABLE_FOR))


def receipts_of(generation: int) -> bytes:
    return RECEIPTS + generation.to_bytes(8, signed=True)


def update_id(number: int, key: str) -> bytes:
    """It is longer than a request's id, and says whose the receipt is."""
    return digest(number, key) + number.to_bytes(8)
