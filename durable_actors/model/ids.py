"""Ids of instances, runs and calls.

A run that is restored from a backup makes its later calls again, but maybe in another order, and
maybe other calls. So a call is known by the *digest* of its name and arguments, and by its
*occurrence*, which counts the run's calls with that digest. Neither depends on timing, as its
position in the history does. An activity's key and a child's ids follow from those two.
"""

from __future__ import annotations

from hashlib import blake2b


def new_id(wall: float, noise: int) -> str:
    """32 hex digits: the time in milliseconds, then 80 random bits.

    Ids that sort by time keep the store's writes together.
    """
    return f"{int(wall * 1000) % 2**48:012x}{noise:020x}"


def derive(run_id: str, purpose: str, count: int, digest: bytes = b"") -> bytes:
    """16 bytes that depend only on the arguments."""
    seed = blake2b(f"{run_id} {purpose} {count}".encode(), digest_size=16).digest()
    return blake2b(digest, digest_size=16, key=seed).digest() if digest else seed


def child_id(run_id: str, count: int, digest: bytes = b"") -> str:
    return run_id[:12] + derive(run_id, "child", count, digest).hex()[:20]


def run_after(run_id: str, count: int = 0, digest: bytes = b"") -> str:
    """The id of the run that a call starts, or with no call, of the instance's next run.

    Keys follow from a run's id, so one that is begun again after a restore must have the same.
    """
    return run_id[:12] + derive(run_id, "run", count, digest).hex()[:20]


def remote_run(caller: object, instance_id: str, workflow: str) -> str:
    """The id of the first run of an instance that a remote call starts, whenever it does.

    The engine knows `caller` from the key, so no caller can bring about another's keys.
    """
    return blake2b(repr((caller, instance_id, workflow)).encode(), digest_size=16).hexdigest()


def scheduled_run(nominal: float, *schedule: object) -> str:
    """The id of the run that a schedule starts for a nominal time, also again after a restore."""
    noise = blake2b(repr((nominal, *schedule)).encode(), digest_size=10).digest()
    return new_id(nominal, int.from_bytes(noise))


def seeded_run(seed: bytes) -> str:
    """The id of the run that a message begins. Its seed may be a secret, and the id is not."""
    return blake2b(seed, digest_size=16, person=b"run").hexdigest()


def idempotency_key(run_id: str, count: int, digest: bytes = b"") -> str:
    return derive(run_id, "key", count, digest).hex()


def call_digest(name: str, arguments: bytes) -> bytes:
    """`arguments` are in their canonical form."""
    return blake2b(name.encode() + b"\0" + arguments).digest()[:16]


def of_key(key: str | None) -> int:
    """Stands for the key of a signal or an update. It is 0 for none."""
    data = None if key is None else key.encode("utf-8", "surrogatepass")
    return 0 if data is None else int.from_bytes(blake2b(data, digest_size=8).digest())
