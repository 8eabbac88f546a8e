"""What each page reads."""

from __future__ import annotations

from collections.abc import Callable

from durable_actors.client import arguments
from durable_actors.model import requests
from durable_actors.model.errors import BadValue
from durable_actors.model.info import Info, Status
from durable_actors.model.limits import check_name
from durable_actors.ui import actors, timeline
from durable_actors.ui.actions import ACTIONS, Fields, page_after, whole
from durable_actors.ui.rendering import Page
from durable_actors.ui.source import Access

_ROWS = 100


def instances(engine: Access, fields: Fields) -> Page:
    chosen = {name: fields.get(name, "") for name in ("status", "workflow", "tag", "id")}
    tags = {}
    if chosen["tag"].strip():
        name, _, value = chosen["tag"].partition("=")
        if not name or not value:
            raise BadValue("write the tag as NAME=VALUE")
        tags[name] = value
    wanted = arguments.list_instances(
        chosen["status"] or None, chosen["workflow"] or None, tags, None, None
    )
    request = requests.Browse(wanted, chosen["id"] and check_name(chosen["id"], "the id"))
    if start := fields.get("from", ""):
        if request.prefix:
            request.id = check_name(start, "the page's start")
        else:
            wanted.start = whole(start, "the page's start")
    screen, status = engine.ask(request), engine.ask(requests.GetStatus())
    return page_after("instances", fields, screen=screen, status=status, chosen=chosen, start=start)


def instance(engine: Access, fields: Fields) -> Page:
    ref = engine.ask(arguments.lookup(fields.get("id", "")))
    request = requests.BrowseHistory(ref)
    info = engine.ask(requests.Describe(ref))
    request.run = whole(fields["run"], "the run") if fields.get("run") else info.run
    if fields.get("before"):
        entry, _, event = fields["before"].partition("-")
        request.before = whole(entry, "the position"), whole(event, "the position")
    is_latest = request.run == info.run and request.before is None
    screen = engine.ask(request)
    return page_after(
        "instance",
        fields,
        info=info,
        number=f"{ref.number}@{ref.created!r}",
        screen=screen,
        is_latest=is_latest,
        timeline=timeline.build(screen, info, is_latest),
        ending=screen.events[-1] if is_latest and screen.events and info.closed else None,
        actions={name: ACTIONS[name] for name in _actions_for(info)},
        signals=sorted({wait.name for wait in info.waiting_on if wait.kind == "signal"})[:_ROWS],
    )


def _actions_for(info: Info) -> list[str]:
    if not info.status.is_open:
        return (
            ["redrive", "purge"]
            if info.status is Status.FAILED or info.has_undos_left
            else ["purge"]
        )
    names = ["retry"] if any(wait.next_attempt for wait in info.waiting_on) else []
    return [*names, "pause" if info.status is Status.RUNNING else "resume", "cancel", "terminate"]


def workers(engine: Access, fields: Fields) -> Page:
    return page_after("workers", fields, status=engine.ask(requests.GetStatus()))


def schedules(engine: Access, fields: Fields) -> Page:
    found = engine.ask(requests.ListSchedules())
    start = whole(fields.get("from", "0"), "the page's start")
    following = start + _ROWS if start + _ROWS < len(found) else None
    return page_after(
        "schedules", fields, schedules=found[start : start + _ROWS], following=following
    )


PAGES: dict[str, Callable[..., Page | str]] = {
    "": instances,
    "instance": instance,
    "actors": actors.listing,
    "actor": actors.one,
    "workers": workers,
    "schedules": schedules,
}
