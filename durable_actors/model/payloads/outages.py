"""Which errors of a blob store may pass, and how soon they are tried again.

Each library has its own errors for "try later", so it is the final ones that are listed.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

from durable_actors.model.errors import CodecFailed

T = TypeVar("T")

#: The blob is missing or altered, or the codec has a bug.
FINAL = (
    LookupError,
    FileNotFoundError,
    ValueError,
    TypeError,
    AttributeError,
    NameError,
    ImportError,
    AssertionError,
    NotImplementedError,
)
#: After this many tries, which take about 10 s, an outage counts as lasting.
TRIES = 9
FIRST_DELAY, LONGEST_DELAY = 0.05, 30.0


class Outage(CodecFailed):
    """The blob store has failed in a way that may pass."""


def delay(tries: int, chance: float) -> float:
    """The wait after this many tries. `chance`, from 0 to 1, spreads the waits of many."""
    return min(FIRST_DELAY * 2.0 ** min(tries - 1, 30), LONGEST_DELAY) * (1 - chance / 2)


def patiently(work: Callable[[], T]) -> T:
    """Do `work`, and sleep on this thread through an outage unless it lasts."""
    for tries in range(1, TRIES):
        try:
            return work()
        except Outage:
            time.sleep(delay(tries, random.random()))
    return work()
