"""Starts and stops a peer's server."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path


def search_path():
    """`make bench-peers` puts the servers beside the interpreter."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextlib.contextmanager
def server(command, folder, **variables):
    # The user's own settings, proxies and accounts must not reach the server.
    env = {"PATH": search_path(), "HOME": folder, **variables}
    log = Path(folder, "server.log")
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        yield
    except Exception as error:
        error.add_note(f"The log of {command[0]} ends:\n{log.read_text()[-2000:]}")
        raise
    finally:
        # Its data is about to be deleted, so an orderly stop would only cost time.
        process.kill()
        process.wait()


async def until_ready(attempt, seconds=30):
    end = time.monotonic() + seconds
    while True:
        try:
            return await attempt()
        except Exception:
            if time.monotonic() > end:
                raise
            await asyncio.sleep(0.01)
