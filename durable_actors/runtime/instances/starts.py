"""Starting instances, for clients and for parents."""

from __future__ import annotations

import logging
import operator
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from durable_actors.model import ids
from durable_actors.model.errors import (
    AlreadyExists,
    BadValue,
    DurableError,
    NotFound,
    Refused,
    StoreDamaged,
)
from durable_actors.model.events import (
    CallCompleted,
    ChildScheduled,
    Created,
    Headers,
    SignalReceived,
    WorkflowTold,
)
from durable_actors.model.info import Status
from durable_actors.model.labels import CALLER_TAG
from durable_actors.model.limits import check_size
from durable_actors.model.logs import is_private
from durable_actors.model.payloads import encoding
from durable_actors.model.ports import Reply
from durable_actors.model.requests import NewInstance, Pause, Ref, Send, Start, rejection
from durable_actors.model.values import ANY, Walk
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import (
    administration,
    lifecycle,
    metadata,
    purging,
    signals,
)
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.keys import KEYS
from durable_actors.runtime.tables.messages import Rejoin, Settle, StartChild, StartTold, StopChild
from durable_actors.runtime.tables.rows import CallRef, Origin, Record
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine import validated

#: About what an instance takes in the store once its first step is done.
_NEW_INSTANCE_BYTES = 600
_NONE = ANY.pack(None)

log = logging.getLogger("durable_actors.engine")


class SignalWithStart(NamedTuple):
    """A start whose signal is for an instance that exists, and so waits its turn in an inbox."""

    cache: Cache
    request: Start
    reply: Reply


class _Bequest(NamedTuple):
    """What a closed instance hands to the one that replaces it: signal keys, and signals."""

    legacy: int | None = None
    backlog: int | None = None
    last_signal: int = 0
    keys_since: float | None = None


_NOTHING = _Bequest()


def find(cache: Cache, instance_id: str) -> Instance | None:
    number = cache.services.tables.number_of(instance_id)
    return None if number is None else cache.get(Instance, number)


def create(cache: Cache, record: Record, created: Created) -> Instance:
    instance = cache.create(Instance, record, True)
    instance.tables.put_id(record.id, instance.number)
    lifecycle.open_run(instance, created)
    return instance


def on_start(cache: Cache, request: Start, reply: Reply) -> None:
    services = cache.services
    # Everything is checked before anything is changed.
    checked = [_check_unless_repeated(cache, request, new) for new in request.instances]
    found = [
        _check(cache, request, new, definition)
        for new, (definition, _) in zip(request.instances, checked, strict=True)
    ]
    size = sum(
        _NEW_INSTANCE_BYTES + len(new.arguments)
        for new, instance in zip(request.instances, found, strict=True)
        if instance is None or _is_replaced(instance, request)
    )
    # The last run of a closed instance that hands its signals to the one that replaces it.
    last_run: RunState | None = None
    untaken: dict[int, SignalReceived] = {}
    if (signal := request.signal) is not None:  # then there is exactly one instance
        check_size(
            signal.value, services.settings.max_value_size, f"the value of signal {signal.name!r}"
        )
        if (old := found[0]) is not None and not size:
            return old.tell(SignalWithStart(cache, request, reply))
        if old is not None and _hands_over(old, request.instances[0]):
            last_run, untaken = _left_by(old)
        size += sum(len(each.value) for each in (*untaken.values(), signal))
    if size:
        services.tables.admit(size)
    refs: list[Ref] = []
    for new, instance, call in zip(request.instances, found, checked, strict=True):
        bequest, loose_ends = _NOTHING, list[str]()
        if instance is not None and _is_replaced(instance, request):
            loose_ends = _loose_ends(instance)
            if last_run is None:
                _report_dropped(instance)
            else:
                bequest = _bequeath(instance, last_run, untaken)
            purging.on_purge(instance)
            instance = None
        if instance is None:
            instance = _start(cache, request, new, call, bequest)
            for text in loose_ends:
                metadata.note(instance, text, "has replaced one that failed with work undone")
            cache.spill(instance)
        refs.append(instance.ref)
    services.batch.answer(request, reply, refs)


def on_signal_with_start(instance: Instance, message: SignalWithStart) -> None:
    cache, request, reply = message
    assert request.signal is not None
    try:
        # It may have closed, or even gone, since the start was looked at.
        if instance.state is State.PURGED or _is_replaced(instance, request):
            return on_start(cache, request, reply)
        signals.on_send(instance, Send(instance.ref, request.signal, request.signal_key))
        answer: object = [instance.ref]
    except DurableError as error:
        answer = rejection(error)
    instance.batch.answer(request, reply, answer)


def _start(
    cache: Cache,
    request: Start,
    new: NewInstance,
    call: tuple[Definition, bytes],
    bequest: _Bequest,
) -> Instance:
    services, (known, arguments) = cache.services, call
    created = Created(new.workflow, arguments, services.new_id(), request.delay, known.options)
    created.version, created.headers = known.version, request.headers
    if request.seed:
        created.run_id = ids.remote_run(request.tags.get(CALLER_TAG), new.id, new.workflow)
        created.salt = bytes.fromhex(request.seed)
    if request.is_undo:
        created.options, created.pinned = replace(known.options, is_undo=True), True
    record = Record(new.id, new.workflow, created.run_id, services.batch.now.wall)
    if bequest is not _NOTHING:
        record = replace(record, legacy=bequest.legacy, backlog=bequest.backlog)
        created.last_signal = bequest.last_signal
    if request.tags or request.memo:
        record = replace(record, tags=metadata.present(request.tags), memo=request.memo)
    instance = create(cache, record, created)
    if arguments is not new.arguments:  # a repeat of the start is compared with what was given
        services.tables.put_origin(instance.number, Origin(new.workflow, new.arguments))
    if bequest.legacy is not None:
        since = services.batch.now.uptime if bequest.keys_since is None else bequest.keys_since
        services.tables.note_expiring(KEYS, instance.number, since)
        services.tables.requeued.add(instance.number)
    if request.paused:
        administration.on_pause(instance, Pause(instance.ref))
        instance.amend(is_unreleased=True)
    if request.signal is not None:
        instance.write(signals.stamped(instance, request.signal, request.signal_key))
        if request.signal_key is not None:
            services.tables.put_key(instance.number, request.signal_key, services.batch.now)
    return instance


def _hands_over(old: Instance, new: NewInstance) -> bool:
    """Whoever cancels or terminates an instance wants an end to what it was told, too."""
    is_stopped = old.record.status in (Status.CANCELLED, Status.TERMINATED)
    return not is_stopped and new.workflow in (old.record.workflow, _origin(old).workflow)


def _left_by(old: Instance) -> tuple[RunState, dict[int, SignalReceived]]:
    """Its last run, and the signals that are still in that run's history."""
    tables, record, most = old.tables, old.record, old.services.settings.max_unread_signals
    if not (record.unread or record.set_aside or old.backlog):
        return RunState(Created(record.workflow, b"", record.run_id), 0), {}
    history = partial(tables.history, old.number, record.run)
    last_run = RunState.of(history())
    # One more is let in, or the signals could never get an instance that takes them.
    if (count := last_run.count_untaken() + (old.backlog.count() if old.backlog else 0)) > most:
        raise Refused(
            f"{old} has left {count:,} signals unread (max_unread_signals); redrive it, raise "
            "that setting, or purge it to drop them"
        )
    return last_run, last_run.untaken(history())


def _bequeath(old: Instance, last_run: RunState, untaken: dict[int, SignalReceived]) -> _Bequest:
    legacy, keys_since = old.tables.bequeath_keys(old.number, old.record.legacy)
    last_signal = signals.pass_on(old, last_run, untaken)
    backlog = old.record.backlog if last_signal else None
    # Or the purge would delete them.
    old.amend(legacy=None, backlog=None if last_signal else old.record.backlog)
    return _Bequest(legacy, backlog, last_signal, keys_since)


def _loose_ends(old: Instance) -> list[str]:
    """What a failure has left undone, such as a handler that it cut short, must stay on record."""
    closing = None
    if old.record.status is Status.FAILED and old.record.notes:
        with suppress(StoreDamaged):  # that must not stand in the way of its replacement
            closing = old.tables.closing(old.number, old.record.run)
    notes = closing[0].notes if closing else ()
    return [f"in the failed instance that this one replaced, {each}" for each in notes]


def _report_dropped(old: Instance) -> None:
    record = old.record
    unread, set_aside, _ = describe.signals_left(old.tables, record, None)
    counts = Counter(unread) + Counter(set_aside)
    dropped = [f"{count:,} unread of signal {name!r}" for name, count in counts.items()]
    if dropped:
        news = "%s was %s and is replaced, which drops %s"
        old.batch.log(logging.WARNING, news, str(old), record.status, ", ".join(dropped[:20]))


def check_call(services: Services, new: NewInstance) -> tuple[Definition, bytes]:
    """Raise unless the engine can run this call. Returns its arguments in their validated form."""
    definition = services.registry.workflow(new.workflow, new.version)
    if definition is None:
        raise NotFound(services.registry.missing_workflow(new.workflow, new.version))
    if new.home and (clash := services.registry.clash_with_home(definition, new.home)):
        raise Refused(clash)
    if new.refusal:
        raise BadValue(new.refusal)
    data, most = new.validated or new.arguments, services.settings.max_value_size
    for each in (new.arguments, new.validated):
        if len(each) > most:
            check_size(each, most, f"the call of {definition}")
    if services.blob_io is None or not encoding.is_encoded(data):
        walk = Walk(is_first=True)
        arguments = definition.parameters.unpack(data, walk=walk)
        if walk.has_validated:
            return definition, validated(definition.parameters, data, arguments, most) or data
    return definition, data


def _check_unless_repeated(
    cache: Cache, request: Start, new: NewInstance
) -> tuple[Definition, bytes]:
    """Arguments that were accepted under this id may come again, even if a check has lapsed."""
    services = cache.services
    try:
        return check_call(services, new)
    except BadValue:
        instance = find(cache, new.id)
        definition = services.registry.workflow(new.workflow, new.version)
        if instance is None or definition is None or _is_replaced(instance, request):
            raise
        accepted = _origin(instance).arguments
        if not encoding.same(services.settings.codec, operator.eq, accepted, new.arguments):
            raise
        return definition, new.arguments


def _check(
    cache: Cache, request: Start, new: NewInstance, definition: Definition
) -> Instance | None:
    """Raise if `new` cannot be started. Otherwise return the instance that has its id."""
    instance = find(cache, new.id)
    if instance is None:
        return None
    if request.if_exists == "fail":
        raise AlreadyExists(f"{instance} exists already")
    if request.if_exists == "same":
        origin = _origin(instance)
        if origin.workflow != new.workflow:
            difference = f"workflow {origin.workflow!r}"
        elif not encoding.same(
            cache.services.settings.codec,
            definition.parameters.same,
            origin.arguments,
            new.arguments,
        ):
            difference = "other arguments"
        else:
            return instance
        raise AlreadyExists(f"{instance} exists already, with {difference}; choose another id")
    if _is_replaced(instance, request):
        purging.check_replaceable(instance)
    return instance


def _is_replaced(instance: Instance, request: Start) -> bool:
    """A repeat of a signal that the closed instance was given replaces nothing."""
    if request.if_exists != "replace" or instance.run_state is not None:
        return False
    key = request.signal_key
    return key is None or not instance.tables.has_key(instance.number, instance.record, key)


def _origin(instance: Instance) -> Origin:
    if origin := instance.tables.stored_origin(instance.number):
        return origin
    if (
        instance.run_state is not None
        and instance.record.run == 1
        and instance.state is not State.DAMAGE
    ):
        return Origin(instance.run_state.created.workflow, instance.run_state.created.arguments)
    return instance.tables.origin(instance.number)


def purged_child(command: ChildScheduled) -> Refused:
    """A redriven parent must not start it anew, which would repeat its steps under new keys."""
    return Refused(f"the child {command.id!r} has been purged")


def on_start_child(cache: Cache, message: StartChild | Rejoin) -> None:
    services, command = cache.services, message.command
    is_late = command.options.on_parent_close != "abandon" and _is_terminated(cache, message.parent)
    if (instance := find(cache, command.id)) is not None:
        link, ours = instance.record.parent, (message.parent.number, message.parent.call)
        if isinstance(message, Rejoin) and link and (link.number, link.call) == ours:
            return instance.tell(StopChild(link, command.id, True) if is_late else message)
        if is_late:
            return
        # Only a firing that was purged and is backfilled comes to the same generated id again.
        is_orphan = link is not None and services.tables.record(link.number) is None
        if is_orphan and command.options.id is None:
            return instance.tell(Rejoin(message.parent, message.parent_id, command, True))
        clash = AlreadyExists(f"the child's id {command.id!r} belongs to another instance")
        signals.refuse(services, message.parent, clash)
        return
    if isinstance(message, Rejoin):
        return signals.refuse(services, message.parent, purged_child(command))
    if is_late:
        return
    known = services.registry.workflow(command.name, command.version)
    created = Created(
        command.name,
        command.arguments,
        message.run_id or services.new_id(),
        options=command.options,
        pinned=command.pinned,
        headers=command.headers,
        version=known.version if known else command.version,
        salt=message.salt,
    )
    record = Record(command.id, command.name, created.run_id, services.batch.now.wall)
    create(cache, replace(record, parent=message.parent, parent_id=message.parent_id), created)


def _is_terminated(cache: Cache, parent: CallRef) -> bool:
    """Whether a run's stops may have gone ahead of its starts. If it is purged, they may."""
    tables, live = cache.services.tables, cache.live.get(parent.number)
    record = live.record if isinstance(live, Instance) else tables.record(parent.number)
    if record is None or record.run == parent.run:
        return record is None or record.status is Status.TERMINATED
    with suppress(StoreDamaged):  # it may have been redriven for its undos
        closing = tables.closing(parent.number, parent.run)
        return closing is not None and closing[0].ending == "terminated"
    return False


def on_start_told(cache: Cache, message: StartTold) -> None:
    services, sender, command = cache.services, message.sender, message.command
    try:
        created = check_told(cache, command, message.seed)
    except DurableError as error:
        return signals.refuse_told(services, sender, f"workflow {command.name!r}", error)
    if created is not None:
        start_told(cache, command, created, message.headers)
    services.outbox.post(Settle(sender.number, sender.run, CallCompleted(sender.call, _NONE)))


def check_told(cache: Cache, command: WorkflowTold, seed: bytes) -> Created | None:
    """Raise as `start` would. It is None if the id has been started with this very call."""
    run_id = ids.seeded_run(seed)
    new = NewInstance(command.id or run_id, command.name, command.arguments, command.version)
    request = Start([new])
    known, arguments = _check_unless_repeated(cache, request, new)
    if _check(cache, request, new, known) is not None:
        return None
    created = Created(new.workflow, arguments, run_id, command.delay, known.options)
    created.version = known.version
    created.salt = seed if is_private(cache.services.settings.codec) else b""
    return created


def start_told(cache: Cache, command: WorkflowTold, created: Created, headers: Headers) -> None:
    created.headers, wall = headers, cache.services.batch.now.wall
    create(cache, Record(command.id or created.run_id, command.name, created.run_id, wall), created)
