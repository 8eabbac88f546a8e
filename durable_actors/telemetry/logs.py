"""Log lines as JSON."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from durable_actors.worker.attempt import CURRENT

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """One object a line, with a record's `extra` fields.

    Whatever is logged inside an activity, by any logger, also gets `instance_id`, `run_id`,
    `activity` and `attempt`.
    """

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "pid": record.process,
        }
        if (current := CURRENT.get(None)) is not None:
            fields |= current[0].log_fields()
        for name, value in vars(record).items():
            if name not in _BUILT_IN:
                fields.setdefault(name, _plain(value))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        return json.dumps(fields)


def _plain(value: object) -> object:
    try:
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return repr(value)
