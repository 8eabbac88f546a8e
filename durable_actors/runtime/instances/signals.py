"""Signals from clients and from other instances."""

from __future__ import annotations

from durable_actors.model.errors import DurableError, InstanceClosed, Refused
from durable_actors.model.events import (
    CallCompleted,
    CallFailed,
    SignalReceived,
    SignalSent,
)
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size
from durable_actors.model.requests import Send, SendMany
from durable_actors.model.values import ANY
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.messages import Deliver, Settle
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.turn.services import Services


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
    tables.admit(sum(len(signal.value) + 100 for signal in signals))
    for signal in signals:
        instance.offer(signal) if len(signals) == 1 else instance.hold(signal)
    if key is not None:
        tables.put_key(instance.number, key)


def _check(instance: Instance, signals: list[SignalReceived]) -> None:
    run_state, settings = instance.run_state, instance.services.settings
    if run_state is None:
        raise InstanceClosed(f"{instance} is {instance.record.status}, so it takes no signals")
    for signal in signals:
        check_size(signal.value, settings.max_value_size, f"the value of signal {signal.name!r}")
    if run_state.count_untaken() + len(signals) > settings.max_unread_signals:
        raise Refused(
            f"{instance} has {settings.max_unread_signals:,} unread signals "
            "(max_unread_signals); send again once it has taken some"
        )
    if run_state.events >= settings.max_events:
        raise Refused(f"the run of {instance} has {settings.max_events:,} events (max_events)")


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
    except DurableError as error:
        refuse(instance.services, sender, error)
    else:
        instance.offer(message.signal)
        delivered = CallCompleted(sender.call, ANY.pack(None))
        instance.services.outbox.post(Settle(sender.number, sender.run, delivered))


def refuse(services: Services, caller: CallRef, error: DurableError) -> None:
    """Have `error` raised in the workflow that made a call."""
    failed = CallFailed(caller.call, Failure.of(error), refused=True)
    services.outbox.post(Settle(caller.number, caller.run, failed))
