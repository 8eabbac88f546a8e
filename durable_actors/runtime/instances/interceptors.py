"""Tells an engine's interceptors of runs and commits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.events import Closed, Created
from durable_actors.model.interceptors import WorkflowRun, check_headers
from durable_actors.model.logs import is_private
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.services import Turn
from durable_actors.runtime.visibility import describe

log = logging.getLogger("durable_actors.engine")


def run_opening(instance: Instance, created: Created) -> None:
    turn = instance.turn
    run = _run(instance, created, turn.now.wall)
    for interceptor in turn.settings.interceptors:
        if (then := _safely(interceptor.run_opening, run)) is not None:
            turn.after_commit(_safely, then)
    try:
        created.headers = check_headers(run.headers)
    except BadValue as error:
        log.error("an interceptor has failed, and %s keeps its headers: %s", instance, error)


def run_closed(instance: Instance, run_state: RunState, closed: Closed) -> None:
    now = instance.turn.now
    run = _run(instance, run_state.created, now.wall_of(run_state.created_at))
    run.ending, run.failure, run.closed = closed.ending, closed.failure, describe.moment(now.wall)
    for interceptor in reversed(instance.turn.settings.interceptors):
        instance.turn.after_commit(_safely, interceptor.run_closed, run)


def committed(turn: Turn, seconds: float) -> None:
    for interceptor in turn.settings.interceptors:
        _safely(interceptor.committed, seconds)


def _run(instance: Instance, created: Created, wall: float) -> WorkflowRun:
    return WorkflowRun(
        instance.record.id,
        created.run_id,
        created.workflow,
        created.attempt,
        describe.moment(wall),
        dict(created.headers or {}),
        is_private=is_private(instance.turn.settings.codec),
    )


def _safely(hook: Callable[..., Any], *arguments: object) -> Any:
    try:
        return hook(*arguments)
    except Exception:
        log.exception("an interceptor has failed")
        return None
