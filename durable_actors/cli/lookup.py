"""Finds the instance that the user named."""

from __future__ import annotations

from itertools import islice
from typing import Any

from durable_actors.cli.exits import suggestion
from durable_actors.client.handles import Handle
from durable_actors.client.instances import Instances
from durable_actors.model.errors import NotFound

#: A suggestion is not worth reading a large store to its end.
_CANDIDATES = 1_000


def find(source: Instances, instance_id: str) -> Handle[Any]:
    try:
        return source.get(instance_id)
    except NotFound as error:
        recent = (info.id for info in islice(source.instances(), _CANDIDATES))
        hint = suggestion(instance_id, recent) or "; `durable-actors list` shows the ids"
        raise NotFound(f"{error}{hint}") from None
