"""Signals from clients and from other instances.

A signal goes straight into the history, unless several are unread there already. Then it goes into
the backlog, and the history only says that it has arrived. What a run leaves unread joins the
backlog too, so the next run begins with none of it in its history or in memory.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from durable_actors.model import ids
from durable_actors.model.errors import DurableError, InstanceClosed, Refused, StoreFull
from durable_actors.model.events import (
    CallCompleted,
    CallFailed,
    ReceiveStarted,
    SignalQueued,
    SignalReceived,
    SignalSent,
    SignalSetAside,
    SignalTaken,
    SignalWanted,
)
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Urgency, check_size
from durable_actors.model.logs import loggable
from durable_actors.model.requests import Send, SendMany
from durable_actors.model.values import ANY
from durable_actors.runtime.instances import timers
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import Replayed
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import backlog
from durable_actors.runtime.tables.backlog import Numbered
from durable_actors.runtime.tables.messages import Deliver, Settle
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.turn.services import Services
from durable_actors.workflow.expectations import expected, is_other_type

#: Once a history has this many signals or bytes that are not taken, the next go into the backlog.
_MOST_IN_HISTORY, _MOST_BYTES_IN_HISTORY = 32, 64 * 1024
#: From its arrival in a batch until it is taken, a signal adds at most this many events.
_EVENTS_EACH = 7
#: A workflow's signal must leave room for at most this many times the backlog that it joins.
_SHARE_OF_OWN = 8


def on_send(instance: Instance, request: Send) -> None:
    _accept_once(instance, [request.signal], request.key)


def on_send_many(instance: Instance, request: SendMany) -> None:
    signals = [SignalReceived(request.name, value, request.headers) for value in request.values]
    _accept_once(instance, signals, request.key)


def _accept_once(instance: Instance, signals: list[SignalReceived], key: str | None) -> None:
    tables = instance.tables
    if key is not None and tables.has_key(instance.number, instance.record, key):
        return
    _check(instance, signals)
    size = sum(map(backlog.size_of, signals))
    spare = partial(backlog.room_to_drain, tables.store, size)
    try:
        tables.admit(size, spare if _may_queue(instance, len(signals), size) else int)
    except StoreFull:
        if not _is_awaited(instance, signals):
            raise
        tables.admit(size)
    if len(signals) == 1:
        instance.offer(arrival(instance, signals[0], key))
    else:
        _hold_all(instance, signals, key)
    if key is not None:
        tables.put_key(instance.number, key, instance.batch.now)


def _may_queue(instance: Instance, count: int, size: int) -> bool:
    run_state = instance.run_state
    assert run_state is not None
    is_much = count > _MOST_IN_HISTORY or (count > 1 and size >= _MOST_BYTES_IN_HISTORY)
    return is_much or bool(run_state.unread or run_state.set_aside or instance.backlog)


def _is_awaited(instance: Instance, signals: list[SignalReceived]) -> bool:
    """Whether this is the one signal that the workflow waits for or has a handler for.

    It may be what lets the workflow take the others, so those must not shut it out.
    """
    run_state, name = instance.run_state, signals[0].name
    assert run_state is not None
    if len(signals) > 1 or name in run_state.unread_counts() | run_state.set_aside_counts():
        return False
    if instance.backlog is not None and instance.backlog.has(name):
        return False
    receives = (each for each, _ in run_state.open.values() if isinstance(each, ReceiveStarted))
    is_handled = instance.machine is not None and instance.machine.has_signal_handler(name)
    return is_handled or any(each.name == name for each in receives)


def _room_to_drain(instance: Instance, size: int = 0) -> int:
    return backlog.room_to_drain(instance.tables.store, size)


def lacks_room_to_drain(instance: Instance) -> bool:
    """Whether the histories of its earlier runs take room that its backlog needs."""
    store = instance.tables.store
    if store.space.max_size is None and not instance.services.room.is_rationed:
        return False
    return store.free(Urgency.NEW_WORK) + store.space.unallocated < _room_to_drain(instance)


def _check_room(instance: Instance, signal: SignalReceived) -> None:
    """For a signal from a workflow, which has no use for `StoreFull`.

    A refusal may well fail it. So a small backlog does not answer for the room that others need.
    """
    if instance.backlog is not None and instance.backlog.count():
        size = backlog.size_of(signal)
        spare = min(_room_to_drain(instance, size), _SHARE_OF_OWN * instance.backlog.size())
        is_short = not instance.tables.fits(3 * size + spare, Urgency.NEW_WORK)
        if is_short and not _is_awaited(instance, [signal]):
            raise Refused(
                f"the store has no room for more unread signals of {instance}; send again once "
                "it has taken some"
            )


def _check(instance: Instance, signals: list[SignalReceived]) -> None:
    run_state, settings = instance.run_state, instance.services.settings
    if run_state is None:
        raise InstanceClosed(f"{instance} is {instance.record.status}, so it takes no signals")
    for signal in signals:
        check_size(signal.value, settings.max_value_size, f"the value of signal {signal.name!r}")
    unread = run_state.count_untaken() + (instance.backlog.count() if instance.backlog else 0)
    most = settings.max_unread_signals
    if unread + len(signals) > most and not _is_awaited(instance, signals):
        if len(signals) > most:
            raise Refused(f"{len(signals):,} signals are more than max_unread_signals ({most:,})")
        raise Refused(
            f"{instance} has {unread:,} unread signals, and may have {most:,} "
            "(max_unread_signals); send again once it has taken some"
        )
    if run_state.events >= settings.max_events:
        raise Refused(f"the run of {instance} has {settings.max_events:,} events (max_events)")
    if len(signals) > 1 and run_state.events + _EVENTS_EACH * len(signals) > settings.max_events:
        raise Refused(
            f"the run of {instance} has no room for the events of {len(signals):,} signals "
            f"(max_events is {settings.max_events:,}); send fewer at a time"
        )


def stamped(instance: Instance, signal: SignalReceived, key: str | None) -> SignalReceived:
    """A new signal, with what today's code expects of it, and its key."""
    assert instance.run_state is not None
    created = instance.run_state.created
    known = instance.services.registry.workflow(created.workflow, created.version)
    digest = b"" if known is None else expected(known, signal.name)
    return SignalReceived(signal.name, signal.value, signal.headers, digest, ids.of_key(key))


def arrival(
    instance: Instance, signal: SignalReceived, key: str | None = None
) -> SignalReceived | SignalQueued:
    """The input that the history is to have for a new signal."""
    run_state = instance.run_state
    assert run_state is not None
    signal = stamped(instance, signal, key)
    if not (run_state.unread or run_state.set_aside) or not _is_crowded(run_state):
        return signal
    instance.need_backlog().add([(run_state.signals + 1, signal)])
    return SignalQueued(signal.name)


def _hold_all(instance: Instance, signals: list[SignalReceived], key: str | None) -> None:
    run_state, queued = instance.run_state, Numbered()
    assert run_state is not None
    for signal in map(partial(stamped, instance, key=key), signals):
        if queued or _is_crowded(run_state):
            queued.append((run_state.signals + 1, signal))
        instance.hold(SignalQueued(signal.name) if queued else signal)
    if queued:
        instance.need_backlog().add(queued)


def _is_crowded(run_state: RunState) -> bool:
    if len(run_state.unread) + len(run_state.set_aside) >= _MOST_IN_HISTORY:
        return True
    left = *run_state.unread.values(), *(signal for signal, _ in run_state.set_aside.values())
    return sum(len(signal.value) for signal in left) >= _MOST_BYTES_IN_HISTORY


def pass_on(instance: Instance, run_state: RunState, untaken: Mapping[int, SignalReceived]) -> int:
    """Put what a run has left into the backlog. Returns the `last_signal` of the next run."""
    for number, signal in untaken.items():
        instance.need_backlog().add([(number, signal)])
    return run_state.signals if instance.backlog and instance.backlog.count() else 0


def on_wanted(instance: Instance, mark: SignalWanted) -> None:
    instance.write(mark)
    instance.wanted = mark


def on_taken(instance: Instance, command: SignalTaken) -> None:
    if instance.backlog is not None and _is_in_backlog(instance, command.signal):
        instance.backlog.remove(command.name, command.signal, command.line)
    timers.end(instance, command)


def on_set_aside(instance: Instance, command: SignalSetAside) -> None:
    if instance.backlog is not None and _is_in_backlog(instance, command.signal):
        instance.backlog.set_aside(command)
    instance.write(command)


def offer_again(instance: Instance, message: Replayed) -> None:
    """It may have been the type that was wrong, as in a deploy that has since been rolled back."""
    assert instance.run_state is not None
    for number, (signal, _) in list(instance.run_state.set_aside.items()):
        again = replace(stamped(instance, signal, None), key=signal.key, replaces=number)
        if is_other_type(signal.expected, again.expected):
            instance.hold(again)


def _is_in_backlog(instance: Instance, number: int) -> bool:
    return instance.run_state is not None and number not in instance.run_state.unread


def send(instance: Instance, command: SignalSent) -> None:
    instance.write(command)
    sender = CallRef(instance.number, instance.record.run, command.call)
    instance.services.outbox.post(Deliver(sender, command.target, signal_of(command)))


def signal_of(command: SignalSent) -> SignalReceived:
    return SignalReceived(command.name, command.value, command.headers)


def on_deliver(instance: Instance, message: Deliver) -> None:
    sender = message.sender
    try:
        _check(instance, [message.signal])
        _check_room(instance, message.signal)
    except DurableError as error:
        refuse(instance.services, sender, error)
    else:
        instance.offer(arrival(instance, message.signal))
        delivered = CallCompleted(sender.call, ANY.pack(None))
        instance.services.outbox.post(Settle(sender.number, sender.run, delivered))


def refuse(services: Services, caller: CallRef, error: DurableError) -> None:
    """Have `error` raised in the workflow that made a call."""
    failed = CallFailed(caller.call, Failure.of(error), refused=True)
    services.outbox.post(Settle(caller.number, caller.run, failed))


def refuse_told(services: Services, caller: CallRef, what: str, error: DurableError) -> None:
    """Few wait for a tell, and its run may have closed, so the log says it too."""
    refuse(services, caller, error)
    why = loggable(services.settings.codec, str(error), type(error).__name__)
    services.batch.log(logging.WARNING, "a tell of %s was refused: %s", what, why)
