"""A run's history as a JSON document, to be kept and replayed against later code."""

from __future__ import annotations

import msgspec

from durable_actors.model.errors import BadValue
from durable_actors.model.events import VERSION, Created, Entry


class Export(msgspec.Struct):
    id: str
    entries: list[Entry]
    format: int = VERSION

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, document: bytes | str) -> Export:
        try:
            export = msgspec.json.decode(document, type=cls)
        except msgspec.MsgspecError as error:
            raise BadValue(f"this is not an exported history: {error}") from None
        if not 1 <= export.format <= VERSION:
            known = f"this release reads 1 to {VERSION}"
            raise BadValue(f"the export has format {export.format}; {known}")
        if not any(
            isinstance(event, Created) for entry in export.entries[:1] for event in entry.events[:1]
        ):
            raise BadValue("the export does not begin with the creation of a run")
        return export
