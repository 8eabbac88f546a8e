"""Starting instances, for clients and for parents."""

from __future__ import annotations

from durable_actors.model import coding
from durable_actors.model.errors import AlreadyExists, NotFound, Refused
from durable_actors.model.events import ChildScheduled, Created
from durable_actors.model.limits import check_size
from durable_actors.model.ports import Reply
from durable_actors.model.requests import NewInstance, Pause, Send, Start
from durable_actors.runtime import notices, purging, signals, steering
from durable_actors.runtime.directory import Directory
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.mail import Rejoin, StartChild
from durable_actors.runtime.messages import Ask
from durable_actors.runtime.records import Origin, Record
from durable_actors.runtime.turn import Turn
from durable_actors.workflow.definitions import Definition

#: About what an instance takes in the store once its first step is done.
_NEW_INSTANCE_BYTES = 600


def on_start(directory: Directory, request: Start, reply: Reply) -> None:
    turn = directory.turn
    # Everything is checked before anything is changed.
    found = [_check(directory, request, new) for new in request.instances]
    if request.signal is not None:
        what = f"the value of signal {request.signal.name!r}"
        check_size(request.signal.value, turn.settings.max_value_size, what)
    size = sum(
        _NEW_INSTANCE_BYTES + len(new.arguments)
        for new, instance in zip(request.instances, found, strict=True)
        if instance is None or _is_replaced(instance, request)
    )
    if size:
        turn.catalog.admit(size + (len(request.signal.value) if request.signal else 0))
    numbers: list[int] = []
    for new, instance in zip(request.instances, found, strict=True):
        if instance is not None and _is_replaced(instance, request):
            purging.on_purge(instance)
            instance = None
        if instance is None:
            known = turn.registry.workflow(new.workflow, new.version)
            assert known is not None
            created = Created(
                new.workflow, new.arguments, turn.new_id(), request.delay, known.options
            )
            created.version, created.headers = known.version, request.headers
            record = Record(new.id, new.workflow, created.run_id, turn.now.wall)
            if request.tags or request.memo:
                record.tags, record.memo = notices.present(request.tags), request.memo
            instance = directory.create(record, created)
            if request.paused:
                steering.on_pause(instance, Pause(instance.number))
            if request.signal is not None:
                instance.write(request.signal)
        elif request.signal is not None:
            # A signal comes with one instance only, so the answer to this is the whole answer.
            send = Send(instance.number, request.signal)
            instance.tell(Ask(send, reply, success=[instance.number]))
            return
        numbers.append(instance.number)
    turn.answers.append((reply, numbers))


def check_call(turn: Turn, new: NewInstance) -> Definition:
    """Raise unless the engine can run this call."""
    definition = turn.registry.workflow(new.workflow, new.version)
    if definition is None:
        raise NotFound(turn.registry.missing_workflow(new.workflow, new.version))
    if len(new.arguments) > turn.settings.max_value_size:
        check_size(new.arguments, turn.settings.max_value_size, f"the call of {definition}")
    if turn.errands is None or not coding.is_coded(new.arguments):
        definition.parameters.unpack(new.arguments)
    return definition


def _check(directory: Directory, request: Start, new: NewInstance) -> Instance | None:
    """Raise if `new` cannot be started. Otherwise return the instance that has its id."""
    definition = check_call(directory.turn, new)
    instance = directory.find(new.id)
    if instance is None:
        return None
    if request.if_exists == "fail":
        raise AlreadyExists(f"{instance} exists already")
    if request.if_exists == "same":
        origin = _origin(instance)
        if origin.workflow != new.workflow:
            difference = f"workflow {origin.workflow!r}"
        elif not coding.same(
            directory.turn.settings.codec,
            definition.parameters.same,
            origin.arguments,
            new.arguments,
        ):
            difference = "other arguments"
        else:
            return instance
        raise AlreadyExists(f"{instance} exists already, with {difference}; choose another id")
    if _is_replaced(instance, request):
        purging.check_purgeable(instance)
    return instance


def _is_replaced(instance: Instance, request: Start) -> bool:
    return request.if_exists == "replace" and instance.ledger is None


def _origin(instance: Instance) -> Origin:
    if instance.ledger is not None and instance.record.run == 1:
        return Origin(instance.ledger.created.workflow, instance.ledger.created.arguments)
    return instance.turn.catalog.origin(instance.number)


def purged_child(command: ChildScheduled) -> Refused:
    """A redriven parent must not start it anew, which would repeat its steps under new keys."""
    return Refused(f"the child {command.id!r} has been purged")


def on_start_child(directory: Directory, letter: StartChild | Rejoin) -> None:
    turn, command = directory.turn, letter.command
    if (instance := directory.find(command.id)) is not None:
        link, ours = instance.record.parent, (letter.parent.number, letter.parent.call)
        if isinstance(letter, Rejoin) and link and (link.number, link.call) == ours:
            return instance.tell(letter)
        clash = AlreadyExists(f"the child's id {command.id!r} belongs to another instance")
        signals.refuse(turn, letter.parent, clash)
        return
    if isinstance(letter, Rejoin):
        return signals.refuse(turn, letter.parent, purged_child(command))
    known = turn.registry.workflow(command.name, command.version)
    created = Created(
        command.name,
        command.arguments,
        turn.new_id(),
        options=command.options,
        pinned=command.pinned,
        headers=command.headers,
        version=known.version if known else command.version,
    )
    record = Record(command.id, command.name, created.run_id, turn.now.wall)
    record.parent, record.parent_id = letter.parent, letter.parent_id
    directory.create(record, created)
