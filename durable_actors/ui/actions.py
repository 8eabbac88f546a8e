"""What an operator can do: one row for each action."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from durable_actors.client import arguments
from durable_actors.model import requests
from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_name
from durable_actors.model.requests import Request
from durable_actors.ui.rendering import Page, url
from durable_actors.ui.source import Access

Fields = Mapping[str, str]


def whole(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise BadValue(f"{what} must be a whole number, not {text[:40]!r}")
    return int(text)


def _id(fields: Fields) -> str:
    return check_name(fields.get("id", ""), "the id")


def _target(fields: Fields) -> arguments.Target:
    # Not by id alone, so that an old page cannot reach a later instance with the same id.
    number, _, created = fields.get("number", "").partition("@")
    try:
        ref = requests.Ref(whole(number, "the instance's number"), float(created))
    except ValueError:
        raise BadValue("the form does not say which instance it is for; reload the page") from None
    return arguments.Target(_id(fields), ref)


def _on_instance(kind: Callable[[requests.Ref], Request[Any]]) -> Callable[[Fields], Request[Any]]:
    return lambda fields: kind(_target(fields).ref)


def _send(fields: Fields) -> requests.Send:
    try:
        value = json.loads(fields.get("value", "").strip() or "null")
    except (ValueError, RecursionError) as error:
        raise BadValue(f'the value is not JSON ({error}); text needs quotes, as in "ops"') from None
    return arguments.send(_target(fields), fields.get("signal", "").strip(), value, None)


class Action(NamedTuple):
    label: str
    done: str
    request: Callable[[Fields], Request[Any]]
    #: The page that follows it.
    page: str = "instance"
    #: One that has a warning is confirmed first.
    warning: str = ""


ACTIONS = {
    "send": Action("Send", "The signal was sent.", _send),
    "pause": Action("Pause", "Paused.", _on_instance(requests.Pause)),
    "resume": Action("Resume", "Resumed.", _on_instance(requests.Resume)),
    "retry": Action("Retry now", "Waiting retries were released.", _on_instance(requests.RetryNow)),
    "redrive": Action("Redrive", "Redriven from the failed call.", _on_instance(requests.Redrive)),
    "cancel": Action(
        "Cancel",
        "The instance was asked to cancel.",
        _on_instance(requests.Cancel),
        warning="The workflow is told to stop and gets to clean up. This cannot be taken back.",
    ),
    "terminate": Action(
        "Terminate",
        "Terminated.",
        lambda fields: arguments.terminate(_target(fields), fields.get("reason", "")),
        warning="The instance ends at once, without any cleanup. This cannot be taken back.",
    ),
    "purge": Action(
        "Purge",
        "The instance was purged.",
        _on_instance(requests.Purge),
        page="",
        warning="The instance, its result and its history are deleted for good.",
    ),
    "pause-schedule": Action(
        "Pause",
        "The schedule is paused.",
        lambda fields: requests.PauseSchedule(_id(fields), True),
        "schedules",
    ),
    "resume-schedule": Action(
        "Resume",
        "The schedule was resumed.",
        lambda fields: requests.PauseSchedule(_id(fields), False),
        "schedules",
    ),
    "trigger": Action(
        "Trigger",
        "The schedule was triggered. Its latest firing shows what came of that.",
        lambda fields: requests.TriggerSchedule(_id(fields), None),
        "schedules",
    ),
    "drain": Action(
        "Drain",
        "The worker was asked to drain.",
        lambda fields: arguments.drain_workers(_id(fields), None),
        "workers",
        "The worker finishes its tasks and leaves. It cannot be started again from here.",
    ),
}


def perform(engine: Access, fields: Fields) -> Page | str:
    """A page that asks or refuses, or where to go now that it is done."""
    name = fields.get("action", "")
    if engine.read_only:
        return Page("problem", {"message": f"This is read-only: {engine.read_only}."}, 403)
    if (action := ACTIONS.get(name)) is None:
        raise BadValue(f"there is no action {name[:40]!r}")
    request = action.request(fields)
    if action.warning and fields.get("confirmed") != "yes":
        back = url("workers") if name == "drain" else url("instance", id=fields["id"])
        return Page("confirm", {"action": action, "name": name, "fields": fields, "back": back})
    engine.ask(request)
    return url(action.page, id=fields["id"] if action.page == "instance" else None, done=name)
