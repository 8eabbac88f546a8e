"""How `serve` and `worker` show themselves: over HTTP, in their logs, and to systemd."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar

import click

from durable_actors.cli.rendering.output import say, say_lines
from durable_actors.hosts.engine import Engine
from durable_actors.model.errors import Refused
from durable_actors.model.interceptors import Interceptor, check_interceptors
from durable_actors.telemetry.health import Health
from durable_actors.telemetry.logs import JsonFormatter
from durable_actors.telemetry.probe import Probe
from durable_actors.telemetry.systemd import Notifier

if TYPE_CHECKING:
    from durable_actors.telemetry.prometheus import Metrics

F = TypeVar("F", bound=Callable[..., None])
Address = tuple[str, int]

_log = logging.getLogger("durable_actors.cli")
_json_lines = logging.StreamHandler()
_json_lines.setFormatter(JsonFormatter())


def _address(context: click.Context, option: click.Parameter, text: str | None) -> Address | None:
    if text is None:
        return None
    found = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?([0-9]{1,5})", text, re.ASCII)
    if found is None or int(found[2]) > 65535:
        raise click.BadParameter(f"{text!r} is neither a port nor HOST:PORT")
    return (found[1] or "127.0.0.1").strip("[]"), int(found[2])


def options(command: F) -> F:
    """Add `--http` and `--log-format`."""
    http = click.option(
        "--http",
        metavar="[HOST:]PORT",
        callback=_address,
        help="Serve /live, /ready and /metrics, on 127.0.0.1 unless HOST is given.",
    )
    log_format = click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        show_default=True,
        # Eager, so that a mistake in another option is reported in this format.
        is_eager=True,
        expose_value=False,
        callback=_set_log_format,
        help="How log lines are written to stderr.",
    )
    return http(log_format(command))


def _set_log_format(context: click.Context, option: click.Parameter, name: str) -> None:
    """It comes before the app is loaded, so the app's `basicConfig` adds no second handler."""
    if name == "json":
        logging.getLogger().addHandler(_json_lines)
        logging.getLogger().setLevel(logging.INFO)
        logging.captureWarnings(True)


def tell(text: str) -> None:
    """`say`, in the format of the log."""
    if _json_lines in logging.getLogger().handlers:
        _log.info("%s", text)
    else:
        say(text)


def tell_error(message: str, frames: str | None) -> None:
    """A command's last words, in the format of the log."""
    if _json_lines in logging.getLogger().handlers:
        _log.error("%s", message, extra={"exception": frames} if frames else None)
        return
    if frames:
        say_lines(frames)
    say(f"Error: {message}")


def can_measure() -> bool:
    return importlib.util.find_spec("prometheus_client") is not None


def measured(
    given: Iterable[Interceptor], is_wanted: bool
) -> tuple[tuple[Interceptor, ...], Metrics | None]:
    """The app's interceptors, with `Metrics` among them if that is wanted and installed."""
    interceptors = check_interceptors(given)
    if not (is_wanted and can_measure()):
        return interceptors, None
    from durable_actors.telemetry.prometheus import Metrics

    for each in interceptors:
        if isinstance(each, Metrics):
            return interceptors, each
    metrics = Metrics()
    return (metrics, *interceptors), metrics


def engine_health(engine: Engine, serving: str) -> Callable[[], Health]:
    # Only the loop can answer this, and unlike `status` it does not count the queues.
    probe = Probe[object](engine.workers)

    def health() -> Health:
        if probe.answer() is None:
            return Health(False, False, "The engine's loop does not answer")
        return Health(True, True, serving)

    return health


class Monitor:
    """A command sets `health` and `metrics` as it comes to have them."""

    def __init__(self, http: Address | None) -> None:
        self.health: Callable[[], Health] = lambda: Health(True, False, "Starting")
        self.metrics: Callable[[], str | None] = lambda: "" if can_measure() else None
        self.url: str | None = None
        self._http = http
        self._notifier = Notifier(lambda: self.health())
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._http is not None:
            from durable_actors.telemetry.endpoints import Endpoints

            try:
                with _no_signals():
                    server = Endpoints(*self._http, lambda: self.health(), lambda: self.metrics())
            except (OSError, UnicodeError) as error:
                host, port = self._http
                raise Refused(f"--http cannot listen on {host}:{port}: {error}") from None
            self._undo.callback(server.close)
            # A child that outlived this process would keep the port from its successor.
            os.register_at_fork(after_in_child=server.socket.close)
            self.url = server.url
            tell(f"Health and metrics are at {self.url}")
        return self

    def __exit__(self, *error: object) -> None:
        self.stopping()
        self._undo.close()

    def ready(self, health: Callable[[], Health], status: str) -> None:
        self.health = health
        with _no_signals():
            self._notifier.ready(status)

    def stopping(self) -> None:
        self.health = lambda: Health(True, False, "Stopping")
        self._notifier.stopping()


@contextlib.contextmanager
def _no_signals() -> Iterator[None]:
    """Threads started in here take no signal, which a supervisor's main thread would then miss."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGCHLD]
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
