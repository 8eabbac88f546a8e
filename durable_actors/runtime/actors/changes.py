"""Stores what a method has done to its own actor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from durable_actors.model import ids
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.actors.changes import Changes
from durable_actors.model.errors import Refused
from durable_actors.runtime.actors import answers
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.deadlines import MOMENT
from durable_actors.runtime.tables import backlog, keys
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.actors.records import PackedState
from durable_actors.runtime.turn.effects import WakeRequests


def check_inbox(actor: LiveActor, more: int) -> None:
    record, most = actor.record, actor.services.settings.max_inbox
    if actor.damage is not None:
        raise actor.damage
    if more and record.messages + more > most:
        raise Refused(
            f"{actor} may keep {most:,} messages (max_inbox), and cannot take {more:,} more: it "
            f"has {record.queued:,} in its inbox, {record.delayed:,} delayed, {record.alarms:,} "
            f"alarms and {record.failed:,} failed; send again once it has taken some, or discard "
            "those that have failed"
        )


def room_to_drain(line: ActorLine, inbox_bytes: int = 0) -> Callable[[], int]:
    """What a client's message must leave free. It may add to the largest inbox or table.

    The method that works a table or an inbox off copies it into its history, and into its calls.
    """
    room = line.services.room
    size = max(inbox_bytes, room.largest_inbox.size) + room.largest_table.size
    return partial(min, size, backlog.most_to_drain(line.tables.store))


def size_of(changes: Changes) -> tuple[int, int]:
    """The bytes and rows that they write."""
    size, count = sum(map(len, changes.state.values())), 1
    for table in changes.tables.values() if changes.tables else ():
        size += sum(len(key) + len(data or b"") for key, data in table.rows.items())
        count += len(table.rows)
    for alarm in changes.alarms.values() if changes.alarms else ():
        size, count = size + (len(alarm.call.arguments) if alarm else 0), count + 2
    return size, count


def make_room(actor: LiveActor, changes: Changes) -> bool:
    """Whether they delete rows, or all of the actor."""
    if changes.is_deleted or not changes.tables:
        return changes.is_deleted
    lengths = actor.record.lengths or {}
    return any(table.length < lengths.get(name, 0) for name, table in changes.tables.items())


def apply(
    line: ActorLine, actor: LiveActor, changes: Changes, base: PackedState, cause: ActorMessage
) -> None:
    """`base` is the state to which they add, if they make the actor exist or it does."""
    record = actor.record
    if changes.is_deleted:
        wipe(actor)
    if changes.state or changes.tables:
        actor.state = base | changes.state
        record.revision += 1
        record.active_at = line.batch.now.uptime
    for name, rows in changes.tables.items() if changes.tables else ():
        actor.rows.apply(name, rows)
        line.services.room.largest_table.note((actor.number, name), rows.length, rows.rows.values())
        lengths = (record.lengths or {}) | {name: rows.length}
        record.lengths = {table: length for table, length in lengths.items() if length} or None
    for name, alarm in changes.alarms.items() if changes.alarms else ():
        if alarm is None:
            actor.messages.clear_alarm(name)
            continue
        call, seed = alarm.call, ids.derive(name, "alarm", 0, answers.seed_of(line, cause))
        message = ActorMessage(call.method, call.arguments, seed, headers=cause.headers)
        if (call.actor, call.id) != actor.address:
            message.target = call.actor, call.id
        actor.messages.set_alarm(name, message, due_after(line, message, max(alarm.delay, MOMENT)))
        bring_about(actor, base)


def due_after(line: ActorLine, message: ActorMessage, delay: float) -> float:
    now = line.batch.now
    message.timing = None if now.booted_at is None else (now.elapsed, delay)
    return now.elapsed + delay


def bring_about(actor: LiveActor, defaults: PackedState) -> None:
    if actor.state is None:
        actor.state, actor.record.active_at = defaults, actor.batch.now.uptime
        actor.record.revision += 1


def wipe(actor: LiveActor) -> None:
    """Delete its state, rows, alarms and streams. Its messages stay, and meet fresh state."""
    record, tables = actor.record, actor.tables
    for name in record.lengths or ():
        actor.rows.drop(name)
        actor.services.room.largest_table.note((actor.number, name), 0, ())
    for name, _ in list(actor.messages.alarms()) if record.alarms else ():
        actor.messages.clear_alarm(name)
    if record.has_streams:
        tables.move_expiring(keys.STREAMS, actor.number, None)
        tables.store.drop(keys.STREAMS + actor.number.to_bytes(8))
        tables.pipeline.let_go(actor.number)
        actor.batch.add(WakeRequests(NOBODY.number, ("streams", *actor.address)))
    actor.state, record.lengths, record.has_streams, record.reason = None, None, False, ""
    record.revision, record.is_in_doubt = record.revision + 1, False
    actor.try_again()
