"""What an actor's inbox holds."""

from __future__ import annotations

from typing import Any

import msgspec


class Envelope(msgspec.Struct, gc=False):
    """It has the attributes of Pykka's own, which takes four times as long to make."""

    message: Any
    reply_to: None = None
