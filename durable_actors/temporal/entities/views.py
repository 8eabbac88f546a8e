"""What an entity shows of its actor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice

from durable_actors.model import actor_requests as asked
from durable_actors.model.actors.info import ActorInfo, ActorStatus, MessageInfo
from durable_actors.model.requests import StreamPage
from durable_actors.temporal import mail
from durable_actors.temporal.contents import CarriedRows
from durable_actors.temporal.entities.actor import CarriedActor, KeptStream, Stored
from durable_actors.temporal.mail import Message

_PAGE, _MOST_SHOWN = 200, 1_000
#: With one more message and the actor's state, it still fits in an answer.
_PAGE_BYTES = 200_000
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def _moment(wall: float) -> datetime:
    return datetime.fromtimestamp(min(wall, _LAST_MOMENT), UTC)


def _found(actor: CarriedActor) -> Stored:
    if not actor.exists:
        raise mail.missing(actor.address)
    return actor.stored


def describe(actor: CarriedActor) -> ActorInfo:
    stored = _found(actor)
    contents, running, reason = stored.contents, stored.running, actor.clog or stored.reason
    status = ActorStatus.RUNNING if running else ActorStatus.IDLE
    alarms = islice(sorted(contents.alarms.items()), _MOST_SHOWN)
    return ActorInfo(
        *actor.address,
        status=ActorStatus.BLOCKED if reason else status,
        reason=reason,
        version=contents.version,
        packed_state=contents.state or {},
        rows=contents.lengths,
        inbox=len(stored.inbox) + len(stored.reads),
        delayed=len(stored.delayed),
        failed=_page_of(_failed(stored), 0, _MOST_SHOWN).messages,
        failed_count=len(stored.failed),
        alarms={name: _moment(each.due) for name, each in alarms},
        running=running.message.call.method if running else None,
        instance_id=running.instance_id if running else None,
        locked_by=None,
        wanted_by=[],
    )


def messages(actor: CarriedActor, request: asked.ListMessages) -> asked.MessagePage:
    stored, start = _found(actor), int.from_bytes(request.start or b"")
    if request.kind == "failed":
        return _page_of(_failed(stored), start, _PAGE)
    if request.kind == "inbox":
        waiting = (*stored.reads.values(), *stored.inbox.values())
        return _page_of(enumerate(map(_shown, waiting)), start, _PAGE)
    alarms = [a for a in stored.contents.alarms.values() if a.message.id not in stored.inbox]
    timers = sorted([*stored.delayed, *alarms], key=lambda each: (each.due, each.number))
    return _page_of(enumerate(_shown(each.message, each.due) for each in timers), start, _PAGE)


def _shown(message: Message, due: float | None = None) -> MessageInfo:
    time = None if due is None else _moment(due)
    caller = message.caller.instance_id if message.caller else None
    return MessageInfo(message.call.method, message.call.arguments, time, message.alarm, caller)


def _failed(stored: Stored) -> Iterator[tuple[int, MessageInfo]]:
    for number, each in stored.failed.items():
        call, outcome = each.message.call, each.outcome
        details = each.message.alarm, None, number, outcome.failure, outcome.instance_id
        yield number, MessageInfo(call.method, call.arguments, _moment(each.wall), *details)


def _page_of(found: Iterable[tuple[int, MessageInfo]], start: int, most: int) -> asked.MessagePage:
    infos, size = list[MessageInfo](), 0
    for place, info in found:
        if place < start:
            continue
        if len(infos) == most or size > _PAGE_BYTES:
            return asked.MessagePage(infos, place.to_bytes(8))
        infos.append(info)
        size += mail.size_of(info)
    return asked.MessagePage(infos, None)


def rows(actor: CarriedActor, request: asked.ListRows) -> asked.RowPage:
    stored = CarriedRows(_found(actor).contents, 0)
    found = stored.page(request.table, request.start, False, _MOST_SHOWN)
    after = found[-1][0] + b"\0" if found else None
    return asked.RowPage([key for key, _ in found], [value for _, value in found], after)


def stream(actor: CarriedActor, name: str, start: int) -> StreamPage:
    kept = actor.stored.streams.get(name, KeptStream())
    if start < kept.first:
        return StreamPage([], False, first=kept.first)
    return StreamPage(kept.values[start - kept.first :], False)
