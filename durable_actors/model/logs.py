"""Loggers that say which instance a line is about, and what a line may not say."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import printable
from durable_actors.model.payloads.codec import Codec

_WITHHELD = "(withheld, as the store's codec encodes it; `durable-actors show` has it)"


def is_private(codec: Codec | None) -> bool:
    """Whether texts are encoded in the store, which may be to encrypt them."""
    return codec is not None and type(codec).encode is not Codec.encode


def loggable(codec: Codec | None, told: Failure | str, gist: str = "") -> str:
    """A failure, reason or note as a log line may have it. `gist` has none of the user's data."""
    if not is_private(codec):
        return printable(str(told))
    gist = told.type if isinstance(told, Failure) else gist
    return printable(f"{gist} {_WITHHELD}".lstrip())


class Log(logging.LoggerAdapter[logging.Logger]):
    """Puts `label` before each message, and `fields` on each record."""

    def __init__(
        self, name: str, label: str, fields: dict[str, object], silent: Callable[[], bool] = bool
    ) -> None:
        super().__init__(logging.getLogger(name), fields)
        self._label = label
        self._fields = fields
        self._silent = silent

    def isEnabledFor(self, level: int) -> bool:
        return not self._silent() and self.logger.isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            kwargs["extra"] = {**self._fields, **(kwargs.get("extra") or {})}
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            label = self._label.replace("%", "%%") if args else self._label
            self.logger.log(level, f"[{label}] {msg}", *args, **kwargs)
