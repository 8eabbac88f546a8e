"""What an operator can do: one row for each action."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from durable_actors.client import actors, arguments
from durable_actors.model import actor_requests as asked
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


def address_in(fields: Fields) -> tuple[str, str]:
    return check_name(fields.get("class", ""), "the class"), _id(fields)


def _seen(fields: Fields) -> int:
    # Not by id alone, so that an old page cannot reach an actor that has been made anew.
    return whole(fields.get("number", ""), "the actor's number")


def _on_failed(kind: type[asked.AboutFailed], is_one: bool) -> Callable[[Fields], Request[Any]]:
    """One message, or all up to the last that had failed when the page was made."""

    def request(fields: Fields) -> asked.AboutFailed:
        number, _, time = fields.get("message", "").partition("@")
        last = whole(number, "the message's number")
        if not is_one:
            return kind(*address_in(fields), 0, last, seen=_seen(fields))
        try:
            failed_at = datetime.fromisoformat(time)
            arguments.wall(failed_at, "the time")
        except ValueError:
            raise BadValue("the form does not say which message it is for; reload it") from None
        return kind(*address_in(fields), last, last, True, _seen(fields), failed_at)

    return request


class Action(NamedTuple):
    label: str
    done: str
    request: Callable[[Fields], Request[Any]]
    #: The page that follows it.
    page: str = "instance"
    #: One that has a warning is confirmed first.
    warning: str = ""
    #: What the confirmation asks about, before the id.
    subject: str = ""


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
    "redrive-message": Action(
        "Redrive",
        "The message is back in the inbox.",
        _on_failed(asked.RedriveMessages, is_one=True),
        "actor",
    ),
    "redrive-messages": Action(
        "Redrive all",
        "The messages that can be redriven are back in the inbox.",
        _on_failed(asked.RedriveMessages, is_one=False),
        "actor",
    ),
    "discard-message": Action(
        "Discard",
        "The message was discarded.",
        _on_failed(asked.DiscardMessages, is_one=True),
        "actor",
        "The message is deleted for good, with its method's history and any undos that it owes.",
        "a failed message of",
    ),
    "discard-messages": Action(
        "Discard all",
        "The failed messages were discarded, but for any that owe undos.",
        _on_failed(asked.DiscardMessages, is_one=False),
        "actor",
        "Those that had failed when the page was shown are deleted for good, on all its pages.",
        "failed messages of",
    ),
    "terminate-method": Action(
        "Terminate",
        "The method was terminated.",
        lambda fields: arguments.terminate(_target(fields), fields.get("reason", "")),
        "actor",
        "The method ends at once, with no undos. Its changes are dropped, while its calls and "
        "tells stand.",
        "the method of",
    ),
    "resume-actor": Action(
        "Resume",
        "The actor was tried again.",
        lambda fields: asked.ResumeActor(*address_in(fields), _seen(fields)),
        "actor",
    ),
    "delete-actor": Action(
        "Delete",
        "The actor was deleted.",
        lambda fields: asked.DeleteActor(*address_in(fields), _seen(fields)),
        "actors",
        "Its state, rows, alarms, streams and failed messages are deleted for good. Messages that "
        "wait then meet fresh state.",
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


#: An action that deletes something leads to a list, and comes from the page of that thing.
_COMES_FROM = {"": "instance", "actors": "actor"}
_NAMED_BY = {"instance": ("id",), "actor": ("class", "id"), "actors": ("class",)}


def perform(engine: Access, fields: Fields) -> Page | str:
    """A page that asks or refuses, or where to go now that it is done."""
    name = fields.get("action", "")
    if engine.read_only:
        return Page("problem", {"message": f"This is read-only: {engine.read_only}."}, 403)
    if (action := ACTIONS.get(name)) is None:
        raise BadValue(f"there is no action {name[:40]!r}")
    request = action.request(fields)
    if action.warning and fields.get("confirmed") != "yes":
        back = _page_of(_COMES_FROM.get(action.page, action.page), fields)
        return Page("confirm", {"action": action, "name": name, "fields": fields, "back": back})
    if isinstance(request, asked.AboutFailed):
        engine.carry_out(actors.each_failed(request))
    elif isinstance(request, asked.DeleteActor):
        engine.carry_out(actors.deletion(request))
    else:
        engine.ask(request)
    return _page_of(action.page, fields, done=name)


def _page_of(page: str, fields: Fields, done: str | None = None) -> str:
    named = {name: fields.get(name) for name in _NAMED_BY.get(page, ())}
    return url(page, **named, done=done)


def page_after(template: str, fields: Fields, **values: Any) -> Page:
    """A page that says what the last action has done, if it follows one."""
    # The address names an action and never holds the text, so a link cannot put words on a page.
    action = ACTIONS.get(fields.get("done", ""))
    return Page(template, {"notice": action.done if action else "", **values})
