"""What Temporal cannot keep, and how the rest of our options are spelled there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from durable_actors.model.errors import Refused
from durable_actors.model.options import Options

_SETTINGS = ("threads", "cache_size", "max_value_size", "lease")


#: How much of a history's limit each kind of thing may fill. Messages are refused first, so that
#: a run can still take those that it has, and a run that is blocked can still clean up and end.
FOR_MESSAGES, FOR_STEPS, FOR_RESULTS, FOR_ENDING = 0.8, 0.9, 0.95, 0.98


@dataclass(frozen=True)
class HistoryLimit:
    """The history at which the server terminates a run. The defaults are the server's."""

    events: int = 51_200
    size: int = 50 * 1024 * 1024

    def excess(self, share: float, events: int, size: int) -> str:
        """Says how such a history is over a share of the limit, if it is."""
        for amount, limit, unit in ((events, self.events, "events"), (size, self.size, "bytes")):
            if amount > share * limit:
                return (
                    f"over {int(share * limit):,} {unit} of history, and Temporal terminates a "
                    f"run at {limit:,} (history_{unit})"
                )
        return ""


def no_room(instance_id: str, what: str, excess: str) -> Refused:
    return Refused(
        f"{what} would take the run of instance {instance_id!r} to {excess}; "
        "it has room again once it has continued as new"
    )


def too_many_signals(instance_id: str) -> Refused:
    return Refused(
        f"the run of instance {instance_id!r} has had as many signals as Temporal allows, by "
        "default 10,000; send again once it has continued as new"
    )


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
