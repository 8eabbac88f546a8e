"""Tells an engine's interceptors of the messages that actors have handled."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import BadValue
from durable_actors.model.failures.failure import Failure
from durable_actors.model.interceptors import HandledMessage, check_headers
from durable_actors.model.logs import is_private
from durable_actors.runtime.instances.interceptors import safely
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.turn.effects import Observe
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe

log = logging.getLogger("durable_actors.engine")


def message_ending(
    services: Services,
    calls: Sequence[tuple[Address, str]],
    message: ActorMessage,
    failure: Failure | None,
    seconds: float = 0.0,
    instance_id: str | None = None,
) -> None:
    """Call it before the outcome is stored. It sets the headers of all that the message sets off.

    An `atomic` is one message with several `calls`, and goes on with the headers of its first.
    """
    interceptors, batch = services.settings.interceptors, services.batch
    kind = "alarm" if message.alarm else "ask" if message.is_ask else "tell"
    told = [
        HandledMessage(
            *address,
            method,
            kind if message.method else "atomic",
            "completed" if failure is None else "failed",
            describe.moment(batch.now.wall),
            seconds,
            dict(message.headers or {}),
            failure,
            instance_id,
            is_private(services.settings.codec),
        )
        for address, method in calls
    ]
    for each in told:
        for interceptor in interceptors:
            if (then := safely(interceptor.message_ending, each)) is not None:
                batch.add(Observe(partial(safely, then)))
        for interceptor in reversed(interceptors):
            batch.add(Observe(partial(safely, interceptor.message_handled, each)))
    try:
        message.headers = check_headers(told[0].headers)
    except BadValue as error:
        log.error("an interceptor has failed, and a message keeps its headers: %s", error)
