"""Who holds which task. There is no I/O here: items come in, and items and reports go out.

A consumer *offers* task names. It puts each name in a *lane* and gives each lane *credits*:
how many of its tasks it will hold at once.

A task is known from `put` until `remove`. Only its holder can report on it, and only once,
so a late or repeated result goes nowhere. The holder keeps its result until `remove`, which the
owner calls once the result is safe.

A consumer that reconnects says what it holds. If it is back in time, or if the broker is a new
one, those *claims* stand. The broker stores nothing, so it gives its owner a *recovery state* for
the next one: which consumers to wait for, and how much of each rate is used.
"""

from __future__ import annotations

import hmac
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from hashlib import blake2b
from time import monotonic
from typing import Any, Literal

import msgpack

from durable_broker import protocol
from durable_broker.assigner import Assigner, Window
from durable_broker.errors import Malformed
from durable_broker.greetings import MAX_TEXT, Hello, Offer
from durable_broker.peers import UNKNOWN_LANE, Peer
from durable_broker.protocol import Item
from durable_broker.queues import Line, Load, QueuedTask, Route

ReportKind = Literal["done", "note", "lost", "returned", "taken", "claimed", "recovery"]
Report = tuple[ReportKind, bytes, bytes]  # kind, task id, payload

#: A consumer that dies or freezes loses its tasks within this many seconds.
LEASE = 10.0
#: The share of a lease that a consumer whose connection broke has to come back.
GRACE = 0.2


class Dispatcher:
    def __init__(self, lease: float = LEASE, secret: bytes = b"") -> None:
        self.lease = lease
        self.epoch = os.urandom(8)
        self.peers: dict[tuple[str, str], Peer] = {}
        self.reports: list[Report] = []
        #: A report must be acted on before what is in the outboxes may leave.
        self.must_wait = False
        #: It is given each result that comes too late to be reported.
        self.on_late_result: Callable[[bytes], None] = lambda payload: None
        self._secret = secret
        self._clock: Callable[[], float] = monotonic
        self._tasks: dict[bytes, QueuedTask] = {}
        self._assigner = Assigner(self.peers)
        #: Tasks that an expected consumer may be running.
        self._withheld: dict[Route, Line] = {}
        self._total_size = 0
        #: Ids that were removed and are still held, each with the task that waits to reuse it.
        self._stopping: dict[bytes, tuple[QueuedTask, Route, Hashable] | None] = {}

    # For the owner.

    def restore(self, recovery_state: bytes | None, clock: Callable[[], float]) -> None:
        """Take over from the previous broker. `clock` must run on from the one that it had."""
        self._clock = clock
        consumers, windows = msgpack.unpackb(recovery_state) if recovery_state else ((), {})
        for key, peer_id, names in consumers:
            peer = self.peers[key, peer_id] = Peer(key, peer_id)
            peer.offer = Offer(dict.fromkeys(names, ""), {})
            peer.is_expected, peer.patience = True, self.lease
        self._assigner.windows = {name: Window(batches) for name, batches in windows.items()}

    def put(
        self,
        task_id: bytes,
        route: Route,
        payload: bytes,
        group: Hashable = None,
        watched: bool = False,
        recovered: bool = False,
        follows: bool = False,
    ) -> None:
        """Queue a task, unless it is known already.

        A `watched` one is reported as "taken" before it is sent. A `recovered` one is from before
        a restart, so it first waits for the consumers that may still be running it. One that
        `follows` an earlier task of its group mostly goes ahead of groups that have yet to begin.
        """
        task = QueuedTask(task_id, route.name, payload, watched, follows)
        if self._tasks.setdefault(task_id, task) is not task:
            return
        if task_id in self._stopping:  # or a report on the old task would pass for the new one's
            self._stopping[task_id] = task, route, group
        elif recovered and self._assigner.is_expected(route.name):
            self._withheld.setdefault(route, Line()).push(task, group)
        else:
            self._assigner.push(task, route, group)

    def cancel(self, task_id: bytes) -> None:
        """Ask a task's holder to stop. Its report still follows, even if it has none yet."""
        task = self._tasks.get(task_id)
        if task is not None and task.is_queued:
            task.is_queued = False
            self.reports.append(("returned", task_id, b""))
        elif task is not None and task.holder is not None:
            self._cancel(task)

    def remove(self, task_id: bytes) -> None:
        """Forget a task. Its holder is asked to stop, or told that its result is safe."""
        task = self._tasks.pop(task_id, None)
        if task is not None:
            task.is_queued, task.payload = False, b""
            if task.holder is not None:
                self._stopping[task_id] = None
                self._cancel(task)
            elif task.reporter is not None:
                task.reporter.outbox.append((protocol.ACK, task_id))

    def state(self, task_id: bytes) -> Literal["queued", "out"] | None:
        task = self._tasks.get(task_id)
        return None if task is None else "queued" if task.is_queued else "out"

    def is_offered(self, name: str, queue: str = "default") -> bool:
        """Whether a consumer takes such tasks from `queue`, or with "" from any queue."""
        if not queue:
            return any(name in peer.offer.lanes for peer in self.peers.values())
        return any(peer.serves(name, queue) for peer in self.peers.values())

    def depths(self) -> Counter[tuple[str, str]]:
        """How many tasks wait, by name and queue."""
        depths = Counter[tuple[str, str]]()
        for route, line in (*self._withheld.items(), *self._assigner.lines.items()):
            depths[route.name, route.queue] += line.count()
        return +depths

    def load(self, route: Route) -> Load:
        """Of a route whose tasks are partly withheld, the larger part is taken for the whole."""
        line, withheld = self._assigner.lines.get(route), self._withheld.get(route)
        if withheld is not None and (line is None or withheld.size > line.size):
            line = withheld
        return Load(line.groups if line else (), line.bytes if line else 0, self._total_size)

    def drain(self, peer: Peer) -> None:
        """Give a consumer no more tasks, and ask it to leave once it has finished those it has."""
        peer.is_draining = True
        peer.outbox.append((protocol.DRAIN,))

    def receive(self) -> list[Report]:
        """What has become of tasks since the last call."""
        reports, self.reports, self.must_wait = self.reports, [], False
        return reports

    def flush(self) -> None:
        """Hand out queued tasks. Call it only once the last reports have been acted on."""
        if not self.must_wait:
            self._post_outboxes()
        self.assign()
        lines = self._assigner.lines
        self._total_size = sum(line.bytes for line in lines.values()) if lines else 0
        if not self.must_wait:
            self._post_outboxes()

    def assign(self) -> None:
        """Move queued tasks to the outboxes of consumers with credit."""
        assigner = self._assigner
        if not assigner.lines:
            return
        for peer, tasks in assigner.assign(self._clock):
            outbox, key = peer.outbox, peer.key
            for task in tasks:
                token = self._token(key, task.id, task.name) if key else b""
                outbox.append((protocol.TASK, task.id, task.name, token, task.payload))
                if task.watched:
                    self.reports.append(("taken", task.id, b""))
                    self.must_wait = True
        if assigner.windows_changed:
            assigner.windows_changed = False
            self._report_recovery_state()

    def time_to_wait(self) -> float | None:
        """How soon a rate will let a queued task go, if one is held back."""
        # It answers once for each `assign`, or an owner that has stopped assigning would spin.
        opens_at, self._assigner.opens_at = self._assigner.opens_at, None
        return None if opens_at is None else opens_at - self._clock()

    # For whoever has the connections.

    def _post_outboxes(self) -> None:
        """Pass on what is in each consumer's outbox. A subclass that can reach them does this."""

    def join(self, hello: Hello, key: str = "", is_local: bool = False) -> tuple[Peer, list[bytes]]:
        """Take in a consumer that has connected. Also returns the claims that do not stand."""
        peer = self.peers.get((key, hello.id))
        has_lapsed = peer is None and hello.epoch == self.epoch
        is_successor = hello.epoch != self.epoch and (peer is None or peer.is_expected)
        if peer is None:
            peer = self.peers[key, hello.id] = Peer(key, hello.id, is_local)
        peer.about, peer.patience, peer.is_expected, peer.outbox = hello.about, None, False, []
        peer.offer = peer.offer._replace(credits={})
        claims = {claim[0]: claim for claim in hello.holding}
        for task_id in sorted(peer.held.keys() - claims.keys()):  # it was lost on the way there
            self._release(peer, task_id, "returned", b"")
        revoked = [
            task_id
            for task_id, claim in claims.items()
            if has_lapsed or not self._claim(peer, is_successor, *claim)
        ]
        if peer.is_draining:
            self.drain(peer)
        self._stop_withholding()
        return peer, revoked

    def handle(self, peer: Peer, items: Sequence[Item]) -> None:
        for item in items:
            kind = item[0]
            if kind == protocol.DONE:
                self._release(peer, item[1], "lost" if item[2] is None else "done", item[2] or b"")
            elif kind == protocol.RETURN:
                self._release(peer, item[1], "returned", b"")
            elif kind == protocol.NOTE:
                task = peer.held.get(item[1])
                if task is not None and self._tasks.get(item[1]) is task:
                    self.reports.append(("note", item[1], item[2]))
            elif kind == protocol.OFFER:
                before = peer.offer
                peer.take_offer(Offer.read(item[1]))
                if not peer.is_local and before.lanes.keys() != peer.offer.lanes.keys():
                    self._report_recovery_state()
            elif kind == protocol.BYE:
                return self.lose(peer)
            else:
                raise Malformed(f"a consumer may not send an item of kind {kind}")

    def disconnect(self, peer: Peer) -> None:
        """A consumer's connection has broken. Its tasks are kept for it a little longer."""
        peer.patience = self.lease * GRACE

    def pass_time(self, seconds: float) -> None:
        """Count time in which an absent consumer could have come back."""
        for peer in list(self.peers.values()):
            if peer.patience is not None:
                peer.patience -= seconds
                if peer.patience <= 0:
                    self.lose(peer)

    def lose(self, peer: Peer) -> None:
        if self.peers.get((peer.key, peer.id)) is peer:
            del self.peers[peer.key, peer.id]
            for task_id in list(peer.held):
                self._release(peer, task_id, "lost", b"")
            if not peer.is_local:
                self._stop_withholding()
                self._report_recovery_state()

    def _claim(
        self, peer: Peer, is_successor: bool, task_id: bytes, name: str, token: bytes
    ) -> bool:
        if (task := peer.held.get(task_id)) is not None:
            if task.is_cancelled:
                self._cancel(task)
            return True
        task = self._tasks.get(task_id)
        if task is not None and not task.is_queued:
            return task.reporter is peer  # its result is on the way to being safe
        if task_id in self._stopping:
            return False
        # Only from a broker before this one can it have a task that we did not give it.
        expected = self._token(peer.key, task_id, name) if peer.key else b""
        if not is_successor or not hmac.compare_digest(token, expected):
            return False
        task = self._tasks.setdefault(task_id, QueuedTask(task_id, name, b"", False))
        self._assigner.hand(peer, [task], UNKNOWN_LANE)
        self.reports.append(("claimed", task_id, b""))
        return True

    def _token(self, key: str, task_id: bytes, name: str) -> bytes:
        """Proves to a later broker that this task was given to the holder of this key."""
        facts = msgpack.packb((key, task_id, name))
        return blake2b(facts, key=self._secret, digest_size=12).digest()

    def _cancel(self, task: QueuedTask) -> None:
        task.is_cancelled = True
        task.holder.outbox.append((protocol.CANCEL, task.id))

    def _release(self, peer: Peer, task_id: bytes, kind: ReportKind, payload: bytes) -> None:
        task, known = peer.held.pop(task_id, None), self._tasks.get(task_id)
        # A local consumer keeps no result, but it counts the large ones until they are safe.
        wants_ack = kind == "done" and (not peer.is_local or len(payload) > protocol.SMALL_BYTES)
        if task is not None:
            if task_id in peer.large:
                peer.discharge(task_id)
            peer.used[task.lane] -= 1
            self._assigner.running[task.name] -= 1
            task.holder = None
            if known is task:
                self.reports.append((kind, task_id, payload))
                if wants_ack:
                    task.reporter = peer
                return
            if (successor := self._stopping.pop(task_id)) is not None:
                self._assigner.push(*successor)
        if len(task_id) > MAX_TEXT:  # an acknowledgement would keep it in memory
            raise Malformed(f"a task id is over the limit of {MAX_TEXT} bytes")
        # Of a task that has been reported on, this may be the same result once more.
        if kind == "done" and (known is None or known.is_queued or known.holder is not None):
            self.on_late_result(payload)
        if wants_ack and (known is None or known.reporter is not peer):
            peer.outbox.append((protocol.ACK, task_id))

    def _stop_withholding(self) -> None:
        for route in list(self._withheld):
            if not self._assigner.is_expected(route.name):
                for task, group in self._withheld.pop(route).waiting():
                    self._assigner.push(task, route, group)

    def _report_recovery_state(self) -> None:
        consumers: list[Any] = [
            (peer.key, peer.id, list(peer.offer.lanes))
            for peer in self.peers.values()
            if not peer.is_local
        ]
        windows = {name: list(window.batches) for name, window in self._assigner.windows.items()}
        self.reports = [report for report in self.reports if report[0] != "recovery"]
        self.reports.append(("recovery", b"", msgpack.packb((consumers, windows))))
        self.must_wait = True
