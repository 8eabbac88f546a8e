"""For tools that put their own requests to an engine or client, as the dashboard does."""

from __future__ import annotations

from typing import Any

from durable_actors.client.instances import AsyncInstances, Instances
from durable_actors.client.remote import AsyncClient, Client
from durable_actors.model.requests import Request


def ask(source: Instances | AsyncInstances, request: Request[Any]) -> Any:
    """The answer, which is to be awaited if the source is async."""
    return source._channel.ask(request)


def has_reader_key(source: Instances | AsyncInstances) -> bool:
    return isinstance(source, Client | AsyncClient) and source._remote.is_read_only
