"""An async method is run by an instance of its own, and holds its actor until that closes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from durable_actors.model import ids
from durable_actors.model.errors import Refused, StoreDamaged, WorkflowTerminated
from durable_actors.model.events import Created
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.labels import ACTOR_TAG, UNDO_TAG
from durable_actors.model.limits import MAX_NAME_BYTES
from durable_actors.model.logs import is_private
from durable_actors.model.ports import Reply
from durable_actors.runtime.actors import answers, changes, fitting, interceptors
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances import purging, starts
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.redrive import redriving
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.actors.records import DamagedState
from durable_actors.runtime.tables.messages import MethodEnded
from durable_actors.runtime.tables.rows import MethodRef, Record
from durable_actors.workflow.actors.methods import Method


def begin(
    line: ActorLine,
    actor: LiveActor,
    method: Method[..., Any],
    message: ActorMessage,
    reply: Reply | None,
) -> bool:
    """Returns whether it has begun. If not, the message has failed. The actor must fit."""
    fitting.adopt(actor)
    run_id = ids.seeded_run(answers.seed_of(line, message))
    instance_id = f"{method.name}/{run_id}"
    carry_out = None
    if message.is_again or line.tables.number_of(instance_id) is not None:
        try:
            instance, carry_out = plan_redrive(line, actor, instance_id)
        except Refused as refusal:
            failure, calls = Failure.of(refusal), [(actor.address, message.method)]
            if line.services.settings.interceptors:
                interceptors.message_ending(line.services, calls, message, failure)
            answers.conclude(line, actor, message, reply, failure)
            if not answers.is_heard(line, message):
                answers.keep(line, actor, message, failure, instance_id)
            return False
        if carry_out is None:
            purging.on_purge(instance)
    if carry_out is not None:
        assert instance.record.method is not None
        tie = replace(instance.record.method, number=actor.number, is_kept=True)
        instance.amend(method=tie, parent=message.sender if message.is_ask else None)
        carry_out()
    else:
        instance = _start(line, actor, method, message, instance_id, run_id)
    if reply is not None or message.key is not None:
        answers.put_off(line, actor, message, reply)
    if actor.state is None and (method_ref := instance.record.method) is not None:
        actor.record.version = method_ref.version  # that of the defaults which it has begun with
    actor.messages.set_running(instance.number, message)
    return True


def _start(
    line: ActorLine,
    actor: LiveActor,
    method: Method[..., Any],
    message: ActorMessage,
    instance_id: str,
    run_id: str,
) -> Instance:
    services, name = line.services, "/".join(actor.address)
    options = replace(method.options, is_undo=True) if message.is_undo else method.options
    created = Created(method.name, message.arguments, run_id, 0.0, options, message.is_undo)
    created.headers, created.actor = message.headers, actor.snapshot()
    created.salt = message.seed if is_private(services.settings.codec) else b""
    caller = message.sender if message.is_ask else None
    parent = caller and line.cache.get(Instance, caller.number)
    revision = 0 if actor.state is None else actor.record.revision
    record = Record(
        instance_id,
        method.name,
        run_id,
        line.batch.now.wall,
        parent=caller,
        parent_id=parent.record.id if parent else None,
        tags={ACTOR_TAG: name} if len(name.encode()) <= MAX_NAME_BYTES else {},
        method=MethodRef(actor.number, *actor.address, revision, created.actor.version),
    )
    return starts.create(line.cache, record, created)


def plan_redrive(
    line: ActorLine, actor: LiveActor, instance_id: str
) -> tuple[Instance, Callable[[], None] | None]:
    """Raises `Refused` unless a failed method can go on from where it failed, or begin anew."""
    instance = starts.find(line.cache, instance_id)
    if instance is None or (tie := instance.record.method) is None:
        raise Refused(f"instance {instance_id!r}, which had the method's history, has been purged")
    is_same = (tie.number, tie.revision) == (actor.number, actor.record.revision)
    known = line.services.registry.actors.get(actor.address[0])
    has_changed = not is_same if tie.revision else actor.state is not None
    has_changed |= known is not None and known.version != tie.version  # it is to be migrated
    return instance, redriving.plan_method(instance, has_changed)


def on_ended(line: ActorLine, ended: MethodEnded) -> None:
    actor = line.actor((ended.method.actor, ended.method.id))
    if actor.record.running != ended.number:  # a salvage has lost one of the two
        return
    message, record = actor.messages.running(), actor.record
    actor.messages.set_running(None, None)
    if not message.method:
        actor.block("its method has ended, but damage hides who waits for that; salvage the store")
        record.is_in_doubt = True
    if isinstance(actor.state, DamagedState) and ended.changes is not None:
        damage = StoreDamaged(f"the changes to {actor} are dropped, as {actor.state.reason}")
        ended = replace(ended, changes=None, failure=Failure.of(damage))
    if message.is_ask and message.sender is not None:
        line.claims.delete(message.sender)
    record.active_at = line.batch.now.uptime
    base = actor.state or ended.defaults or {}
    if line.tables.store.get(keys.STREAMS + actor.number.to_bytes(8), b"") is not None:
        record.has_streams = True
    if line.services.settings.interceptors and message.method:
        calls, seconds = [(actor.address, message.method)], ended.seconds
        failure = ended.failure if ended.changes is None else None
        interceptors.message_ending(line.services, calls, message, failure, seconds, ended.id)
    if ended.changes is not None:
        changes.apply(line, actor, ended.changes, base, message)
        answers.conclude(line, actor, message, None, ended.changes.result)
    else:
        assert ended.failure is not None
        answers.conclude(line, actor, message, None, ended.failure, ended.attempts)
        _after_failure(line, actor, message, ended.number, ended.failure)
    if record.has_streams:
        changes.bring_about(actor, base)
    actor.try_again()  # a migration may have waited for it
    line.give_turn(actor, is_first=True)


def _after_failure(
    line: ActorLine, actor: LiveActor, message: ActorMessage, number: int, failure: Failure
) -> None:
    """Its history stays, unless a client has heard of it and it says nothing more."""
    instance = line.cache.get(Instance, number)
    # One that has completed is about to go. Its changes could not be stored.
    if (
        instance is None
        or instance.state is State.PURGED
        or instance.record.status is Status.COMPLETED
    ):
        if not (failure.type == WorkflowTerminated.__name__ or answers.is_heard(line, message)):
            answers.keep(line, actor, replace(message, is_again=True), failure)
        return
    record = instance.record
    is_owed = UNDO_TAG in record.tags and record.status is not Status.TERMINATED
    if is_owed or (record.status is Status.FAILED and not answers.is_heard(line, message)):
        answers.keep(line, actor, replace(message, is_again=True), failure, record.id)
    elif record.status is Status.FAILED and not (
        message.sender or record.calls_done or instance.activities
    ):
        purging.on_purge(instance)
    else:
        let_go(instance)


def let_go(instance: Instance) -> None:
    """From now on it is a closed instance like any other."""
    assert instance.record.method is not None
    instance.amend(method=replace(instance.record.method, is_kept=False))
    instance.tables.requeue_children(instance.number)  # retention may have set it aside
    instance.services.sweep.plan_soon(instance.batch.now.uptime)
