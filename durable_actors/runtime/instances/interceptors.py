"""Tells an engine's interceptors of runs and commits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.events import Closed, Created
from durable_actors.model.interceptors import WorkflowRun, check_headers
from durable_actors.model.logs import is_private
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.effects import (
    Observe,
)
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe

log = logging.getLogger("durable_actors.engine")


def run_opening(instance: Instance, created: Created) -> None:
    services = instance.services
    run = _run(instance, created, services.batch.now.wall)
    for interceptor in services.settings.interceptors:
        if (then := safely(interceptor.run_opening, run)) is not None:
            instance.batch.add(Observe(partial(safely, then)))
    try:
        created.headers = check_headers(run.headers)
    except BadValue as error:
        log.error("an interceptor has failed, and %s keeps its headers: %s", instance, error)


def run_closed(instance: Instance, run_state: RunState, closed: Closed) -> None:
    now = instance.batch.now
    run = _run(instance, run_state.created, now.wall_of(run_state.created_at))
    run.ending, run.failure, run.closed = closed.ending, closed.failure, describe.moment(now.wall)
    for interceptor in reversed(instance.services.settings.interceptors):
        instance.batch.add(Observe(partial(safely, interceptor.run_closed, run)))


def committed(services: Services, seconds: float) -> None:
    for interceptor in services.settings.interceptors:
        safely(interceptor.committed, seconds)


def _run(instance: Instance, created: Created, wall: float) -> WorkflowRun:
    return WorkflowRun(
        instance.record.id,
        created.run_id,
        created.workflow,
        created.attempt,
        describe.moment(wall),
        dict(created.headers or {}),
        is_private=is_private(instance.services.settings.codec),
    )


def safely(hook: Callable[..., Any], *arguments: object) -> Any:
    try:
        return hook(*arguments)
    except Exception:
        log.exception("an interceptor has failed")
        return None
