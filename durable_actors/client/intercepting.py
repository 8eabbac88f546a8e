"""Puts a client's interceptors around each request."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from durable_actors.model import actor_requests, requests
from durable_actors.model.interceptors import ClientCall, Interceptor, check_headers, nested


@contextlib.contextmanager
def around(
    interceptors: tuple[Interceptor, ...],
    request: requests.Request[Any],
    instance_id: str | None,
    is_private: bool,
) -> Iterator[None]:
    call = ClientCall(
        request.operation(), getattr(request, "name", None), instance_id, is_private=is_private
    )
    if isinstance(request, requests.Start) and request.instances:
        call.name = request.instances[0].workflow
        call.instance_id = request.instances[0].id if len(request.instances) == 1 else None
    elif isinstance(request, requests.Send):
        call.name = request.signal.name
    elif isinstance(request, requests.Lookup):
        call.instance_id = request.id
    elif isinstance(request, actor_requests.Messaging | actor_requests.ReadActor):
        _describe_messages(call, request)
    elif isinstance(request, actor_requests.AboutActor | actor_requests.ReadActorStream):
        call.actor = request.actor, request.id
    with nested(interceptor.client_call(call) for interceptor in interceptors):
        if isinstance(
            request,
            requests.Start
            | requests.AskUpdate
            | requests.SendMany
            | actor_requests.Messaging
            | actor_requests.ReadActor,
        ):
            request.headers = check_headers(call.headers)
        if (signal := getattr(request, "signal", None)) is not None:
            signal.headers = check_headers(call.headers)
        yield


def _describe_messages(
    call: ClientCall, request: actor_requests.Messaging[Any] | actor_requests.ReadActor
) -> None:
    calls = [request.call] if isinstance(request, actor_requests.ReadActor) else request.calls
    call.name = calls[0].name
    if len({(each.actor, each.id) for each in calls}) == 1:
        call.actor = calls[0].actor, calls[0].id
    if isinstance(request, actor_requests.TellActors):
        call.operation = "tell" if len(calls) == 1 else "tell_many"
    elif isinstance(request, actor_requests.AskActor) and request.is_atomic:
        call.operation = "atomic"
