"""What a bundle does as it starts.

A one-file bundle is two processes. The launcher unpacks a temporary folder, starts us, and removes
the folder when we end. If it is killed, we would live on with the store, and the folder would stay.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
import time
from pathlib import Path

import click

from durable_actors.cli.processes import children, interrupts, libraries

#: A file in every bundle, which tells our unpacked folders from those of other programs.
MARK = "durable-actors-bundle"
#: Made in an unpacked folder once its process holds the lock on it.
_CLAIM = "claimed"
#: An unclaimed folder this old is no longer being unpacked.
_UNPACKING = 600.0


def prepare(commands: click.Group, app: str) -> None:
    import multiprocessing

    folder = Path(vars(sys)["_MEIPASS"])
    is_unpacked = folder.name.startswith("_MEI")
    # Processes that we start share our folder, and have a higher level.
    if is_unpacked and os.environ.get("_PYI_PARENT_PROCESS_LEVEL") == "1":
        _claim(folder)
        _die_with_launcher()
        interrupts.expect_echo()
        sweep(folder.parent)
    libraries.hide()
    multiprocessing.freeze_support()
    del commands.commands["bundle"]
    _imply(commands, app)


def _die_with_launcher() -> None:
    parent = os.getppid()
    children.die_with(parent)
    if sys.platform == "linux":
        # If the launcher died while Python started, this parent only adopted us.
        try:
            is_launcher = os.path.samefile(f"/proc/{parent}/exe", "/proc/self/exe")
        except OSError:
            is_launcher = parent != 1
        if not is_launcher:
            os._exit(1)


def _claim(folder: Path) -> None:
    # Never closed: the kernel lets go of the lock when we end, however that comes.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    (folder / _CLAIM).touch()


def sweep(temporary: Path) -> None:
    """Remove the folders that this user's killed bundles have left."""
    for folder in temporary.glob("_MEI*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            found = os.fstat(descriptor)
            is_ours = found.st_uid == os.getuid() and (folder / MARK).exists()
            is_unpacked = (folder / _CLAIM).exists() or found.st_mtime < time.time() - _UNPACKING
            if is_ours and is_unpacked:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _imply(command: click.Command, app: str) -> None:
    """Turn each APP into a hidden option whose default is the bundled app."""
    for index, parameter in enumerate(command.params):
        if parameter.name == "app_name":
            command.params[index] = click.Option(["--app", "app_name"], default=app, hidden=True)
    if isinstance(command, click.Group):
        for each in command.commands.values():
            _imply(each, app)
