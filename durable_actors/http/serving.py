"""The serving side. An attempt that ran is a 200, whether it failed or not."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import msgspec

from durable_actors import Failure, activities_in, run_attempt
from durable_actors.http import protocol
from durable_actors.http.protocol import HEADER, AttemptRequest, Reply, Secrets

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class _Response(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]


def _refusal(status: int, why: str, **headers: str) -> _Response:
    return _Response(status, why.encode(), {"content-type": "text/plain; charset=utf-8", **headers})


_UNSIGNED = _refusal(401, "the signature is missing, wrong or stale; check the secret and clocks")
_TOO_LARGE = _refusal(413, "the request is over the server's max_body_size")


class ActivityApp:
    """Serves the activities in `code`, as an ASGI app or through `lambda_handler`.

    It takes requests that were signed with `secret`, or with any one of a list of them.
    """

    def __init__(
        self,
        code: Iterable[object],
        *,
        secret: Secrets,
        max_body_size: int = protocol.MAX_BODY_BYTES,
    ) -> None:
        self._activities = activities_in(code)
        self._secrets = protocol.check_secrets(secret)
        self._max_body_size = max_body_size

    def lambda_handler(self, event: Mapping[str, Any], context: object = None) -> dict[str, Any]:
        """Answer an HTTP event in either payload format of AWS's API Gateway."""
        method = event.get("httpMethod") or (
            event.get("requestContext", {}).get("http", {}).get("method", "")
        )
        headers = {name.lower(): value for name, value in (event.get("headers") or {}).items()}
        signature, text = headers.get(HEADER, ""), event.get("body") or ""
        try:
            body = base64.b64decode(text) if event.get("isBase64Encoded") else text.encode()
        except ValueError:
            response = _refusal(400, "the body cannot be decoded")
        else:
            response = _screen(method, signature) or asyncio.run(self._answer(signature, body))
        return {
            "statusCode": response.status,
            "headers": dict(response.headers),
            "body": response.body.decode(),
            "isBase64Encoded": False,
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        signature = dict(scope["headers"]).get(HEADER.encode(), b"").decode("latin-1")
        response = _screen(scope["method"], signature) or await self._serve(signature, receive)
        if response is not None:
            headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            await send({"type": "http.response.body", "body": response.body})

    async def _serve(self, signature: str, receive: Receive) -> _Response | None:
        """None if the caller hangs up, which is how it tells of a timeout or a cancel."""
        body, has_more = bytearray(), True
        while has_more and len(body) <= self._max_body_size:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        if has_more:
            return _TOO_LARGE
        answer = asyncio.create_task(self._answer(signature, bytes(body)))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            answer.cancel()
            hang_up.cancel()

    async def _answer(self, signature: str, body: bytes) -> _Response:
        if len(body) > self._max_body_size:
            return _TOO_LARGE
        if (secret := self._signer(signature, body)) is None:
            return _UNSIGNED
        try:
            request = msgspec.json.decode(body, type=AttemptRequest)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return _refusal(400, "the body is not a request for an activity")
        if (activity := self._activities.get(request.activity)) is None:
            return _refusal(404, f"activity {request.activity!r} is not served here")
        ending = await run_attempt(
            activity,
            request.arguments,
            instance_id=request.instance_id,
            run_id=request.run_id,
            key=request.key,
            attempt=request.attempt,
            last_attempt=request.last_attempt,
        )
        reply = Reply(failure=ending) if isinstance(ending, Failure) else Reply(ending)
        data = msgspec.json.encode(reply)
        signed = protocol.sign_reply(secret, signature, data)
        return _Response(200, data, {"content-type": "application/json", HEADER: signed})

    def _signer(self, signature: str, body: bytes) -> bytes | None:
        if (sent := protocol.fresh_time(signature)) is not None:
            for secret in self._secrets:
                if protocol.is_same(protocol.sign_request(secret, body, sent), signature):
                    return secret
        return None


def _screen(method: str, signature: str) -> _Response | None:
    """Refuse what can be refused without reading the body."""
    if method != "POST":
        return _refusal(405, "only POST is served", allow="POST")
    return _UNSIGNED if protocol.fresh_time(signature) is None else None
