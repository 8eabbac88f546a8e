"""Sets the blobs that exist against those that rows point to. It trusts no count of holders."""

import re

from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import keys
from durable_actors.store.blobs import ENGINE_MARK, NAME
from tests.simulation import backlogs
from tests.simulation.blobs import SECRET
from tests.simulation.violation import require

#: A pointer has a list, whose first item is the name.
_POINTER = re.compile(b"\xc1pointer:\x92\xd9\x61(" + NAME.pattern.encode() + b")")


def names_in(values):
    return {name.decode() for value in values if value for name in _POINTER.findall(value)}


class Holdings:
    def __init__(self, oracle, blobs):
        self._oracle, self._blobs = oracle, blobs

    def on_commit(self, layer):
        if (blobs := self._blobs).codec is None:
            return
        values = [entry for stretch in layer.logs.values() for entry in stretch.entries]
        values += self._values(layer.rows)
        if blobs.is_encrypted:
            shown = [value for value in values if value and SECRET.encode() in value]
            require(not shown, "what is private is encrypted", shown)
        blobs.committed |= self._check(values)

    def check_none_is_missing(self):
        if self._blobs.is_offloading:
            self._blobs.has_deleted, shadow = False, self._oracle.shadow
            entries = [entry for log in shadow.logs.values() for entry in log]
            self._blobs.committed |= self._check([*entries, *self._values(shadow.tables)])

    def has_blobs(self, number, run):
        """The background check does not look beyond a history's first blob."""
        name = keys.HISTORY_NAME.pack(keys.HISTORY, number, run)
        return self._blobs.is_offloading and bool(names_in(self._oracle.shadow.entries(name)))

    def _values(self, tables):
        """Not what is stored and can never be read again."""
        shadow, is_wanted = self._oracle.shadow, self._oracle.tables.is_worth_copying
        for name, rows in tables.items():
            if name.startswith(keys.BACKLOG):
                left = backlogs.waiting(shadow.tables[name])
                yield from (signal.value for row in left for _, signal in row)
            elif name.startswith(keys.RECEIPTS):
                yield from (value for key, value in rows.items() if is_wanted(name + key))
            else:
                yield from rows.values()

    def _check(self, values):
        needed = set(map(BlobReferences(self._oracle.shadow).current, names_in(values)))
        missing = sorted(needed - self._blobs.live.keys())
        require(not missing, "no blob that is needed is missing", missing)
        return needed

    def left(self, owners, with_strays):
        """The blobs of these owners that must go once all is purged. Strays take two days."""
        blobs = self._blobs
        return [
            name
            for name in sorted(blobs.live)
            if name.startswith(owners)
            and (
                with_strays
                or (name.startswith(owners[0]) and name in blobs.committed)
                or name.startswith(owners[0] + ENGINE_MARK)
            )
        ]
