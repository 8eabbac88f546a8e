"""Which queues a worker serves, and what to say about those that it does not."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_name

DEFAULT = "default"
#: Given as a queue, it stands for all of them.
EVERY = "*"

#: The queues that a worker serves. None is every queue.
Served = tuple[str, ...] | None

log = logging.getLogger("durable_actors.worker")


def check_queues(given: object) -> Served:
    """Read a user's `queues`: one name, several, "*" for all, or None for the default."""
    if given is None:
        return (DEFAULT,)
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, Iterable) or isinstance(listed, bytes):
        raise BadValue(f'queues must be a name, a list of names or "*", not {type(given).__name__}')
    names = tuple(dict.fromkeys(check_name(name, "a queue's name") for name in listed))
    if not names:
        raise BadValue('queues is empty; name some, or give "*" for every queue')
    return None if EVERY in names else names


def serves(served: Served, queue: str) -> bool:
    return served is None or queue in served


def how_to_serve(queue: str, served: Served = (DEFAULT,)) -> str:
    """What to pass so that a worker serves `queue` beside those that it serves already."""
    names = list(dict.fromkeys([*(served or ()), queue]))
    options = " ".join(f"--queue {shlex.quote(name)}" for name in names)
    return f"queues={names!r} or {options}"


def log_unserved(served: Served, named: Iterable[str]) -> None:
    """Tell of each queue that a worker's code names and that the worker does not serve."""
    for queue in sorted(set(named)):
        if not serves(served, queue):
            log.warning(
                "this worker leaves the queue %r to others; to serve it here too, pass %s",
                queue,
                how_to_serve(queue, served),
            )
