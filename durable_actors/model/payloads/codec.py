"""The extension point for values that are too private or too large to store as they are."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_count, check_name


@runtime_checkable
class Codec(Protocol):
    """What `codec=` takes. A subclass overrides the half that it needs. Any thread may call it.

    `encode` and `decode` run on the engine's loop, so they must not wait for anything. `put`,
    `get` and `delete` may. An error says what is missing, and never quotes a value.
    """

    #: The store records it, and refuses a writer whose codec has another.
    name: str
    #: Values of more bytes than this go to `put`. With None, none do.
    threshold: int | None = None

    def encode(self, data: bytes) -> bytes:
        """What to store for a value or a text, in the store or through `put`."""
        return data

    def decode(self, data: bytes) -> bytes:
        """The reverse of `encode`."""
        return data

    def put(self, data: bytes) -> str:
        """Keep `data` durably, and return a reference that was never returned before."""
        raise LookupError(f"the codec {self.name!r} keeps no blobs")

    def get(self, reference: str) -> bytes:
        """Exactly what was `put`."""
        raise LookupError(f"the codec {self.name!r} keeps no blobs")

    def delete(self, reference: str) -> None:
        """Delete what was `put`, if it is still there."""
        raise LookupError(f"the codec {self.name!r} keeps no blobs")


def check_codec(codec: object) -> Codec | None:
    if codec is None:
        return None
    if isinstance(codec, type) or not isinstance(codec, Codec):
        raise BadValue(f"codec must be a Codec with a name, not {type(codec).__name__}")
    check_name(codec.name, "the codec's name")
    if codec.threshold is not None:
        check_count(codec.threshold, "the codec's threshold", 0)
    return codec


def name_of(codec: Codec | None) -> str | None:
    return None if codec is None else codec.name


def mismatch(recorded: str | None, given: str | None) -> str:
    """An empty name stands for a codec whose name is not known."""
    needs = f"the codec {recorded!r}" if recorded else "no codec" if recorded is None else "a codec"
    has = "none" if given is None else repr(given)
    advice = "give it the same codec=, or give a command --app APP with that codec in its settings"
    return f"the store is written with {needs}, and this has {has}; {advice}"
