"""The calling side: stand-ins that turn each attempt into one request."""

from __future__ import annotations

import asyncio
import ipaddress
import ssl
import time
from collections.abc import Iterable
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

import msgspec

from durable_actors import (
    Activity,
    BadValue,
    NonRetryable,
    Relayed,
    RetryLater,
    TimedOut,
    activities_in,
    current_activity,
)
from durable_actors.http import protocol
from durable_actors.http.protocol import HEADER, AttemptRequest, Reply

# A host that only serves need not have httpx, so it is imported where it is used.
if TYPE_CHECKING:
    import httpx

#: Any proxy can send `Retry-After`, so it may hold a call up for a day at most.
_MAX_RETRY_AFTER = 86400.0
_MAX_EXCERPT = 200


class HttpUnavailable(RetryLater):
    """No answer came, or a 408, 429 or 5xx. The retry policy decides what follows."""

    def __init__(self, message: str, status: int | None = None, after: float = 0) -> None:
        super().__init__(message, after)
        self.status = status


class HttpRefused(NonRetryable):
    """The answer was a redirect, or a 4xx that another attempt would get too."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def over_http(
    url: str,
    code: Iterable[object],
    *,
    secret: str | bytes,
    timeout: float | timedelta = 300,
    allow_plain_http: bool = False,
    tls: ssl.SSLContext | None = None,
    max_body_size: int = protocol.MAX_BODY_BYTES,
) -> list[Activity[..., Any]]:
    """Stand-ins for the activities in `code`, which call the `ActivityApp` at `url`.

    Register them in place of the real ones. `timeout` bounds a whole request.
    """
    import httpx

    if not isinstance(secret, str | bytes):
        raise BadValue("a caller signs with one secret, as str or bytes; the server takes a list")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds > 0:
        raise BadValue("the timeout of over_http must be more than zero")
    endpoint = _Endpoint(
        _checked_url(url, allow_plain_http),
        protocol.check_secrets(secret)[0],
        seconds,
        tls or httpx.create_ssl_context(),
        max_body_size,
    )
    listed = list(code)
    # These may be an interface's methods or made by name, which a worker would refuse.
    given = [each for each in listed if isinstance(each, Activity)]
    found = activities_in(each for each in listed if not isinstance(each, Activity))
    return [endpoint.stand_in(each) for each in (found | {a.name: a for a in given}).values()]


class _Endpoint:
    def __init__(
        self, url: httpx.URL, secret: bytes, timeout: float, tls: ssl.SSLContext, max_body_size: int
    ) -> None:
        self._url, self._secret, self._timeout = url, secret, timeout
        self._tls, self._max_body_size = tls, max_body_size
        #: For messages, which are stored. The rest of a URL may hold a credential.
        self._name = url.netloc.decode()

    def stand_in(self, activity: Activity[..., Any]) -> Activity[..., Any]:
        if activity.options.heartbeat_timeout is not None:
            raise BadValue(f"{activity} has a heartbeat_timeout, and HTTP carries no heartbeats")

        async def call(*args: Any, **kwargs: Any) -> Any:
            current = current_activity()
            request = AttemptRequest(
                activity.name,
                activity.parameters.pack(args, kwargs),
                current.instance_id,
                current.run_id,
                current.key,
                current.attempt,
                current.last_attempt,
            )
            reply = await self._ask(msgspec.json.encode(request))
            if reply.failure is not None:
                raise Relayed(str(activity), reply.failure)
            return activity.result.unpack(reply.result, activity.result_label)

        return activity.run_by(call)

    async def _ask(self, body: bytes) -> Reply:
        import httpx

        if len(body) > self._max_body_size:
            raise BadValue(f"the request to {self._name} is over max_body_size")
        signature = protocol.sign_request(self._secret, body, time.time())
        try:
            async with asyncio.timeout(self._timeout):
                response, data = await self._post(body, signature)
        except TimeoutError:
            raise TimedOut(f"{self._name} did not answer within {self._timeout:g} s") from None
        except httpx.TransportError as error:
            raise HttpUnavailable(f"{self._name} did not answer: {error!r}") from None
        if (status := response.status_code) != 200:
            excerpt = data[:_MAX_EXCERPT].decode(errors="replace")
            message = f"{self._name} answered {status}: {excerpt!r}"
            if status in (408, 429) or status >= 500:
                wait = _retry_after(response.headers.get("retry-after", ""))
                raise HttpUnavailable(message, status, wait)
            raise HttpRefused(message, status)
        if len(data) > self._max_body_size:
            raise BadValue(f"the reply of {self._name} is over max_body_size")
        expected = protocol.sign_reply(self._secret, signature, data)
        if not protocol.is_same(expected, response.headers.get(HEADER, "")):
            raise HttpUnavailable(f"the reply of {self._name} is not signed for this request", 200)
        return msgspec.json.decode(data, type=Reply)

    async def _post(self, body: bytes, signature: str) -> tuple[httpx.Response, bytes]:
        import httpx

        # Raw and uncompressed, so that the bound on the reply is a bound on memory.
        headers = {
            HEADER: signature,
            "content-type": "application/json",
            "accept-encoding": "identity",
        }
        # A client for each attempt, as a pool belongs to one loop and would need closing. Plain
        # requests stay clear of a proxy from the environment, which could read them.
        client = httpx.AsyncClient(
            verify=self._tls,
            timeout=None,
            follow_redirects=False,
            trust_env=self._url.scheme == "https",
        )
        data = bytearray()
        async with client, client.stream("POST", self._url, content=body, headers=headers) as got:
            async for chunk in got.aiter_raw():
                data += chunk
                if len(data) > self._max_body_size:
                    break
        return got, bytes(data)


def _checked_url(given: str, allow_plain_http: bool) -> httpx.URL:
    import httpx

    try:
        url = httpx.URL(given)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadValue("the url must begin with https:// or http:// and name a host")
    if url.scheme == "http" and not (allow_plain_http or _is_loopback(url.host)):
        raise BadValue(
            f"plain http would show values on their way to {url.host}; "
            "use https, or pass allow_plain_http=True"
        )
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_after(header: str) -> float:
    """Seconds to wait. A header that cannot be read asks for none."""
    try:
        if header.isdecimal():
            wait = float(header)
        else:
            date = parsedate_to_datetime(header)
            wait = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _MAX_RETRY_AFTER)
