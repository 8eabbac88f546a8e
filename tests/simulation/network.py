"""Stands in for ZeroMQ, between the real dispatcher and the real sessions of its peers.

A connection keeps its order, as TCP does. It can be slow, and when it breaks, each direction
delivers only a beginning of what was on its way. Repeats come from the sessions, which resend.
"""

import math

from durable_broker import protocol
from durable_broker.connection import Account
from durable_broker.dispatcher import Dispatcher
from durable_broker.greetings import Hello


def _carried(items):
    return protocol.read_trusted(protocol.frame(items))


class Wire:
    """One connection. To the service it is a caller."""

    role = None

    def __init__(self, world, party):
        self._world, self.party = world, party
        self.address = world.random.randbytes(5)
        self.up, self.down = [], []
        self.is_cut = self.is_greeted = self.is_dropped = False
        #: The broker has given up the tasks that it sent over this one.
        self.has_lapsed = False
        self.peer = None
        self.account = Account()
        #: By ticket, what is to be done once the caller has read a reply.
        self._on_read = {}

    @property
    def is_closed(self):
        return self.is_dropped

    def after_reply(self, ticket, on_read):
        self._on_read[ticket] = on_read

    def on_read(self, item):
        if item[0] == protocol.REPLY and item[1] in self._on_read and not self.is_cut:
            self._on_read.pop(item[1])()

    def send_up(self, items):
        if items and not self.is_cut:
            self.up += _carried(items)

    def send_down(self, items):
        if not self.is_cut:
            self.down += _carried(items)

    def reply(self, ticket, payload):
        if not self.is_dropped:
            self.party.on_answer_sent(ticket, payload)
            self.send_down([(protocol.REPLY, ticket, payload)])

    def cut(self):
        self.is_cut = True
        for items in (self.up, self.down):
            kept = self._world.random.randint(0, len(items))
            self._world.faults["lost message"] += len(items) - kept
            del items[kept:]

    def take(self, items):
        """What has arrived by now. The first item of a connection is never the late one."""
        count = len(items)
        if count and self.is_greeted and self._world.strikes("late", "late message"):
            count = self._world.random.randrange(count)
        arrived, items[:count] = items[:count], []
        return arrived


class Party:
    """What a `Link` does for a session."""

    is_local = False
    key = ""

    def __init__(self, world, session):
        self.world, self.session = world, session
        self.wire, self.is_connected = None, False
        self.wires = []
        self.away_until = 0.0

    def poll(self):
        world, wire, session = self.world, self.wire, self.session
        if wire is not None:
            for item in wire.take(wire.down):
                if item[0] == protocol.WELCOME:
                    self.is_connected = True
                    session.on_welcome(item[1])
                else:
                    session.on_items([item])
                    wire.on_read(item)
            if wire.is_cut and not wire.down:
                if self.is_connected:
                    session.on_break()
                self.wire, self.is_connected = None, False
        if self.wire is None and world.engine and self.away_until <= world.clock.ticks():
            self.wire = Wire(world, self)
            self.wires.append(self.wire)
            self.wire.send_up([(protocol.HELLO, session.hello())])
            world.engine.broker.wires.append(self.wire)
        session.on_idle()
        items = session.take_outbox()
        if self.wire is not None:
            self.wire.send_up(items)

    def next_due(self):
        if self.wire is None:
            return self.away_until
        return 0 if self.wire.down or self.wire.is_cut else math.inf


class Switchboard(Dispatcher):
    """What a `Broker` adds to the dispatcher, over wires."""

    def __init__(self, world):
        super().__init__(world.settings.lease, secret=b"secret")
        self.epoch = world.random.randbytes(8)
        self.service = None
        self.wires = []
        self._world = world
        self._probed_at = world.clock.ticks()
        #: When each task that has yet to leave was given its place in a rate.
        self._assigned_at = {}
        #: The claims that have yet to be judged, each a peer and a task.
        self._claims = []
        self._is_woken = False

    def wake(self):
        self._is_woken = True

    @property
    def has_input(self):
        return bool(self.reports or self._is_woken) or any(
            wire.up or wire.is_cut for wire in self.wires
        )

    def next_probe(self):
        is_waiting = any(peer.patience is not None for peer in self.peers.values())
        return self._probed_at + self.lease / 20 if is_waiting else math.inf

    def receive(self):
        self._is_woken = False
        for wire in list(self.wires):
            if wire in self.wires:
                self._read(wire)
        now = self._world.clock.ticks()
        if now >= self._probed_at + self.lease / 20:
            self.pass_time(min(now - self._probed_at, self.lease / 10))
            self._probed_at = now
        reports, self.reports, self.must_wait = self.reports, [], False
        return reports

    def flush(self):
        self._check_claims()
        self._post()
        waiting = {peer: len(peer.outbox) for peer in self.peers.values()}
        self.assign()
        for peer, count in waiting.items():
            for item in peer.outbox[count:]:
                self._assigned_at[peer, item[1]] = self._clock()
        self._post()

    def lose(self, peer):
        for worker in self._world.workers:
            for wire in worker.wires if worker.id == peer.id else ():
                wire.has_lapsed |= wire.is_greeted
        self._world.faults["lapsed worker"] += 1
        self._world.note("lapse", peer.id)
        super().lose(peer)

    def _check_claims(self):
        """The engine has heard every report by now, and has removed the tasks that it disowns."""
        for peer, task in self._claims:
            if task.holder is peer and self._tasks.get(task.id) is task:
                self._world.oracle.attempts.check_claim(peer.id, task.id)
        self._claims = []

    def _note_claims(self, peer):
        outside = self._world.outside
        for task in peer.held.values():
            if ("claimed", task.id, b"") in self.reports:
                self._claims.append((peer, task))
                _, restores = outside.sent[peer.id, task.id]
                self._world.faults["claim from before a restore"] += restores < outside.restores

    def _post(self):
        oracle = self._world.oracle
        for wire in () if self.must_wait else self.wires:
            if (peer := wire.peer) is not None and peer.outbox:
                items, peer.outbox = peer.outbox, []
                for item in items:
                    self._world.note("to", peer.id, item[0], item[1].hex())
                    if item[0] == protocol.TASK:
                        assigned_at = self._assigned_at[peer, item[1]]
                        oracle.attempts.on_dispatch(peer.id, item[1], item[2], item[4], assigned_at)
                    elif item[0] == protocol.ACK:
                        oracle.attempts.on_acknowledged(peer.id, item[1])
                    elif item[0] == protocol.CANCEL:
                        oracle.attempts.on_cancel(peer.id, item[1])
                wire.send_down(items)

    def _read(self, wire):
        items = wire.take(wire.up)
        self._world.events["message"] += len(items)
        if items and not wire.is_greeted:
            self._greet(wire, Hello.read(items.pop(0)[1]))
        if (peer := wire.peer) is not None:
            if items:
                self._world.note("from", peer.id, [(item[0], item[1:2]) for item in items])
            self.handle(peer, items)
            if self.peers.get((peer.key, peer.id)) is not peer:
                return self._drop(wire)
        else:
            for _, ticket, payload in items:
                wire.party.on_request_heard(ticket)
                self.service.on_request(wire, ticket, payload)
        if wire.is_cut and not wire.up and not self._world.strikes("late", "unnoticed break"):
            self._drop(wire)

    def _greet(self, wire, hello):
        revoked = []
        if hello.consumer:
            for earlier in list(self.wires):
                if earlier.peer is not None and earlier.peer.id == hello.id:
                    self._drop(earlier)
            wire.peer, revoked = self.join(hello, wire.party.key, wire.party.is_local)
            self._world.note("join", hello.id, [claim[0].hex() for claim in hello.holding], revoked)
            self._note_claims(wire.peer)
            self._world.outside.void.update((hello.id, task_id) for task_id in revoked)
        wire.is_greeted = True
        wire.send_down([(protocol.WELCOME, {"epoch": self.epoch, "revoked": revoked, "about": {}})])

    def _drop(self, wire):
        self.wires.remove(wire)
        wire.is_cut = wire.is_dropped = True
        if wire.peer is not None:
            self.disconnect(wire.peer)
        elif wire.is_greeted:
            self.service.on_gone(wire)
