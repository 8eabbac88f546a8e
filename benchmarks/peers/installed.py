"""Which peers are installed, and in which versions, found without importing them."""

import shutil
import subprocess
from importlib import metadata

from benchmarks.peers.servers import search_path

#: Each peer's Python distributions, and its server.
NEEDS = {
    "dbos": (["dbos", "pydantic"], None),
    "restate": (["restate-sdk", "aiohttp", "uvloop", "pydantic"], "restate-server"),
    "temporal": (["temporalio", "uvloop", "pydantic"], "temporal"),
}


class NotInstalled(Exception):
    """Its argument is the name of what is missing."""


def versions(peer):
    distributions, server = NEEDS[peer]
    if server and not (program := shutil.which(server, path=search_path())):
        raise NotInstalled(server)
    try:
        found = [f"{name} {metadata.version(name)}" for name in distributions]
    except metadata.PackageNotFoundError as error:
        raise NotInstalled(error.name) from None
    if server:
        found.append(subprocess.check_output([program, "--version"], text=True).strip())
    return ", ".join(found)
