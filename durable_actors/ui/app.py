"""The ASGI app: checks each request, builds its page on a thread, and turns errors into pages.

Every page is one step below the mount point and every link is relative, so any prefix works.
Ids travel in the query, where no router or browser reads a meaning into their slashes and dots.
"""

from __future__ import annotations

import asyncio
import secrets
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from durable_actors.model import errors
from durable_actors.ui import actions, pages
from durable_actors.ui.gate import HEADERS, AccessGate, Authorize
from durable_actors.ui.rendering import Page, render
from durable_actors.ui.source import Access, Source, access

MIN_TOKEN = 16
_MAX_FORM = 1024 * 1024
_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_CODES = {errors.BadValue: 400, errors.NotFound: 404, errors.Unreachable: 503}


class Dashboard:
    """The dashboard of an engine or client, sync or async, as an ASGI app.

    It asks for `token`; by default it makes one and prints it. With `authorize`, that function
    is given each Starlette request and decides instead. `hosts` are the names that it answers to
    besides loopback's.

    >>> app.mount("/ops", Dashboard(engine, hosts=["ops.example.com"]))
    """

    def __init__(
        self,
        source: Source,
        *,
        token: str | None = None,
        authorize: Authorize | None = None,
        hosts: Iterable[str] = (),
        read_only: bool = False,
    ) -> None:
        if token is not None and authorize is not None:
            raise errors.BadValue("give the dashboard a token or authorize, not both")
        if token is not None and len(token) < MIN_TOKEN:
            raise errors.BadValue(f"the dashboard's token needs at least {MIN_TOKEN} characters")
        if token is None and authorize is None:
            token = secrets.token_urlsafe(24)
            print(f"The dashboard's token is {token}", file=sys.stderr, flush=True)
        #: None if the host app decides who comes in.
        self.token = token
        self._source = source
        self._gate = AccessGate(token, authorize, [hosts] if isinstance(hosts, str) else hosts)
        self._read_only = read_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            response = await self._respond(Request(scope, receive))
            response.headers.update(HEADERS)
            await response(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    async def _respond(self, request: Request) -> Response:
        if (objection := self._gate.objection(request)) is not None:
            return PlainTextResponse(objection, 403)
        if request.method not in ("GET", "HEAD", "POST"):
            return PlainTextResponse("Use GET or POST.", 405, {"Allow": "GET, HEAD, POST"})
        name = request.scope["path"].removeprefix(request.scope.get("root_path", ""))[1:]
        if name in _STATIC:
            content = files("durable_actors.ui").joinpath("static", name).read_bytes()
            return Response(content, media_type=_STATIC[name])
        is_post = request.method == "POST"
        fields = await _form(request) if is_post else dict(request.query_params)
        if fields is None:
            return render(_problem("The form is too large.", 413))
        if "token" in fields and self.token is not None:
            token = fields.pop("token").strip()
            page = name if name in pages.PAGES else ""
            response = RedirectResponse(f"./{page}?{urlencode(fields)}".removesuffix("?"), 303)
            if self._gate.sign_in(token, request, response):
                return response
            return render(Page("sign_in", {"is_wrong": True}, 401))
        if not await self._gate.admits(request):
            if self.token is None:
                return render(_problem("You may not see this dashboard.", 403))
            return render(Page("sign_in", {"is_wrong": False}, 401))
        build = (actions.perform if name == "act" else None) if is_post else pages.PAGES.get(name)
        if build is None:
            if "/" in name:  # relative links would lead nowhere from here
                return PlainTextResponse("There is no such page.", 404)
            return render(_problem("There is no such page.", 404))
        loop = asyncio.get_running_loop()
        return await run_in_threadpool(self._build, partial(build, fields=fields), loop)

    def _build(
        self, build: Callable[[Access], Page | str], loop: asyncio.AbstractEventLoop
    ) -> Response:
        try:
            with access(self._source, loop) as engine:
                if self._read_only:
                    engine.read_only = "the dashboard was started that way"
                page = build(engine)
        except errors.DurableError as error:
            return render(_problem(str(error), _CODES.get(type(error), 409)))
        if isinstance(page, str):
            return RedirectResponse(page, 303)
        return render(page, engine.read_only)


def _problem(message: str, code: int) -> Page:
    return Page("problem", {"message": message}, code)


async def _form(request: Request) -> dict[str, str] | None:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM:
            return None
    return dict(parse_qsl(body.decode(errors="replace")))
