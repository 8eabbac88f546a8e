"""`/live`, `/ready` and `/metrics` over HTTP."""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler

from durable_actors.telemetry.health import Health

_MAX_CONNECTIONS = 32
_TEXT, _METRICS = "text/plain; charset=utf-8", "text/plain; version=0.0.4; charset=utf-8"


class Endpoints(socketserver.ThreadingTCPServer):
    """Serves from the moment that it is made. `metrics` gives None if there can be none."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(
        self, host: str, port: int, health: Callable[[], Health], metrics: Callable[[], str | None]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._health, self._metrics = health, metrics
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="durable-actors-http", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # on Linux, this wakes the thread at once
        self.shutdown()
        self.server_close()

    def answer(self, path: str) -> tuple[int, str, str]:
        if path in ("/live", "/ready"):
            health = self._health()
            is_well = health.live if path == "/live" else health.ready
            return 200 if is_well else 503, "application/json", json.dumps(health._asdict()) + "\n"
        if path != "/metrics":
            return 404, _TEXT, "There are /live, /ready and /metrics.\n"
        if (text := self._metrics()) is None:
            return 501, _TEXT, "Metrics need an extra: pip install '.[prometheus]' in a clone\n"
        return 200, _METRICS, text

    def verify_request(self, request: object, client_address: object) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        if not isinstance(sys.exception(), OSError):  # a scraper that hangs up is no news
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = 5

    def do_GET(self) -> None:
        code, kind, text = self.server.answer(self.path.partition("?")[0])
        body = text.encode()
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A line for each scrape would drown the log."""
