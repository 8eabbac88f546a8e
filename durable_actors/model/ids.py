"""Ids of instances, runs and calls."""

from __future__ import annotations

from hashlib import blake2b


def new_id(wall: float, noise: int) -> str:
    """32 hex digits: the time in milliseconds, then 80 random bits.

    Ids that sort by time keep the store's writes together.
    """
    return f"{int(wall * 1000) % 2**48:012x}{noise:020x}"


def derive(run_id: str, purpose: str, position: int) -> bytes:
    """16 bytes that depend only on the arguments."""
    return blake2b(f"{run_id} {purpose} {position}".encode(), digest_size=16).digest()


def child_id(run_id: str, call: int) -> str:
    return run_id[:12] + derive(run_id, "child", call).hex()[:20]


def run_after(run_id: str, call: int = 0) -> str:
    """The id of the run that a call starts, or with no call, of the instance's next run.

    Keys follow from a run's id, so one that is begun again after a restore must have the same.
    """
    return run_id[:12] + derive(run_id, "run", call).hex()[:20]


def idempotency_key(run_id: str, call: int, request: bytes = b"") -> str:
    """After a restore, a run may make another `request` at the same position."""
    key = derive(run_id, "key", call)
    return (blake2b(request, digest_size=16, key=key).digest() if request else key).hex()
