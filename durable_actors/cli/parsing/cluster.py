"""`--temporal` and its companions: a Temporal cluster in place of a store."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from durable_actors.model.errors import Refused

if TYPE_CHECKING:
    from durable_actors.temporal import TemporalEngine

# It has no option of its own, because other users can read a command line.
_API_KEY = "DURABLE_ACTORS_API_KEY"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COMPANIONS: dict[str, dict[str, Any]] = {
    "namespace": {"default": "default", "metavar": "NAME", "help": "Temporal's namespace."},
    "task_queue": {"default": "durable-actors", "metavar": "NAME", "help": "Its task queue."},
    "tls": {"is_flag": True, "help": "Reach Temporal over TLS."},
    "api_key_file": {"type": _FILE, "help": f"Holds its API key, as ${_API_KEY} can."},
}
_EMBEDDED_ONLY = ("store", "address", "key_file", "listen", "standby", "build")


@dataclass(frozen=True)
class Cluster:
    target: str
    namespace: str
    task_queue: str
    tls: bool
    api_key: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"task queue {self.task_queue!r} of Temporal at {self.target}"

    def open(self, code: Iterable[object], **settings: Any) -> TemporalEngine:
        try:
            from durable_actors.temporal import TemporalEngine
        except ImportError as error:
            raise Refused(f"--temporal needs the extra 'temporal': {error}") from None
        return TemporalEngine(
            self.target,
            code,
            namespace=self.namespace,
            task_queue=self.task_queue,
            # A key never travels in the clear.
            tls=self.tls or self.api_key is not None,
            api_key=self.api_key,
            **settings,
        )


def cluster_options(fn: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options as `cluster`, which is None without `--temporal`."""

    @functools.wraps(fn)
    def command(*arguments: object, temporal: str | None, **rest: Any) -> None:
        companions = {name: rest.pop(name) for name in _COMPANIONS}
        fn(*arguments, cluster=_cluster(temporal, **companions), **rest)

    for name, details in reversed(_COMPANIONS.items()):
        variable = f"DURABLE_ACTORS_{name.upper()}"
        click.option(_flag(name), envvar=variable, show_envvar=True, **details)(command)
    return click.option(
        "--temporal", metavar="HOST:PORT", help="A Temporal server, in place of a store."
    )(command)


def _cluster(
    target: str | None, namespace: str, task_queue: str, tls: bool, api_key_file: Path | None
) -> Cluster | None:
    if target is None:
        _refuse_typed(_COMPANIONS, "goes with --temporal")
        return None
    _refuse_typed(_EMBEDDED_ONLY, "does not go with --temporal")
    host, _, port = target.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise click.UsageError(f"--temporal takes HOST:PORT, not {target!r}")
    if api_key_file is None:
        api_key = os.environ.get(_API_KEY) or None
    elif not (api_key := api_key_file.read_text(errors="replace").strip()):
        raise click.UsageError(f"{api_key_file} is empty; it should hold the API key")
    return Cluster(target, namespace, task_queue, tls, api_key)


def _refuse_typed(names: Iterable[str], reason: str) -> None:
    source = click.get_current_context().get_parameter_source
    for name in names:
        if source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{_flag(name)} {reason}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
