"""How an engine tells each process's `Offload` which store it works for.

One codec object may serve several stores at once, so it is never changed. It gives a copy of itself
that is *at* the store's home.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from durable_actors.model.payloads.codec import Codec

C = TypeVar("C", bound=Codec | None)


class Home(NamedTuple):
    #: The names of new blobs begin with it, so that the store can tell its strays from others'.
    owner: str = ""
    #: Where the engine has found the blobs' folder to be, if that is local.
    folder: str | None = None

    @classmethod
    def announced(cls, about: dict[str, Any]) -> Home:
        """From what an engine says to a worker or client that connects."""
        return cls(*about.get("blobs", ()))


class NoEngine(Exception):
    """A client could not learn the home. Its caller gets `cause`, as for any other request."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(cause)
        self.cause = cause


class LocalFolder(NamedTuple):
    given: str
    is_relative: bool
    #: As seen from the directory in which the codec was made.
    path: Path
    mode: int


@runtime_checkable
class Homed(Protocol):
    local_folder: LocalFolder | None

    def at_home(self, home: Callable[[], Home]) -> Codec:
        """A copy that asks `home`, which may wait, whenever it needs to know."""

    def list_blobs(self) -> list[str]:
        """The reference of every blob at its location, whichever store's it is."""


def at(codec: C, home: Callable[[], Home]) -> C | Codec:
    return codec.at_home(home) if isinstance(codec, Homed) else codec


def local_folder(codec: Codec) -> LocalFolder | None:
    return codec.local_folder if isinstance(codec, Homed) else None


def names_blobs(codec: Codec) -> bool:
    """Whether the names of its blobs begin with their home's owner."""
    return isinstance(codec, Homed) and getattr(codec, "names_blobs", True)


def list_blobs(codec: Codec) -> list[str]:
    return codec.list_blobs() if isinstance(codec, Homed) else []
