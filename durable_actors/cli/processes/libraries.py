"""Keeps a bundle's shared libraries to the bundle's own processes.

The launcher puts the bundle's folder on `LD_LIBRARY_PATH`, where any program that an activity
starts would find our `libssl` before the system's. The loader reads that variable only as a
process starts, so we take the folder out again. Further processes of the bundle itself do need
it, and the launcher does not set it for them.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

_PATH = "LD_LIBRARY_PATH"

#: How a bundle's script begins. If an activity has run the bundle again with the environment
#: that other programs get, it starts anew before it imports anything that needs a library.
PRELUDE = f"""
import os, sys
path = os.environ.get({_PATH!r}, "")
has_restarted = os.environ.pop("DURABLE_ACTORS_RESTARTED", None)
if sys.platform == "linux" and not (has_restarted or path.startswith(sys._MEIPASS)):
    os.environ[{_PATH!r}] = f"{{sys._MEIPASS}}:{{path}}" if path else sys._MEIPASS
    os.environ["DURABLE_ACTORS_RESTARTED"] = "1"
    os.execv(sys.executable, sys.argv)
"""


def hide() -> None:
    """Give the environment back the path that the bundle was started with."""
    import multiprocessing.util

    if (folder := _folder()) is None:
        return
    os.environ.pop(f"{_PATH}_ORIG", None)
    if path := os.environ.pop(_PATH, "").removeprefix(folder).removeprefix(":"):
        os.environ[_PATH] = path
    # All that multiprocessing does not fork goes through this, and it takes no environment.
    multiprocessing.util.spawnv_passfds = _spawn  # type: ignore[assignment]


def own_environment() -> dict[str, str]:
    """The environment for another process of this program, which need not be a bundle."""
    environment = dict(os.environ)
    if (folder := _folder()) is not None:
        path = environment.get(_PATH)
        environment[_PATH] = f"{folder}:{path}" if path else folder
    return environment


def _folder() -> str | None:
    return getattr(sys, "_MEIPASS", None) if sys.platform == "linux" else None


def _spawn(path: bytes, args: Sequence[str | bytes], passfds: Sequence[int]) -> int:
    is_ours = os.fsdecode(path) == sys.executable
    process = subprocess.Popen(
        args,
        executable=path,
        pass_fds=[int(each) for each in passfds],
        env=own_environment() if is_ours else None,
        restore_signals=False,
    )
    process.returncode = 0  # multiprocessing waits for it, so `subprocess` must not
    return process.pid
