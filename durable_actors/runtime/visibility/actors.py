"""Describing and listing actors, from the store alone."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from durable_actors.model import actor_requests as asked
from durable_actors.model.actor_requests import NOBODY, MethodResult
from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.actors.info import ActorInfo, ActorStatus, MessageInfo
from durable_actors.model.errors import Blocked, NotFound, StoreDamaged
from durable_actors.model.info import Status
from durable_actors.model.requests import Ref
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors import outcomes
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.inboxes import ActorMessage, Inbox
from durable_actors.runtime.tables.actors.records import (
    ActorRecord,
    ActorRecords,
    DamagedState,
    StoredActor,
)
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.visibility.describe import moment

_PAGE = 200
_PAGE_BYTES = 4 * 1024 * 1024
#: How many failed messages and alarms a description has, and how many of those that wait for it.
MOST_SHOWN, _MOST_WAITERS = 1_000, 20


def missing(address: Address) -> NotFound:
    return NotFound(f"there is no {actor_label(address)}; one exists once a message changes it")


def find(tables: Tables[Any], request: asked.AboutActor[Any]) -> StoredActor:
    if (stored := ActorRecords(tables).get((request.actor, request.id))) is None:
        raise missing((request.actor, request.id))
    return stored


def id_of(tables: Tables[Any], number: int) -> str | None:
    record = tables.record(number)
    return None if record is None else record.id


def reason_of(tables: Tables[Any], record: ActorRecord) -> str:
    """Why an actor is blocked, by its state or by its running method."""
    running = tables.record(record.running) if record.running else None
    return running.reason if running and running.status is Status.BLOCKED else record.reason


def status_of(record: ActorRecord, reason: str) -> ActorStatus:
    if reason:
        return ActorStatus.BLOCKED
    if record.running or record.holder:
        return ActorStatus.RUNNING if record.running else ActorStatus.LOCKED
    return ActorStatus.IDLE


def describe(tables: Tables[Any], request: asked.DescribeActor, now: Now) -> ActorInfo:
    return describe_stored(tables, (request.actor, request.id), find(tables, request), now)


def describe_stored(
    tables: Tables[Any], address: Address, stored: StoredActor, now: Now
) -> ActorInfo:
    """One that is damaged is shown as blocked, with what its record says."""
    record, state = stored
    if isinstance(state, DamagedState):
        record, state = replace(record, reason=state.reason), {}
    try:
        return _read_info(tables, address, StoredActor(record, state), now)
    except StoreDamaged as damage:
        bare = replace(record, alarms=0, failed=0, parked=0, running=None)
        bare.reason = f"its messages cannot be read: {damage}"
        info = _read_info(tables, address, StoredActor(bare, state), now)
        return replace(info, failed_count=record.failed)


def _read_info(tables: Tables[Any], address: Address, stored: StoredActor, now: Now) -> ActorInfo:
    record, inbox = stored.record, Inbox(tables, stored.record)
    reason = reason_of(tables, record)
    alarms = islice(inbox.alarms(), MOST_SHOWN) if record.alarms else ()
    parked = islice(Claims(tables).parked_at(record), _MOST_WAITERS) if record.parked else ()
    return ActorInfo(
        *address,
        status=status_of(record, reason),
        reason=reason,
        version=record.version,
        packed_state=stored.state or {},
        rows=dict(record.lengths or {}),
        inbox=record.queued,
        delayed=record.delayed,
        failed=_page_of(_failed(tables, inbox, None), MOST_SHOWN).messages if record.failed else [],
        failed_count=record.failed,
        alarms={name: moment(now.wall_of(due)) for name, due in alarms},
        running=inbox.running().method if record.running else None,
        instance_id=id_of(tables, record.running) if record.running else None,
        locked_by=id_of(tables, record.holder.number) if record.holder else None,
        wanted_by=[name for _, owner in parked if (name := id_of(tables, owner.number))],
    )


def page(tables: Tables[Any], request: asked.ListActors, now: Now) -> asked.ActorPage:
    infos, size = list[ActorInfo](), 0
    found = ActorRecords(tables).scan(request.actor, request.prefix, request.start or "")
    for address, stored in found:
        if len(infos) == _PAGE or size > _PAGE_BYTES:
            return asked.ActorPage(infos, address[1])
        infos.append(info := describe_stored(tables, address, stored, now))
        size += sum(map(len, info.packed_state.values())) + sum(map(_size, info.failed))
        size += 1_000 * len(info.alarms)
    return asked.ActorPage(infos, None)


def messages(tables: Tables[Any], request: asked.ListMessages, now: Now) -> asked.MessagePage:
    inbox = Inbox(tables, find(tables, request).record)
    if request.kind == "failed":
        return _page_of(_failed(tables, inbox, request.start), request.limit)
    if request.kind == "inbox":
        waiting = inbox.waiting(request.start)
        return _page_of(((key, _shown(tables, each)) for key, each in waiting), request.limit)
    timers = (
        (key, _shown(tables, each, time=moment(now.wall_of(keys.ALARM_KEY.unpack(key)[0]))))
        for key, each in inbox.timers(request.start)
    )
    return _page_of(timers, request.limit)


def _failed(
    tables: Tables[Any], inbox: Inbox[Any], start: bytes | None
) -> Iterator[tuple[bytes, MessageInfo]]:
    for number, each in inbox.failed(int.from_bytes((start or b"")[:8])):
        details = {"number": number, "failure": each.failure, "instance_id": each.instance_id}
        yield number.to_bytes(8), _shown(tables, each.message, time=moment(each.wall), **details)


def _shown(tables: Tables[Any], message: ActorMessage, **details: Any) -> MessageInfo:
    caller = id_of(tables, message.sender.number) if message.sender and message.is_ask else None
    alarm = message.alarm[0] if message.alarm else None
    details["target"] = message.target
    return MessageInfo(message.method, message.arguments, alarm=alarm, caller_id=caller, **details)


def _size(message: MessageInfo) -> int:
    failure = message.failure
    return len(message.packed_arguments) + (len(failure.traceback) + 1_000 if failure else 0)


def _page_of(found: Iterator[tuple[bytes, MessageInfo]], most: int) -> asked.MessagePage:
    infos, size = list[MessageInfo](), 0
    for key, info in found:
        if len(infos) == most or size > _PAGE_BYTES:
            return asked.MessagePage(infos, key)
        infos.append(info)
        size += _size(info)
    return asked.MessagePage(infos, None)


def rows(tables: Tables[Any], request: asked.ListRows) -> asked.RowPage:
    stored = TableRows(tables, find(tables, request).record.number)
    found = stored.page(request.table, request.start, False, request.limit)
    after = found[-1][0] + b"\0" if found else None
    return asked.RowPage([key for key, _ in found], [value for _, value in found], after)


def token_of(request: asked.AwaitAnswer) -> bytes:
    address = None if request.is_atomic else request.actors[0]
    return outcomes.token_of(address, request.key, request.is_kept)


def outcome(tables: Tables[Any], request: asked.AwaitAnswer, now: Now) -> MethodResult | None:
    """None while the message has not ended."""
    if (known := outcomes.read(tables, token_of(request), now)) is None:
        raise NotFound("the message is no longer in the store, which may have been restored")
    return None if known.ending == "running" else MethodResult(known.value, known.failure)


def still_blocked(address: Address, reason: str) -> Blocked:
    return Blocked(f"{actor_label(address)} is blocked, and the message waits for it: {reason}")


def awaited(tables: Tables[Any], request: asked.AwaitAnswer, now: Now) -> MethodResult:
    if (result := outcome(tables, request, now)) is not None:
        return result
    ref = NOBODY
    for address in request.actors:
        if (stored := ActorRecords(tables).get(address)) is not None:
            if reason := reason_of(tables, stored.record):
                raise still_blocked(address, reason)
            ref = NOBODY if request.is_atomic else Ref(stored.record.number, 0.0)
    return MethodResult(wait=ref)
