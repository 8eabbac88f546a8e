"""What a process says of itself to those who watch it."""

from __future__ import annotations

from typing import NamedTuple


class Health(NamedTuple):
    #: Restarting it would not help.
    live: bool
    #: It is doing its work.
    ready: bool
    detail: str
