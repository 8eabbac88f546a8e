"""Activities: dispatch, attempts, losses and the timeouts that outlast a worker.

A result is fenced three times. The broker takes it only from the task's holder, its task id
names the run, call and attempt, and recording it ends the job. A store that is restored or made
anew gives the same numbers out again, so the id also has the run's id and the time of the call.

The first delivery of a task is not recorded, because that would double the commits. After a
restart each delivery is (the task is *watched*), so that a task which kills its process is
told apart from those that merely wait behind it, and backs off alone.
"""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterable
from typing import Any

from durable_actors.model import queues, tasks
from durable_actors.model.events import (
    ActivityScheduled,
    CallCancelled,
    CallCompleted,
    CallFailed,
    Settlement,
)
from durable_actors.model.failure import Failure
from durable_actors.model.limits import printable
from durable_actors.model.logs import loggable
from durable_actors.model.options import AT_ONCE, NO_OPTIONS
from durable_actors.runtime import views
from durable_actors.runtime.deadlines import MOMENT, Deadline
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.mail import Settle
from durable_actors.runtime.messages import TaskReport
from durable_actors.runtime.records import Job
from durable_actors.runtime.turn import Turn
from durable_broker import Route

#: Instance number, run, call and attempt; then the time of the call, and the random end of the
#: run's id.
_TASK_ID = struct.Struct(">QQIId12s")
_ADDRESS = struct.Struct(">QQII20x")

FREE_LOSSES = 4
MAX_LOSS_DELAY = 300.0
#: How long a call waits when its worker's codec has failed, unless its instance is resumed.
CODEC_DELAY = 60.0
#: The shortest and longest wait of a call whose arguments a worker could not take.
UNFIT_DELAYS = 0.1, 10.0

log = logging.getLogger("durable_actors.engine")


def task_id(number: int, job: Job) -> bytes:
    if not job.task:
        call, run_id = job.command.call, job.run_id[-12:].encode()
        job.task = _TASK_ID.pack(number, job.run, call, job.attempt, job.since, run_id)
    return job.task


def address_of(task: bytes) -> tuple[int, int, int, int]:
    """The instance's number, run, call and attempt. A worker can send any id, which gives zeros."""
    return _ADDRESS.unpack(task) if len(task) == _ADDRESS.size else (0, 0, 0, 0)


def schedule(instance: Instance, command: ActivityScheduled) -> None:
    instance.write(command)
    record = instance.record
    job = Job(record.run, record.run_id, command, instance.turn.now.elapsed)
    job.rules = instance.ledger.created.rules  # type: ignore[union-attr]
    instance.jobs[record.run, command.call] = job
    if command.options is not NO_OPTIONS:
        if AT_ONCE in (command.options.timeout, command.options.total_timeout):
            return _end_later(instance, job, CallFailed(command.call, tasks.overdue(), 0))
        _arm_total(instance, job)
    _enqueue(instance, job)


def restore(instance: Instance, jobs: list[Job]) -> None:
    """Take up the jobs of an instance that was loaded from the store."""
    for job in jobs:
        instance.jobs[job.run, job.command.call] = job
        _arm_total(instance, job)
        state = instance.turn.transport.state(task_id(instance.number, job))
        if state is not None:  # only the actor was gone, not the engine
            _arm_queue(instance, job)
        elif job.not_before is not None:
            instance.deadlines.set(_deadline("retry", job), job.not_before)
        elif job.is_out or job.is_cancelling:
            _lose(instance, job)
        else:
            job.losses = job.losses or 1
            _enqueue(instance, job)


def cancel(instance: Instance, call: int) -> None:
    job = instance.jobs[instance.record.run, call]
    transport, task = instance.turn.transport, task_id(instance.number, job)
    # The transport still has a task that was lost in this turn, but no report will follow.
    if job.not_before is None and transport.state(task) == "out":
        job.is_cancelling = True
        _save(instance, job)
        instance.turn.after_commit(transport.cancel, task)
    else:
        _end_later(instance, job, CallCancelled(call))


def suspend(instance: Instance) -> None:
    """Take the tasks of a paused instance out of their queues. Those that run go on."""
    turn = instance.turn
    for job in instance.jobs.values():
        task = task_id(instance.number, job)
        if job.not_before is None and turn.transport.state(task) != "out":
            turn.after_commit(turn.transport.remove, task)
            _wait(instance, job, 0)


def proceed(instance: Instance) -> None:
    for job in instance.jobs.values():
        if job.not_before is not None:
            instance.deadlines.set(_deadline("retry", job), job.not_before)


def hasten(instance: Instance, jobs: Iterable[Job] | None = None) -> int:
    """End the back-off of these jobs, or of all, and count them."""
    now = instance.turn.now.elapsed
    jobs = instance.jobs.values() if jobs is None else jobs
    waiting = [job for job in jobs if (job.not_before or 0) > now + MOMENT]
    for job in waiting:
        _wait(instance, job, 0)
    return len(waiting)


def release(instance: Instance, call: int) -> None:
    """Deal with a call whose run has closed."""
    job = instance.jobs.get((instance.record.run, call))
    if job is None:
        return
    if job.command.options.on_parent_close == "abandon" and not job.is_cancelling:
        _save(instance, job)  # from now on, no history leads to it
    else:
        _forget(instance, job)


def on_report(instance: Instance, report: TaskReport) -> None:
    job = instance.jobs.get((report.run, report.call))
    turn = instance.turn
    if job is None or (job.task or task_id(instance.number, job)) != report.task_id:
        turn.effects.append((turn.transport.remove, report.task_id))
    elif report.payload[:1] == tasks.CANCELLED and report.kind == "done" and not job.is_cancelling:
        # A restore has taken the cancel back, so this call still wants all its work done.
        turn.after_commit(turn.transport.remove, report.task_id)
        _lose(instance, job)
    elif report.kind == "done":
        ending = tasks.decode_ending(report.payload, turn.settings.max_value_size)
        if isinstance(ending, bytes):
            _end(instance, job, CallCompleted(report.call, ending))
        elif tasks.is_unfit(ending) and not job.is_cancelling:
            _await_other_code(instance, job, ending)
        elif (failure := tasks.counted_failure(ending, job.command.options.retry)) is not None:
            _fail(instance, job, failure)
        else:
            turn.after_commit(turn.transport.remove, report.task_id)
            _lose(instance, job)
    elif report.kind == "note":
        if len(report.payload) <= turn.settings.max_value_size:
            if report.payload.startswith(tasks.VALIDATED):
                job.validated = report.payload.removeprefix(tasks.VALIDATED)
            else:
                job.checkpoint = report.payload
            _save(instance, job)
    elif report.kind == "claimed":
        _reclaim(instance, job)
    elif report.kind == "taken":
        job.is_out = True
        _save(instance, job)
    else:
        turn.after_commit(turn.transport.remove, report.task_id)
        if report.kind == "lost" or job.is_cancelling:
            _lose(instance, job)
        else:
            if job.is_out:
                job.is_out = False
                _save(instance, job)
            _enqueue(instance, job)


def on_deadline(instance: Instance, deadline: Deadline) -> None:
    job = instance.jobs[deadline.run, deadline.call]
    options = job.command.options
    if deadline.kind == "retry":
        if not instance.record.is_paused:  # or it waits for `proceed`
            job.not_before = None
            _save(instance, job)
            _enqueue(instance, job)
        return
    if deadline.kind == "total":
        failure = tasks.unfinished(options.total_timeout)
    elif instance.turn.now.is_before_uptime(job.queue_until):
        _arm_queue(instance, job)
        return
    elif instance.turn.transport.state(task_id(instance.number, job)) != "out":
        failure = tasks.unserved(options.queue_timeout)
    else:
        return
    tried = job.attempt - (job.not_before is not None and job.failure is not None)
    _end(instance, job, CallFailed(deadline.call, failure.caused_by(job.failure), tried))


def _enqueue(instance: Instance, job: Job) -> None:
    if instance.record.is_paused:
        return _wait(instance, job, 0)
    turn, command = instance.turn, job.command
    ledger = instance.ledger
    headers = None if ledger is None else ledger.created.headers
    order = tasks.Order(
        instance.record.id,
        job.run_id,
        command.call,
        command.arguments,
        turn.now.wall,
        headers,
        turn.registry.homes.get(command.name, "") if command.home is None else command.home,
        job.rules,
        not command.is_named,
    )
    watched = job.losses > 0
    if command.options is not NO_OPTIONS or job.is_stored:
        options = command.options
        order.attempt, order.checkpoint, order.validated = (
            job.attempt,
            job.checkpoint,
            job.validated,
        )
        order.last_attempt = options.retry is None or options.retry.is_last(job.attempt)
        order.timeout, order.heartbeat_timeout = options.timeout, options.heartbeat_timeout
        if options.total_timeout is not None:
            # The engine's deadline comes first. This one makes the worker free the thread.
            left = max(job.since + options.total_timeout - turn.now.elapsed, MOMENT)
            order.timeout = min(left, order.timeout or left)
        if options.queue_timeout is not None:
            watched = True
            if job.queue_until is None:
                job.queue_until = _queued_from(turn, job) + options.queue_timeout
                _save(instance, job)
            # Not in this turn, in which a task that was given back still looks taken.
            _arm_queue(instance, job, earliest=turn.now.elapsed + MOMENT)
    task = task_id(instance.number, job)
    key = command.name if command.options is NO_OPTIONS else (command.name, *_routing(command))
    route = turn.routes.get(key) or _new_route(turn, key, command)
    if job.refusals and tasks.is_unfit(job.failure):
        route = route._replace(turn=job.refusals)
    follows = ledger is not None and ledger.calls_done > 0
    payload, is_recovered = tasks.encode(order), job.losses > 0
    turn.effects.append(
        (turn.transport.put, task, route, payload, instance.number, watched, is_recovered, follows)
    )


def _queued_from(turn: Turn, job: Job) -> float:
    """A task that a worker may have run all through a restart is not yet waiting for one."""
    command = job.command
    if job.losses and turn.transport.is_offered(command.name, command.options.queue):
        return max(turn.now.uptime, turn.claims_until)
    return turn.now.uptime


def _routing(command: ActivityScheduled) -> tuple[Any, ...]:
    options = command.options
    return options.queue, options.priority, options.concurrency, options.rate


def _new_route(turn: Turn, key: object, command: ActivityScheduled) -> Route:
    if len(turn.routes) > 10_000:
        turn.routes.clear()
    route = Route(command.name, *_routing(command))
    # The engine's own worker leaves just before the last turn, and that is no news.
    is_ours = turn.settings.threads and route.name in turn.registry.activities
    if not (
        (is_ours and queues.serves(turn.settings.queues, route.queue))
        or turn.transport.is_offered(route.name, route.queue)
        or any(known[:2] == route[:2] for known in turn.routes.values())
    ):
        where = views.on_queue(route.name, route.queue, turn.transport.is_offered)
        log.warning("calls wait, because no worker offers activity %r%s", route.name, where)
    turn.routes[key] = route
    return route


def is_codec_failure(failure: Failure | None) -> bool:
    return failure is not None and failure.type.endswith(tasks.WorkerCodecFailed.__name__)


def _fail(instance: Instance, job: Job, failure: Failure) -> None:
    turn, command, retry = instance.turn, job.command, job.command.options.retry
    if job.is_cancelling:
        _end(instance, job, CallCancelled(command.call))
    elif turn.errands is not None and is_codec_failure(failure):
        turn.after_commit(turn.transport.remove, task_id(instance.number, job))
        job.failure = failure
        _wait(instance, job, CODEC_DELAY)
        if instance.ledger is not None and job.run == instance.record.run:
            instance.block(printable(failure.message))
    elif retry is None or not retry.allows(job.attempt, failure):
        _end(instance, job, CallFailed(command.call, failure, job.attempt))
    else:
        delay = max(retry.delay(job.attempt, turn.random.random()), failure.retry_after)
        _log(instance, job, f"failed and is tried again in {delay:.3g} s", failure)
        turn.after_commit(turn.transport.remove, task_id(instance.number, job))
        job.attempt, job.task, job.failure, job.losses = job.attempt + 1, b"", failure, 0
        _wait(instance, job, delay)


def _await_other_code(instance: Instance, job: Job, failure: Failure) -> None:
    """During a deploy, the next worker may have the right code already."""
    if not tasks.is_unfit(job.failure):
        _log(instance, job, "waits for a worker with the code that its caller had", failure)
    turn = instance.turn
    turn.after_commit(turn.transport.remove, task_id(instance.number, job))
    job.failure, job.refusals = failure, job.refusals + 1
    (shortest, longest), queue_until = UNFIT_DELAYS, job.queue_until
    _wait(instance, job, min(shortest + (turn.now.elapsed - job.since) / 4, longest))
    if queue_until is not None:  # it has yet to find its worker
        job.queue_until = queue_until
        _save(instance, job)
        _arm_queue(instance, job, earliest=turn.now.elapsed + MOMENT)


def _lose(instance: Instance, job: Job) -> None:
    if job.is_cancelling:
        _end_later(instance, job, CallCancelled(job.command.call))
        return
    job.losses += 1
    delay = 0.0
    if job.losses > FREE_LOSSES:
        # The jitter parts a task that kills its process from those that died beside it.
        delay = min(2.0 ** min(job.losses - FREE_LOSSES - 1, 20), MAX_LOSS_DELAY)
        delay *= 1 - instance.turn.random.random() / 2
        _log(instance, job, f"was lost {job.losses} times, so it waits {delay:.3g} s")
    _wait(instance, job, delay)


def _reclaim(instance: Instance, job: Job) -> None:
    """A worker has run the task all through the restart, so it was not lost after all."""
    job.is_out, job.not_before, job.losses = True, None, max(job.losses - 1, 0)
    instance.deadlines.clear(_deadline("retry", job))
    _save(instance, job)
    if job.is_cancelling:
        instance.turn.after_commit(instance.turn.transport.cancel, task_id(instance.number, job))


def _wait(instance: Instance, job: Job, delay: float) -> None:
    job.is_out, job.queue_until = False, None
    job.not_before = instance.turn.now.elapsed + max(delay, MOMENT)
    instance.deadlines.clear(_deadline("queue", job))
    instance.deadlines.set(_deadline("retry", job), job.not_before)
    _save(instance, job)


def _end(instance: Instance, job: Job, event: Settlement) -> None:
    _forget(instance, job)
    if instance.ledger is not None and job.run == instance.record.run:
        instance.offer(event)
    elif isinstance(event, CallFailed):
        _log(instance, job, "failed after its run had closed", event.failure)


def _end_later(instance: Instance, job: Job, event: Settlement) -> None:
    """End a job from the middle of a step or a load, where no input may be offered."""
    _forget(instance, job)
    instance.tell(Settle(instance.number, job.run, event))


def _forget(instance: Instance, job: Job) -> None:
    turn = instance.turn
    del instance.jobs[job.run, job.command.call]
    turn.effects.append((turn.transport.remove, job.task or task_id(instance.number, job)))
    if job.is_stored:
        turn.catalog.delete_job(instance.number, job)
    if instance.deadlines.active:
        for kind in ("retry", "queue", "total"):
            instance.deadlines.clear(_deadline(kind, job))


def _save(instance: Instance, job: Job) -> None:
    instance.turn.catalog.put_job(instance.number, job)


def _arm_total(instance: Instance, job: Job) -> None:
    if (limit := job.command.options.total_timeout) is not None:
        instance.deadlines.set(_deadline("total", job), job.since + limit)


def _arm_queue(instance: Instance, job: Job, earliest: float = 0.0) -> None:
    if job.queue_until is not None:
        due = instance.turn.now.elapsed_of_uptime(job.queue_until)
        instance.deadlines.set(_deadline("queue", job), max(due, earliest))


def _deadline(kind: str, job: Job) -> Deadline:
    return Deadline(kind, job.run, job.command.call)  # type: ignore[arg-type]


def _log(instance: Instance, job: Job, news: str, failure: Failure | None = None) -> None:
    if failure is not None:
        news += f": {loggable(instance.turn.settings.codec, failure)}"
    name, attempt = job.command.name, job.attempt
    fields = {"instance_id": instance.record.id, "activity": name, "attempt": attempt}
    text = printable(f"[{instance.record.id} {name} attempt {attempt}] {news}")
    instance.turn.after_commit(lambda: log.warning("%s", text, extra=fields))
