"""Compares each actor's accounts with its rows, and the derived tables with the records."""

import traceback
from collections import Counter

from durable_actors.model.actors.info import ActorCounts
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.records import ActorRecords, key_of
from tests import audit
from tests.simulation import indexes
from tests.simulation.actors.code import address_of
from tests.simulation.violation import Violation, require

_AGREE = "indexes agree with records"
_OWNED = (keys.INBOX, keys.TIMERS, keys.ALARMS, keys.FAILED, keys.PARKED, keys.ROWS)


def check(oracle):
    tables, shadow = oracle.tables, oracle.shadow
    actors = {stored.record.number: (id, stored.record) for id, stored in oracle.accounts.items()}
    records = oracle.records | {number: record for number, (_, record) in actors.items()}

    def agree(what, found, wanted):
        require(sorted(found) == sorted(wanted), _AGREE, what, found, wanted)

    for id, record in actors.values():
        try:
            audit.check_accounts(tables, address_of(id), record)
        except AssertionError:
            raise Violation("accounts match their rows", traceback.format_exc()) from None
    agree("busy", list(tables.busy(0)), [n for n, record in records.items() if record.busy])
    alarms = [(record.due, n) for n, record in records.items() if record.due is not None]
    agree("alarms", list(tables.alarms(keys.ELAPSED)), alarms)
    addresses = [(n.to_bytes(8), key_of(address_of(id))) for n, (id, _) in actors.items()]
    agree("addresses", shadow.scan(keys.ADDRESSES), addresses)
    by_class = {}
    for id, record in actors.values():
        counts = by_class.setdefault(address_of(id)[0], Counter())
        counts.update(count=1, blocked=bool(record.reason), failed=record.failed)
    wanted = {name: ActorCounts(*counts.values()) for name, counts in by_class.items()}
    require(ActorRecords(tables).counts() == wanted, _AGREE, "counts", wanted)
    for name, rows in shadow.tables.items():
        if rows and name.startswith(_OWNED):
            require(int.from_bytes(name[1:9]) in actors, "a deletion leaves nothing", name)
    claims = list(Claims(tables).all())
    parked = Counter(claim.parked[0][1] for claim in claims if claim.parked)
    agree("parked", parked.items(), [(id, r.parked) for id, r in actors.values() if r.parked])
    locked = [(id, c.owner) for c in claims if c.is_granted for _, id in c.actors]
    held = [(id, record.holder) for id, record in actors.values() if record.holder]
    require(dict(locked) == dict(held) and len(locked) == len(held), _AGREE, locked, held)


def check_empty(oracle):
    """Keys outlive their actors, until retention deletes them."""
    retention = oracle.settings.retention
    if retention is None or retention.keys is None:
        oracle.shadow = oracle.shadow.copy()
        for name in (keys.MESSAGE_KEYS, keys.KEYS + bytes(8), keys.EXPIRING + keys.KEYS):
            oracle.shadow.tables.pop(name, None)
    indexes.check_empty(oracle)
