"""Temporal's history of a run, in our words. Events with no counterpart here are left out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC

from temporalio.api.history.v1 import HistoryEvent as TemporalEvent
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from durable_actors.model.info import HistoryEvent
from durable_actors.temporal import mail, payloads

#: Our kind, and the field that holds the event's value or arguments.
_KINDS = {
    "workflow_execution_started": ("created", "input"),
    "workflow_execution_signaled": ("signal_received", "input"),
    "workflow_execution_cancel_requested": ("cancel_requested", ""),
    "workflow_execution_update_accepted": ("update_accepted", ""),
    "workflow_execution_update_completed": ("update_completed", ""),
    "workflow_execution_completed": ("completed", "result"),
    "workflow_execution_failed": ("failed", ""),
    "workflow_execution_canceled": ("cancelled", ""),
    "workflow_execution_terminated": ("terminated", ""),
    "workflow_execution_continued_as_new": ("continued", "input"),
    "activity_task_scheduled": ("activity_scheduled", "input"),
    "activity_task_completed": ("call_completed", "result"),
    "activity_task_failed": ("call_failed", ""),
    "activity_task_timed_out": ("call_failed", ""),
    "activity_task_canceled": ("call_cancelled", ""),
    "start_child_workflow_execution_initiated": ("child_scheduled", "input"),
    "start_child_workflow_execution_failed": ("call_failed", ""),
    "child_workflow_execution_completed": ("call_completed", "result"),
    "child_workflow_execution_failed": ("call_failed", ""),
    "child_workflow_execution_canceled": ("call_failed", ""),
    "child_workflow_execution_terminated": ("call_failed", ""),
    "signal_external_workflow_execution_initiated": ("signal_sent", "input"),
    "timer_started": ("timer_started", ""),
    "timer_fired": ("timer_fired", ""),
}
#: The fields by which an outcome points at its command.
_LINKS = ("scheduled_event_id", "initiated_event_id", "started_event_id")


async def shown(events: Iterable[TemporalEvent], converter: DataConverter) -> list[HistoryEvent]:
    """A call goes by the id of the event that began it."""
    ours: list[HistoryEvent] = []
    hidden: set[int] = set()
    for event in events:
        field = event.WhichOneof("attributes") or ""
        if (known := _KINDS.get(field.removesuffix("_event_attributes"))) is None:
            continue
        (kind, carrier), about = known, getattr(event, field)
        if getattr(about, "signal_name", None) in (payloads.ARGUMENTS, mail.SIGNAL):
            continue
        typed = getattr(about, "activity_type", None) or getattr(about, "workflow_type", None)
        if kind == "activity_scheduled" and typed and typed.name in mail.COURIERS:
            hidden.add(event.event_id)
        if event.event_id in hidden or getattr(about, "scheduled_event_id", None) in hidden:
            continue
        call = next((getattr(about, link) for link in _LINKS if hasattr(about, link)), None)
        values: Sequence[bytes | None] = [None]
        failure = None
        if carrier and (given := getattr(about, carrier).payloads[:1]):
            values = payloads.unwrap_many((await converter.decode(given, [RawValue]))[0])
        if hasattr(about, "failure") and about.HasField("failure"):
            failure, _ = payloads.failure_of(await converter.decode_failure(about.failure))
        is_value = carrier == "result" or kind.startswith("signal_")
        ours.extend(
            HistoryEvent(
                kind,
                event.event_time.ToDatetime(UTC),
                typed.name if typed else getattr(about, "signal_name", ""),
                event.event_id if kind.endswith(("_scheduled", "_started")) else call,
                failure=failure,
                packed_value=packed if is_value else None,
                packed_arguments=None if is_value else packed,
            )
            for packed in values
        )
    return ours
