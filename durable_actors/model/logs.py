"""Loggers that say which instance a line is about."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any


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
