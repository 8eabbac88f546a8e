"""Activities: dispatch, losses and the timeouts that outlast a worker.

A task's id names the run, call and attempt. A store that is restored or made anew gives the same
numbers out again, so the id also has the run's id and the time of the call.

The first delivery of a task is not recorded, because that would double the commits. After a
restart each delivery is (the task is *watched*), so that a task which kills its process is
told apart from those that merely wait behind it, and backs off alone.
"""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable
from typing import Any

from durable_actors.model import queues, tasks
from durable_actors.model.events import (
    ActivityScheduled,
    CallCancelled,
    CallFailed,
    Settlement,
)
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import printable
from durable_actors.model.logs import loggable
from durable_actors.model.options import AT_ONCE, NO_OPTIONS
from durable_actors.runtime.clock import corrected
from durable_actors.runtime.hosting.deadlines import MOMENT, Deadline
from durable_actors.runtime.instances.codecs import blocks
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import Refill
from durable_actors.runtime.tables.messages import Settle
from durable_actors.runtime.tables.rows import PendingActivity
from durable_actors.runtime.turn.effects import (
    CancelTask,
    ParkCalls,
    PutTask,
    RemoveTask,
)
from durable_actors.runtime.turn.overflow import TaskQueue
from durable_actors.runtime.turn.room import is_stored_ahead
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe
from durable_broker import Route

#: Instance number, run, call and attempt; then the time of the call, and the random end of the
#: run's id.
_TASK_ID = struct.Struct(">QQIId12s")
_ADDRESS = struct.Struct(">QQII20x")

FREE_LOSSES = 4
MAX_LOSS_DELAY = 300.0

log = logging.getLogger("durable_actors.engine")


def task_id(number: int, pending: PendingActivity) -> bytes:
    if not pending.task:
        call, run_id = pending.command.call, pending.run_id[-12:].encode()
        pending.task = _TASK_ID.pack(
            number, pending.run, call, pending.attempt, pending.since, run_id
        )
    return pending.task


def address_of(task: bytes) -> tuple[int, int, int, int]:
    """The instance's number, run, call and attempt. A worker can send any id, which gives zeros."""
    return _ADDRESS.unpack(task) if len(task) == _ADDRESS.size else (0, 0, 0, 0)


def schedule(instance: Instance, command: ActivityScheduled) -> None:
    instance.write(command)
    record = instance.record
    pending = PendingActivity(record.run, record.run_id, command, instance.batch.now.elapsed)
    pending.rules = instance.run_state.created.rules  # type: ignore[union-attr]
    instance.activities[record.run, command.call] = pending
    if command.options is not NO_OPTIONS:
        if AT_ONCE in (command.options.timeout, command.options.total_timeout):
            return _end_later(instance, pending, CallFailed(command.call, tasks.overdue(), 0))
        _arm_total(instance, pending)
        if is_stored_ahead(command):
            save(instance, pending)
    enqueue(instance, pending)


def restore(instance: Instance, stored: list[PendingActivity]) -> None:
    """Take up the activities of an instance that was loaded from the store."""
    for pending in stored:
        instance.activities[pending.run, pending.command.call] = pending
        _arm_total(instance, pending)
        state = instance.services.transport.state(task_id(instance.number, pending))
        if state is not None:  # only the actor was gone, not the engine
            arm_queue(instance, pending)
        elif pending.not_before is not None:
            instance.deadlines.set(deadline_of("retry", pending), pending.not_before)
        elif pending.is_out or pending.is_cancelling:
            lose(instance, pending)
        else:
            queue = _queue_of(instance.services, pending.command)
            is_parked = instance.number in queue and not pending.refusals
            if not (is_parked and pending.since > instance.services.opened_at):
                pending.losses = pending.losses or 1
            if is_parked:
                _note_parked(instance, queue, pending)
                arm_queue(instance, pending)
            else:
                enqueue(instance, pending)


def on_refill(instance: Instance, message: Refill) -> None:
    queue = message.queue
    parked = instance.parked.pop(queue, {}) if instance.parked else {}
    if parked and not queue.admits(instance.batch.now, instance.number, 0, False, is_next=True):
        assert instance.parked is not None
        instance.parked[queue] = parked  # it keeps its place
        return
    instance.batch.add(ParkCalls(queue, instance.number, None))
    for key in parked:
        enqueue(instance, instance.activities[key], was_parked=True)


def _note_parked(instance: Instance, queue: TaskQueue, pending: PendingActivity) -> None:
    instance.parked = instance.parked or {}
    instance.parked.setdefault(queue, {})[pending.run, pending.command.call] = None


def unpark(instance: Instance, pending: PendingActivity) -> None:
    if not instance.parked:
        return
    queue, key = _queue_of(instance.services, pending.command), (pending.run, pending.command.call)
    if key in (parked := instance.parked.get(queue, {})):
        del parked[key]
        instance.batch.add(ParkCalls(queue, instance.number, -1))
        if not parked:
            del instance.parked[queue]


def cancel(instance: Instance, call: int) -> None:
    pending = instance.activities[instance.record.run, call]
    transport, task = instance.services.transport, task_id(instance.number, pending)
    # The transport still has a task that was lost in this turn, but no report will follow.
    if pending.not_before is None and transport.state(task) == "out":
        pending.is_cancelling = True
        save(instance, pending)
        instance.batch.add(CancelTask(task))
        instance.services.room.doubt(instance.number)  # its result may be waiting for room
    else:
        _end_later(instance, pending, CallCancelled(call))


def suspend(instance: Instance) -> None:
    """Take the tasks of a paused instance out of their queues. Those that run go on."""
    services = instance.services
    for pending in instance.activities.values():
        task = task_id(instance.number, pending)
        if pending.not_before is None and services.transport.state(task) != "out":
            withdraw(instance, pending)
            wait(instance, pending, 0)


def proceed(instance: Instance) -> None:
    for pending in instance.activities.values():
        if pending.not_before is not None:
            instance.deadlines.set(deadline_of("retry", pending), pending.not_before)


def hasten(
    instance: Instance, which: Callable[[PendingActivity], bool] = lambda pending: True
) -> int:
    """End the back-off of some activities, and count them."""
    soon = instance.batch.now.elapsed + MOMENT
    waiting = [
        each
        for each in instance.activities.values()
        if (each.not_before or 0) > soon and which(each)
    ]
    for pending in waiting:
        wait(instance, pending, 0)
    return len(waiting)


def release(instance: Instance, call: int) -> None:
    """Deal with a call whose run has closed."""
    pending = instance.activities.get((instance.record.run, call))
    if pending is None:
        return
    if pending.command.options.on_parent_close == "abandon" and not pending.is_cancelling:
        save(instance, pending)  # from now on, no history leads to it
    else:
        _forget(instance, pending)


def on_deadline(instance: Instance, deadline: Deadline) -> None:
    pending = instance.activities[deadline.run, deadline.call]
    options = pending.command.options
    if deadline.kind == "retry":
        if not instance.record.is_paused:  # or it waits for `proceed`
            pending.not_before = None
            save(instance, pending)
            enqueue(instance, pending)
        return
    if deadline.kind == "total":
        failure = tasks.unfinished(options.total_timeout)
    elif instance.batch.now.is_before_uptime(pending.queue_until):
        arm_queue(instance, pending)
        return
    elif instance.services.transport.state(task_id(instance.number, pending)) != "out":
        failure = tasks.unserved(options.queue_timeout)
    else:
        return
    tried = pending.attempt - (pending.not_before is not None and pending.failure is not None)
    end(instance, pending, CallFailed(deadline.call, failure.caused_by(pending.failure), tried))


def enqueue(instance: Instance, pending: PendingActivity, was_parked: bool = False) -> None:
    if instance.record.is_paused:
        return wait(instance, pending, 0)
    services, command = instance.services, pending.command
    run_state = instance.run_state
    headers = None if run_state is None else run_state.created.headers
    task = tasks.ActivityTask(
        instance.record.id,
        pending.run_id,
        command.call,
        command.arguments,
        services.batch.now.wall,
        headers,
        services.registry.homes.get(command.name, "") if command.home is None else command.home,
        pending.rules,
        not command.is_named,
        command.occurrence,
    )
    task.digest, task.is_own = command.digest, not command.is_declared
    if was_parked and not pending.is_stored:
        task.queued = services.batch.now.wall_of(pending.since)
    watched = pending.losses > 0
    if command.options is not NO_OPTIONS or pending.is_stored:
        options = command.options
        task.attempt = pending.attempt
        task.checkpoint, task.validated = pending.checkpoint, pending.validated
        task.last_attempt = options.retry is None or options.retry.is_last(pending.attempt)
        task.timeout, task.heartbeat_timeout = options.timeout, options.heartbeat_timeout
        if options.total_timeout is not None:
            # The engine's deadline comes first. This one makes the worker free the thread.
            since = corrected(pending.since, services.loading.credits)
            left = max(since + options.total_timeout - services.batch.now.elapsed, MOMENT)
            task.timeout = min(left, task.timeout or left)
        if options.queue_timeout is not None:
            watched = True
            if pending.queue_until is None:
                pending.queue_until = _queued_from(services, pending) + options.queue_timeout
                save(instance, pending)
            # Not in this turn, in which a task that was given back still looks taken.
            arm_queue(instance, pending, earliest=services.batch.now.elapsed + MOMENT)
    queue = _queue_of(services, command)
    route, follows = queue.route, run_state is not None and run_state.calls_done > 0
    payload, is_recovered = tasks.encode(task), pending.losses > 0
    if pending.refusals:  # it has only just had its turn
        if tasks.is_unfit(pending.failure):
            route = route._replace(turn=pending.refusals)
    elif (instance.parked and queue in instance.parked) or not queue.admits(
        services.batch.now, instance.number, len(payload), follows, was_parked
    ):
        _note_parked(instance, queue, pending)
        return instance.batch.add(ParkCalls(queue, instance.number, 1))
    instance.batch.add(
        PutTask(
            task_id(instance.number, pending),
            route,
            payload,
            instance.number,
            watched,
            is_recovered,
            follows,
        )
    )


def _queued_from(services: Services, pending: PendingActivity) -> float:
    """A task that a worker may have run all through a restart is not yet waiting for one."""
    command = pending.command
    if pending.losses and services.transport.is_offered(command.name, command.options.queue):
        return max(services.batch.now.uptime, services.claims_until)
    return services.batch.now.uptime


def _routing(command: ActivityScheduled) -> tuple[Any, ...]:
    options = command.options
    return options.queue, options.priority, options.concurrency, options.rate


def _queue_of(services: Services, command: ActivityScheduled) -> TaskQueue:
    key = command.name if command.options is NO_OPTIONS else (command.name, *_routing(command))
    return services.overflow.queues.get(key) or _new_queue(services, key, command)


def _new_queue(services: Services, key: object, command: ActivityScheduled) -> TaskQueue:
    route = Route(command.name, *_routing(command))
    # The engine's own worker leaves just before the last turn, and that is no news.
    is_ours = services.settings.threads and route.name in services.registry.activities
    if not (
        (is_ours and queues.serves(services.settings.queues, route.queue))
        or services.transport.is_offered(route.name, route.queue)
        or any(known.route[:2] == route[:2] for known in services.overflow.queues.values())
    ):
        where = describe.on_queue(route.name, route.queue, services.transport.is_offered)
        log.warning("calls wait, because no worker offers activity %r%s", route.name, where)
    return services.overflow.add_queue(key, route)


def lose(instance: Instance, pending: PendingActivity) -> None:
    if pending.is_cancelling:
        _end_later(instance, pending, CallCancelled(pending.command.call))
        return
    pending.losses += 1
    delay = 0.0
    if pending.losses > FREE_LOSSES:
        # The jitter parts a task that kills its process from those that died beside it.
        delay = min(2.0 ** min(pending.losses - FREE_LOSSES - 1, 20), MAX_LOSS_DELAY)
        delay *= 1 - instance.services.random.random() / 2
        log_news(instance, pending, f"was lost {pending.losses} times, so it waits {delay:.3g} s")
    wait(instance, pending, delay)


def wait(instance: Instance, pending: PendingActivity, delay: float) -> None:
    pending.is_out, pending.queue_until = False, None
    pending.not_before = instance.batch.now.elapsed + max(delay, MOMENT)
    instance.deadlines.clear(deadline_of("queue", pending))
    instance.deadlines.set(deadline_of("retry", pending), pending.not_before)
    save(instance, pending)


def end(instance: Instance, pending: PendingActivity, event: Settlement) -> None:
    _forget(instance, pending)
    if pending.failure is not None and blocks.is_blocking(pending):
        blocks.reconsider(instance)
    if instance.run_state is not None and pending.run == instance.record.run:
        instance.offer(event)
    elif isinstance(event, CallFailed):
        log_news(instance, pending, "failed after its run had closed", event.failure)


def _end_later(instance: Instance, pending: PendingActivity, event: Settlement) -> None:
    """End a call from the middle of a step or a load, where no input may be offered."""
    _forget(instance, pending)
    instance.tell(Settle(instance.number, pending.run, event))


def _forget(instance: Instance, pending: PendingActivity) -> None:
    del instance.activities[pending.run, pending.command.call]
    if instance.parked:
        unpark(instance, pending)
    instance.batch.add(RemoveTask(pending.task or task_id(instance.number, pending)))
    if pending.is_stored:
        instance.tables.delete_pending_activity(instance.number, pending)
    if instance.deadlines.active:
        for kind in ("retry", "queue", "total"):
            instance.deadlines.clear(deadline_of(kind, pending))


def withdraw(instance: Instance, pending: PendingActivity) -> None:
    unpark(instance, pending)
    instance.batch.add(RemoveTask(task_id(instance.number, pending)))


def save(instance: Instance, pending: PendingActivity) -> None:
    instance.tables.put_pending_activity(instance.number, pending)


def _arm_total(instance: Instance, pending: PendingActivity) -> None:
    if (limit := pending.command.options.total_timeout) is not None:
        since = corrected(pending.since, instance.services.loading.credits)
        instance.deadlines.set(deadline_of("total", pending), since + limit)


def arm_queue(instance: Instance, pending: PendingActivity, earliest: float = 0.0) -> None:
    if pending.queue_until is not None:
        due = instance.batch.now.elapsed_of_uptime(pending.queue_until)
        instance.deadlines.set(deadline_of("queue", pending), max(due, earliest))


def deadline_of(kind: str, pending: PendingActivity) -> Deadline:
    return Deadline(kind, pending.run, pending.command.call)  # type: ignore[arg-type]


def log_news(
    instance: Instance, pending: PendingActivity, news: str, failure: Failure | None = None
) -> None:
    if failure is not None:
        news += f": {loggable(instance.services.settings.codec, failure)}"
    name, attempt = pending.command.name, pending.attempt
    text = printable(f"[{instance.record.id} {name} attempt {attempt}] {news}")
    fields = {"instance_id": instance.record.id, "activity": name, "attempt": attempt}
    instance.batch.log(logging.WARNING, "%s", text, **fields)
