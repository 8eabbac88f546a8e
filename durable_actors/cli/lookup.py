"""Finds the instance or actor that the user named."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from durable_actors.cli.exits import suggestion
from durable_actors.client.actors import ActorHandle
from durable_actors.client.handles import Handle
from durable_actors.client.instances import Instances
from durable_actors.model.actors.info import ActorInfo
from durable_actors.model.errors import NotFound, Unreachable
from durable_actors.workflow.actors.classes import Actor

T = TypeVar("T")

#: A suggestion is not worth reading a large store to its end.
_CANDIDATES = 1_000


def find(source: Instances, instance_id: str) -> Handle[Any]:
    try:
        return source.get(instance_id)
    except NotFound as error:
        recent = (info.id for info in islice(source.instances(), _CANDIDATES))
        hint = suggestion(instance_id, recent) or "; `durable-actors list` shows the ids"
        raise NotFound(f"{error}{hint}") from None


def actor_handle(source: Instances, name: str, actor_id: str) -> ActorHandle:
    return source.actor(Actor.named(name).at(actor_id))


def find_actor(source: Instances, name: str, actor_id: str) -> tuple[ActorHandle, ActorInfo]:
    handle = actor_handle(source, name, actor_id)
    try:
        return handle, handle.info()
    except NotFound as error:
        first = (info.id for info in islice(source.actors(name), _CANDIDATES))
        raise NotFound(
            f"{error}{class_hint(source, name) or suggestion(actor_id, first)}"
        ) from None


def class_hint(source: Instances, name: str) -> str:
    """The end of a message if no actor has this class, and else nothing."""
    if name in (known := source.status().actors):
        return ""
    return f"; classes that have actors: {', '.join(known) or 'none'}{suggestion(name, known)}"


def info_after(info: Callable[[], T]) -> T | None:
    """None if what was just done has ended it, and it has gone at once, as a method's does.

    The engine may have gone with it, as that of `run` does. The command has still succeeded.
    """
    with contextlib.suppress(NotFound, Unreachable):
        return info()
    return None
