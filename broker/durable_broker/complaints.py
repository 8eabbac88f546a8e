"""A log of bad input that a flood of it cannot fill."""

from __future__ import annotations

import logging
from time import monotonic

LINES_PER_MINUTE = 10

log = logging.getLogger("durable_broker")


class Complaints:
    def __init__(self) -> None:
        self._since = monotonic()
        self._count = 0

    def __call__(self, text: str) -> None:
        if monotonic() - self._since > 60:
            if (unsaid := self._count - LINES_PER_MINUTE) > 0:
                log.warning("%d more complaints about peers were left out", unsaid)
            self._since, self._count = monotonic(), 0
        self._count += 1
        if self._count <= LINES_PER_MINUTE:
            log.warning("%s", text if text.isprintable() else ascii(text))
