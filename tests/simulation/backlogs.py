"""Reads backlogs from their rows, and compares them with the signals that should be waiting."""

import math
from collections import Counter
from typing import NamedTuple

import msgspec

from durable_actors.model.values import ANY
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.backlog import Numbered, SignalQueue
from tests.simulation.violation import require

_ACCOUNTS = "a backlog's accounts add up"
_QUEUE, _ROW = b"n", b"s"

_decode_row = msgspec.msgpack.Decoder(Numbered).decode
_decode_queue = msgspec.msgpack.Decoder(SignalQueue).decode


class Signal(NamedTuple):
    name: str
    #: Its value, which no other has. One that is not a text fits no annotation.
    token: str | int


def _plain(oracle, signals):
    return [(at, Signal(each.name, ANY.unpack(each.value))) for at, each in oracle.plain(signals)]


def written(oracle, rows):
    """The backlog, the number and the signal, for all that are in these rows."""
    return [
        (int.from_bytes(table[1:]), *numbered)
        for table, key, data in rows
        if key.startswith(_ROW)
        for numbered in _plain(oracle, _decode_row(data))
    ]


def _queues(rows):
    return [_decode_queue(data) for key, data in rows.items() if key.startswith(_QUEUE)]


def waiting(rows):
    """For each row of signals, those that are not taken, as they are stored."""
    firsts = {queue.name: queue.first for queue in _queues(rows)}
    return [
        [(at, each) for at, each in _decode_row(data) if at >= firsts.get(each.name, math.inf)]
        for key, data in rows.items()
        if key.startswith(_ROW)
    ]


def check(oracle, number):
    box, backlog = oracle.histories.runs[number][-1].mailbox, oracle.records[number].backlog
    rows = {} if backlog is None else oracle.shadow.tables[keys.BACKLOG + backlog.to_bytes(8)]
    queues, left = _queues(rows), waiting(rows)
    require(all(left), "a taken signal leaves the backlog", number, rows)
    found = [numbered for row in left for numbered in _plain(oracle, row)]
    due = [(position, box.unread[position]) for position in sorted(box.queued)]
    require(set(due) <= set(found), "a backlog loses no signal", number, found, due)
    require(len(due) == len(found), "a taken signal leaves the backlog", number, found, due)
    counts = {queue.name: queue.count for queue in queues}
    require(counts == Counter(signal.name for _, signal in due), _ACCOUNTS, number, queues, due)
    require(int.from_bytes(rows.get(b"", b"")[:8]) == len(due), _ACCOUNTS, number, rows.get(b""))
    for queue in queues:
        aside = [
            each for at, each in due if each.name == queue.name and at <= queue.set_aside_up_to
        ]
        require(len(aside) == queue.set_aside, _ACCOUNTS, number, queue, due)
        require(not any(isinstance(each.token, str) for each in aside), _ACCOUNTS, queue, due)
