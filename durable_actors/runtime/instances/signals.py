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
from durable_actors.model.requests import Send
from durable_actors.model.values import ANY
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.messages import Deliver, Settle
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.turn.services import Services


def on_send(instance: Instance, request: Send) -> None:
    tables = instance.tables
    if request.key is not None and tables.has_key(instance.number, instance.record, request.key):
        return
    if instance.run_state is not None:
        tables.admit(len(request.signal.value) + 100)
    accept(instance, request.signal)
    if request.key is not None:
        tables.put_key(instance.number, request.key)


def accept(instance: Instance, signal: SignalReceived) -> None:
    run_state, settings = instance.run_state, instance.services.settings
    if run_state is None:
        raise InstanceClosed(f"{instance} is {instance.record.status}, so it takes no signals")
    check_size(signal.value, settings.max_value_size, f"the value of signal {signal.name!r}")
    if run_state.count_untaken() >= settings.max_unread_signals:
        raise Refused(
            f"{instance} has {settings.max_unread_signals:,} unread signals "
            "(max_unread_signals); send again once it has taken some"
        )
    if run_state.events >= settings.max_events:
        raise Refused(f"the run of {instance} has {settings.max_events:,} events (max_events)")
    instance.offer(signal)


def send(instance: Instance, command: SignalSent) -> None:
    instance.write(command)
    sender = CallRef(instance.number, instance.record.run, command.call)
    instance.services.outbox.post(Deliver(sender, command.target, signal_of(command)))


def signal_of(command: SignalSent) -> SignalReceived:
    return SignalReceived(command.name, command.value, command.headers)


def on_deliver(instance: Instance, message: Deliver) -> None:
    sender = message.sender
    try:
        accept(instance, message.signal)
    except DurableError as error:
        refuse(instance.services, sender, error)
    else:
        delivered = CallCompleted(sender.call, ANY.pack(None))
        instance.services.outbox.post(Settle(sender.number, sender.run, delivered))


def refuse(services: Services, caller: CallRef, error: DurableError) -> None:
    """Have `error` raised in the workflow that made a call."""
    failed = CallFailed(caller.call, Failure.of(error), refused=True)
    services.outbox.post(Settle(caller.number, caller.run, failed))
