"""What Temporal cannot keep, and how the rest of our options are spelled there."""

from __future__ import annotations

from collections.abc import Mapping

from durable_actors.model.errors import Refused
from durable_actors.model.options import Options

_SETTINGS = ("threads", "cache_size", "max_value_size", "lease")


def unsupported(what: str) -> Refused:
    return Refused(f"{what} is not supported on Temporal; see docs/temporal.md")


def check_settings(given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if name not in _SETTINGS and (value or name == "step_limit"):
            raise unsupported(f"the setting {name}")


def check_activity(name: str, options: Options) -> None:
    for option, is_used in (
        ("concurrency", options.concurrency is not None),
        ("rate", options.rate is not None),
        ("on_parent_close='abandon'", options.on_parent_close == "abandon"),
        ("a priority outside -2 to 2", abs(options.priority) > 2),
    ):
        if is_used:
            raise unsupported(f"{option}, which activity {name!r} has,")


def task_queue_of(base: str, queue: str) -> str:
    return base if queue == "default" else f"{base}/{queue}"


def queue_of(base: str, task_queue: str) -> str:
    return "default" if task_queue == base else task_queue.removeprefix(f"{base}/")
