"""Gives a store's tables the pipeline for its codec, and refuses any other codec."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from durable_actors.model.errors import Refused
from durable_actors.model.payloads.codec import Codec, mismatch, name_of
from durable_actors.runtime.payloads import ownership
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View)


def require_codec(store: View, codec: Codec | None) -> None:
    if (recorded := Tables(store).codec_name()) not in (None, name_of(codec)):
        raise Refused(mismatch(recorded, name_of(codec)))


def note_if_original(path: Path, store: View, marked_at: float) -> None:
    """Give a deed to a store that is leaving format 1, unless it is a copy.

    `marked_at` is when its marker was last changed. Only a copy has no commit later than that.
    """
    tables = Tables(store)
    if tables.codec_name() and (meta := tables.meta()) and meta.now.wall > marked_at:
        ownership.note_original(path)


def readable(store: V, codec: Codec | None) -> Tables[V]:
    if codec is not None:
        require_codec(store, codec)
    return Tables(store, Pipeline(BlobReferences(store), codec))


def writable(store: Store, codec: Codec | None) -> WritableTables:
    """A store that has no codec takes this one for good."""
    if store.marked_at is not None:
        note_if_original(store.path, store, store.marked_at)
        store.marked_at = None
    require_codec(store, codec)
    references, deed = BlobReferences(store), None
    if codec is not None and (codec.threshold is not None or any(references.held())):
        codec, deed = ownership.take_over(references, codec)
    tables = WritableTables(store, Pipeline(references, codec, deed))
    if codec is not None and tables.codec_name() is None:
        tables.put_codec_name(codec.name)
        store.commit()
    return tables
