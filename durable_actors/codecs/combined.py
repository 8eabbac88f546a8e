"""Several codecs as one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Self

from durable_actors.model.errors import BadValue
from durable_actors.model.payloads import homes
from durable_actors.model.payloads.codec import Codec


class Combined(Codec):
    """Encodes with each codec in turn. One of them may offload, and gets what is encoded."""

    def __init__(self, *codecs: Codec) -> None:
        keepers = [codec for codec in codecs if codec.threshold is not None]
        if not codecs or len(keepers) > 1:
            raise BadValue("Combined needs one codec or more, of which at most one offloads")
        self._codecs, self._keeper = codecs, (keepers or codecs)[0]
        self.name = "+".join(codec.name for codec in codecs)
        self.threshold = self._keeper.threshold
        self.local_folder = homes.local_folder(self._keeper)
        self.names_blobs = homes.names_blobs(self._keeper)

    def at_home(self, home: Callable[[], homes.Home]) -> Self:
        placed = copy.copy(self)
        placed._keeper = homes.at(self._keeper, home)
        return placed

    def list_blobs(self) -> list[str]:
        return homes.list_blobs(self._keeper)

    def encode(self, data: bytes) -> bytes:
        for codec in self._codecs:
            data = codec.encode(data)
        return data

    def decode(self, data: bytes) -> bytes:
        for codec in reversed(self._codecs):
            data = codec.decode(data)
        return data

    def put(self, data: bytes) -> str:
        return self._keeper.put(data)

    def get(self, reference: str) -> bytes:
        return self._keeper.get(reference)

    def delete(self, reference: str) -> None:
        self._keeper.delete(reference)
