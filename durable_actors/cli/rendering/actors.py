"""Actors and their messages, as rows, facts, documents and advice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from durable_actors.cli.place import Place
from durable_actors.cli.rendering import advice, documents, phrases
from durable_actors.cli.rendering.advice import Remedy
from durable_actors.client.actors import ActorHandle
from durable_actors.model.actors.info import ActorCounts, ActorInfo, MessageInfo
from durable_actors.model.errors import BadValue, CodecFailed, NotFound, Refused

CLASS_HEADER = ("CLASS", "ACTORS", "BLOCKED", "FAILED MESSAGES")
ACTOR_HEADER = ("ID", "STATUS", "INBOX", "FAILED", "DETAIL")
MESSAGE_HEADER = ("NUMBER", "TIME", "MESSAGE", "DETAIL")

#: How many rows of each table, and messages of each kind, `actor show` has.
_MOST_SHOWN = 10


class Glimpse(NamedTuple):
    """The first of what a description only counts."""

    rows: dict[str, list[tuple[Any, Any]]]
    inbox: list[MessageInfo]
    #: Alarms too.
    delayed: list[MessageInfo]

    @classmethod
    def of(cls, handle: ActorHandle, info: ActorInfo) -> Glimpse:
        found = cls({}, [], [])
        with contextlib.suppress(NotFound):  # it has been deleted since
            found.inbox.extend(islice(handle.messages("inbox"), _MOST_SHOWN))
            found.delayed.extend(islice(handle.messages("delayed"), _MOST_SHOWN))
            for table in info.rows:
                # Why an actor is blocked must show even if its rows cannot be decoded.
                with contextlib.suppress(Refused, CodecFailed):
                    found.rows[table] = list(islice(handle.rows(table), _MOST_SHOWN))
        return found

    def document(self) -> dict[str, object]:
        return {
            "first_rows": self.rows,
            "first_inbox": list(map(message_document, self.inbox)),
            "first_delayed": list(map(message_document, self.delayed)),
        }


def _arguments(message: MessageInfo) -> tuple[list[Any], dict[str, Any]] | None:
    """None if they are encoded, and the reader lacks the codec."""
    try:
        return message.arguments
    except BadValue:
        return None


def message_document(message: MessageInfo) -> dict[str, object]:
    names = (name for name in message.__struct_fields__ if name != "packed_arguments")
    return {name: getattr(message, name) for name in names} | {"arguments": _arguments(message)}


def document(info: ActorInfo) -> dict[str, object]:
    return documents.fields(info) | {"failed": list(map(message_document, info.failed))}


def class_row(entry: tuple[str, ActorCounts]) -> tuple[str, ...]:
    name, counts = entry
    return name, *(f"{n:,}" for n in (counts.count, counts.blocked, counts.failed_messages))


def actor_row(info: ActorInfo) -> tuple[str, ...]:
    detail = info.reason or (info.running and f"runs {info.running!r}")
    detail = detail or (info.locked_by and f"locked by {info.locked_by!r}")
    counts = f"{info.inbox:,}", f"{info.failed_count:,}"
    return info.id, info.status, *counts, phrases.brief(detail or phrases.value(info.state))


def table_row(row: tuple[Any, Any]) -> tuple[str, ...]:
    return tuple(map(phrases.value, row))


def message_row(message: MessageInfo) -> tuple[str, ...]:
    time = phrases.moment(message.time) if message.time else ""
    return str(message.number or ""), time, _call(message), _detail(message)


def _call(message: MessageInfo) -> str:
    arguments = _arguments(message)
    words = "encoded" if arguments is None else ", ".join(phrases.arguments(*arguments))
    return f"{message.method}({phrases.brief(words)})"


def _detail(message: MessageInfo) -> str:
    parts = (
        message.alarm and f"alarm {message.alarm!r}",
        message.caller_id and f"asked by instance {message.caller_id!r}",
        phrases.brief(str(message.failure or "")),
        message.instance_id and f"history in instance {message.instance_id!r}",
    )
    return ", ".join(filter(None, parts))


def facts(info: ActorInfo, glimpse: Glimpse) -> Iterator[tuple[str, str]]:
    yield "Actor", info.id
    yield "Class", info.actor + (f", version {info.version}" if info.version else "")
    yield "Status", info.status
    if info.reason:
        yield "Reason", info.reason
    if info.running:
        yield "Running", f"{info.running!r}, as instance {info.instance_id!r}"
    if info.locked_by:
        yield "Locked by", f"instance {info.locked_by!r}"
    for waiter in info.wanted_by:
        yield "Wanted by", f"instance {waiter!r}"
    for name, value in info.state.items():
        yield "State", f"{name}={phrases.value(value)}"
    for table, count in info.rows.items():
        yield "Table", f"{table}, {phrases.counted(count, 'row')}"
        for row in glimpse.rows.get(table, ()):
            yield "", phrases.brief(": ".join(table_row(row)))
        yield from _more(count - len(glimpse.rows.get(table, ())), "rows")
    kinds = (
        ("Inbox", glimpse.inbox, info.inbox),
        ("Delayed", glimpse.delayed, info.delayed + len(info.alarms)),
        ("Failed", info.failed[:_MOST_SHOWN], info.failed_count),
    )
    for label, first, count in kinds:
        for message in first:
            number = f"{message.number}: " if message.number else ""
            time = f" at {phrases.relative(message.time)}" if message.time else ""
            text = ", ".join(filter(None, (f"{number}{_call(message)}{time}", _detail(message))))
            yield "Alarm" if message.alarm and label == "Delayed" else label, text
        yield from _more(count - len(first), "messages")


def _more(count: int, command: str) -> Iterator[tuple[str, str]]:
    if count > 0:
        yield "", f"{count:,} more, which `actor {command}` lists"


def remedies(info: ActorInfo, place: Place, has_engine: bool) -> Iterator[Remedy]:
    """The most pressing first."""

    def command(name: str, *more: str) -> str:
        return place.command(f"actor {name}", info.actor, info.id, *more)

    if not has_engine and (info.inbox or info.delayed or info.alarms or info.running):
        yield advice.no_engine(place)
    if info.reason:
        yield advice.fix_the_code(place)
        yield Remedy("To try it again without a restart:", (command("resume"),))
    if info.instance_id:
        yield Remedy("See what its method waits for:", (place.command("show", info.instance_id),))
        if info.reason:
            yield Remedy("To give that method up, with no cleanup:", (command("terminate"),))
    if info.locked_by:
        yield Remedy("See what its holder waits for:", (place.command("show", info.locked_by),))
    if info.failed:
        why = "Once the cause is fixed, run its failed messages again. Or give one up:"
        yield Remedy(why, (command("redrive"), command("discard", str(info.failed[0].number))))
