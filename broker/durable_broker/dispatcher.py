"""Who gets which task. There is no I/O here: items come in, and items and reports go out.

A consumer *offers* task names. It puts each name in a *lane* and gives each lane *credits*:
how many of its tasks it will hold at once. A task goes to the consumer with most credit left.

A task is known from `put` until `remove`. Only its holder can report on it, and only once,
so a late or repeated result goes nowhere.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Literal

from durable_broker import protocol
from durable_broker.protocol import Item

ReportKind = Literal["done", "note", "lost", "returned", "taken"]
Report = tuple[ReportKind, bytes, bytes]


class Task:
    __slots__ = ("holder", "id", "is_queued", "lane", "name", "payload", "watched")

    def __init__(self, task_id: bytes, name: str, payload: bytes, watched: bool) -> None:
        self.id = task_id
        self.name = name
        self.payload = payload
        self.watched = watched
        self.is_queued = True
        self.holder: Peer | None = None
        self.lane = ""


class Peer:
    def __init__(self) -> None:
        self.lanes: dict[str, str] = {}
        self.credits: dict[str, int] = {}
        self.used: dict[str, int] = {}
        self.held: dict[bytes, Task] = {}
        self.outbox: list[Item] = []

    def room(self, name: str) -> int:
        lane = self.lanes.get(name)
        return 0 if lane is None else self.credits.get(lane, 0) - self.used.get(lane, 0)


class Dispatcher:
    def __init__(self) -> None:
        self.peers: dict[bytes, Peer] = {}
        self.reports: list[Report] = []
        self._tasks: dict[bytes, Task] = {}
        self._lines: dict[str, OrderedDict[bytes, Task]] = {}

    def put(self, task_id: bytes, name: str, payload: bytes, watched: bool = False) -> None:
        task = self._tasks[task_id] = Task(task_id, name, payload, watched)
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = OrderedDict()
        line[task_id] = task

    def cancel(self, task_id: bytes) -> None:
        """Ask a task's holder to stop. One that has no holder yet is reported as returned."""
        if (task := self._tasks.get(task_id)) is not None:
            if task.is_queued:
                self.reports.append(("returned", task_id, b""))
            self._withdraw(task)

    def remove(self, task_id: bytes) -> None:
        task = self._tasks.pop(task_id, None)
        if task is not None:
            self._withdraw(task)

    def state(self, task_id: bytes) -> Literal["queued", "out"] | None:
        task = self._tasks.get(task_id)
        return None if task is None else "queued" if task.is_queued else "out"

    def is_offered(self, name: str) -> bool:
        return any(name in peer.lanes for peer in self.peers.values())

    def handle(self, address: bytes, items: tuple[Item, ...]) -> None:
        peer = self.peers.get(address) or self.peers.setdefault(address, Peer())
        for item in items:
            kind = item[0]
            if kind == protocol.DONE:
                self._release(peer, item[1], "lost" if item[2] is None else "done", item[2] or b"")
            elif kind == protocol.RETURN:
                self._release(peer, item[1], "returned", b"")
            elif kind == protocol.NOTE:
                if item[1] in peer.held and item[1] in self._tasks:
                    self.reports.append(("note", item[1], item[2]))
            elif kind == protocol.OFFER:
                peer.lanes, peer.credits = item[1], item[2]
            elif kind == protocol.BYE:
                self.lose(address)

    def lose(self, address: bytes) -> None:
        if (peer := self.peers.pop(address, None)) is not None:
            for task_id in list(peer.held):
                self._release(peer, task_id, "lost", b"")

    def assign(self) -> None:
        """Move queued tasks to the outboxes of consumers with credit."""
        moved = True
        while moved and self._lines:
            moved = False
            for name in list(self._lines):
                if self._assign_some(name):
                    moved = True
                    # To the back, so that names which share a lane take turns.
                    self._lines[name] = self._lines.pop(name)
                if not self._lines[name]:
                    del self._lines[name]

    def _assign_some(self, name: str) -> bool:
        peer = max(self.peers.values(), key=lambda peer: peer.room(name), default=None)
        if peer is None or (room := peer.room(name)) <= 0:
            return False
        if len(self.peers) > 1 or len(self._lines) > 1:
            room = 1 + room // 16
        line, lane, before = self._lines[name], peer.lanes[name], len(peer.held)
        while line and len(peer.held) < before + room:
            _, task = line.popitem(last=False)
            task.is_queued, task.holder, task.lane = False, peer, lane
            peer.held[task.id] = task
            peer.outbox.append((protocol.TASK, task.id, name, task.payload))
            if task.watched:
                self.reports.append(("taken", task.id, b""))
        peer.used[lane] = peer.used.get(lane, 0) + len(peer.held) - before
        return True

    def _withdraw(self, task: Task) -> None:
        if task.is_queued:
            task.is_queued = False
            del self._lines[task.name][task.id]
        elif task.holder is not None:
            task.holder.outbox.append((protocol.CANCEL, task.id))

    def _release(self, peer: Peer, task_id: bytes, kind: ReportKind, payload: bytes) -> None:
        task = peer.held.pop(task_id, None)
        if task is not None:
            peer.used[task.lane] -= 1
            task.holder = None
            if self._tasks.get(task_id) is task:
                self.reports.append((kind, task_id, payload))
