"""What the two pages about actors read: the list, and one actor."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from durable_actors.model import actor_requests as asked
from durable_actors.model import requests
from durable_actors.model.actors.changes import MAX_ROW_KEY_BYTES, Address
from durable_actors.model.actors.info import MessageInfo
from durable_actors.model.actors.screens import GlanceScreen
from durable_actors.model.errors import BadValue, CodecFailed, NotFound, Refused, StoreDamaged
from durable_actors.model.limits import check_name
from durable_actors.model.options import choice
from durable_actors.ui.actions import ACTIONS, Fields, address_in, page_after
from durable_actors.ui.rendering import Page, url
from durable_actors.ui.source import Access
from durable_actors.workflow.actors import row_keys

T = TypeVar("T")

_PAGE = 20
_MOST_CLASSES = 100
_MESSAGE_KEY_BYTES = 32
#: The fields of an actor's address that say where each of its lists is.
_PLACES = ("table", "key", "rows", "inbox", "delayed", "failed")


class Excerpt(NamedTuple, Generic[T]):
    """One page of an actor's rows or messages."""

    items: list[T]
    #: Where the next page starts, in hexadecimal.
    next: str | None = None
    #: Why it cannot be read. The rest of the actor's page still can.
    problem: str = ""


def listing(engine: Access, fields: Fields) -> Page:
    status = engine.ask(requests.GetStatus())
    chosen = {name: fields.get(name, "") for name in ("class", "id", "only")}
    chosen["class"] = chosen["class"] or next(iter(status.actors), "")
    start, screen = fields.get("from", ""), GlanceScreen([], None)
    if chosen["class"]:
        only: Any = chosen["only"] and choice(chosen["only"], "the filter", ("blocked", "failed"))
        request = asked.BrowseActors(check_name(chosen["class"], "the class"), only=only)
        request.prefix = chosen["id"] and check_name(chosen["id"], "the id")
        request.start = check_name(start, "the page's start") if start else None
        screen = engine.ask(request)
    return page_after(
        "actors",
        fields,
        status=status,
        classes=list(status.actors.items())[:_MOST_CLASSES],
        chosen=chosen,
        start=start,
        screen=screen,
    )


def one(engine: Access, fields: Fields) -> Page | str:
    address = address_in(fields)
    try:
        screen = engine.ask(asked.BrowseActor(*address))
    except NotFound:
        # An actor with no state goes with its last message, which the action may have taken.
        if (done := fields.get("done")) not in ACTIONS:
            raise
        return url("actors", **{"class": address[0]}, done=done)
    info, places = screen.info, {name: fields.get(name, "") for name in _PLACES}
    table = places["table"] or min(info.rows, default="")
    counts = {"inbox": info.inbox, "delayed": info.delayed + screen.alarms}
    counts["failed"] = info.failed_count
    messages = {
        kind: _listed(_messages, engine, address, kind, places) if count else Excerpt([])
        for kind, count in counts.items()
    }
    return page_after(
        "actor",
        fields,
        screen=screen,
        info=info,
        places=places,
        table=table,
        rows=_listed(_rows, engine, address, table, places) if table else Excerpt([]),
        messages=messages,
        counts=counts,
    )


def _listed(read: Callable[..., Excerpt[T]], *arguments: object) -> Excerpt[T]:
    try:
        return read(*arguments)
    except (StoreDamaged, CodecFailed, Refused) as error:
        return Excerpt([], problem=str(error))
    except NotFound:  # it has gone since the page's first request
        return Excerpt([])


def _messages(engine: Access, address: Address, kind: Any, places: Fields) -> Excerpt[MessageInfo]:
    start = _start(places[kind], _MESSAGE_KEY_BYTES)
    page = engine.ask(asked.ListMessages(*address, kind, start, _PAGE))
    return Excerpt(page.messages, page.next.hex() if page.next else None)


def _rows(
    engine: Access, address: Address, table: str, places: Fields
) -> Excerpt[tuple[str, bytes]]:
    start = _start(places["rows"], MAX_ROW_KEY_BYTES + 1) or _key(places["key"])
    request = asked.ListRows(*address, check_name(table, "the table's name"), start, _PAGE)
    page = engine.ask(request)
    keys = (repr(row_keys.decode(key)) for key in page.keys)
    request.start, request.limit = page.next, 1
    following = engine.ask(request).keys if page.next else []
    return Excerpt(
        list(zip(keys, page.values, strict=True)), following[0].hex() if following else None
    )


def _start(text: str, most: int) -> bytes | None:
    try:
        if len(start := bytes.fromhex(text)) <= most:
            return start or None
    except ValueError:
        pass
    raise BadValue("the address does not say where the page starts; open the actor again")


def _key(text: str) -> bytes | None:
    """A key as the page shows it. What is no literal is taken for text, without its quotes."""
    if not text:
        return None
    if len(text) > 5 * MAX_ROW_KEY_BYTES:
        raise BadValue(f"a table's key may take {MAX_ROW_KEY_BYTES} bytes; use a shorter one")
    try:
        return row_keys.encode(ast.literal_eval(text.strip()))
    except (BadValue, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return row_keys.encode(text)
