"""Who may come in. Host stops DNS rebinding, Origin stops other sites, the token stops the rest."""

from __future__ import annotations

import hmac
import inspect
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import quote, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

Authorize = Callable[[Request], bool | Awaitable[bool]]

LOOPBACK = ("localhost", "127.0.0.1", "::1")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With "no-referrer", browsers would send our own forms with the Origin "null".
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessGate:
    def __init__(self, token: str | None, authorize: Authorize | None, hosts: Iterable[str]):
        self._token = token or ""
        self._authorize = authorize
        self._hosts = {*LOOPBACK, *(host.lower() for host in hosts)}
        # Browsers share cookies between ports, so each dashboard needs a name of its own.
        self._cookie = f"durable-actors-{self._derived('name')[:8]}"

    def _derived(self, purpose: str) -> str:
        return hmac.new(_bytes(self._token), purpose.encode(), "sha256").hexdigest()

    def objection(self, request: Request) -> str | None:
        """Why a request is refused whoever sent it."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname
        except ValueError:
            name = None
        if name not in self._hosts:
            return "The dashboard does not answer to this host name. Add it to its hosts."
        if origin is None and request.method in ("GET", "HEAD"):
            return None
        # A proxy that ends TLS may hide the scheme, so https is right in any case.
        if (origin or "").lower() not in (f"{request.scope['scheme']}://{host}", f"https://{host}"):
            return "The request did not come from one of the dashboard's own pages."
        return None

    async def admits(self, request: Request) -> bool:
        if self._authorize is None:
            cookie = request.cookies.get(self._cookie, "")
            return hmac.compare_digest(_bytes(cookie), _bytes(self._derived("cookie")))
        answer = await run_in_threadpool(self._authorize, request)
        return bool(await answer if inspect.isawaitable(answer) else answer)

    def sign_in(self, token: str, request: Request, response: Response) -> bool:
        if not self._token or not hmac.compare_digest(_bytes(token), _bytes(self._token)):
            return False
        response.set_cookie(
            self._cookie,
            self._derived("cookie"),
            path=quote(request.scope.get("root_path", "")) + "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )
        return True


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
