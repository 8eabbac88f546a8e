"""`ui`: serve the dashboard on loopback."""

from __future__ import annotations

import contextlib
import errno
import secrets
import socket
from collections.abc import Iterator
from functools import partial

import click

from durable_actors.cli.exits import Interrupted
from durable_actors.cli.parsing.options import engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.output import Output, say
from durable_actors.client.instances import Instances
from durable_actors.model.errors import Refused


@engine_command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8233,
    show_default=True,
    metavar="N",
    help="The port on 127.0.0.1. 0 picks a free one.",
)
@click.option("--read-only", is_flag=True, help="Offer no actions, and refuse them.")
def ui(output: Output, place: Place, port: int, read_only: bool) -> None:
    """Serve the dashboard, and print its address."""
    try:
        import uvicorn

        from durable_actors.ui import Dashboard
    except ModuleNotFoundError as error:
        raise Refused(f"the dashboard needs {error.name}; install the extra 'ui'") from None
    token = secrets.token_urlsafe(24)
    with contextlib.suppress(Interrupted), contextlib.ExitStack() as stack:
        first = stack.enter_context(place.reader())
        first.status()  # a wrong store, address or key is an error now, not on the first page
        if place.address is None:
            stack.close()
        source = first if place.address else partial(_engine_or_store, place)
        app = Dashboard(source, token=token, read_only=read_only)
        listener = stack.enter_context(_listen(port))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
        say("The dashboard is at this address. Ctrl-C stops it.")
        if output.as_json:
            output.document({"url": address, "token": token})
        else:
            output.line(address)
        output.flush()
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # it would hold the token
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(config).run([listener])


@contextlib.contextmanager
def _engine_or_store(place: Place) -> Iterator[Instances]:
    """Chosen for each request, since engines come and go, and an open reader pins the file."""
    with place.reader() as reader:
        yield reader


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise Refused(f"port {port} is in use; choose another with --port") from None
    # asyncio does not set this on a socket made so, and each page would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
