"""A worker without threads: a real `Consumer` and real attempts, whose reports are dated."""

import math
from dataclasses import dataclass

from durable_actors.model import tasks
from durable_actors.model.errors import TaskCancelled
from durable_actors.model.failures.failure import Failure
from durable_actors.model.payloads import encoding, outages
from durable_actors.testing.attempts import Performance
from durable_actors.worker import blobs, lanes
from durable_actors.worker.attempt import Attempt
from durable_broker import Consumer, Offer, protocol
from tests.simulation.network import Party, Wire
from tests.simulation.violation import require
from tests.simulation.workflows import CODE, CONCURRENCY, RATE, UNDO, Planned, label_of

_LANES = {"free": lanes.SHORT, "rated": lanes.SHORT, "careful": lanes.LONG, "limited": lanes.LONG}
_LANES |= {"bulky": lanes.SHORT}
_LIMITS = {"limited": (CONCURRENCY, None), "rated": (None, RATE)}
_CANCELLED = Failure.of(TaskCancelled("the activity was cancelled"))
_OUTAGE = Failure.of(Planned("the service is down"))


@dataclass
class Held:
    attempt: Attempt
    wire: Wire
    #: The oracle's name for the call.
    serial: int
    #: None until it has started.
    ends_at: float | None = None
    ending: tasks.AttemptEnding | None = None
    is_cancelled: bool = False
    #: How often its result could not be offloaded.
    tries: int = 0


class Worker(Party):
    def __init__(self, world, is_local=False):
        random = world.random
        self.id, self.is_local = f"w{random.getrandbits(32):x}", is_local
        self.key = "" if is_local else random.choice(["", "key"])
        self.held = {}
        super().__init__(world, Consumer(self, lambda: None, self.id, is_local=is_local))
        self.session.sends_revoked_results = world.blobs.is_offloading
        credits = {lanes.LONG: random.randint(1, 3), lanes.SHORT: random.randint(1, 6)}
        self.session.offer(Offer(_LANES, credits, None, _LIMITS))

    def next_due(self):
        ends = (held.ends_at or 0 for held in self.held.values())
        return min(super().next_due(), min(ends, default=math.inf))

    def die(self):
        if self.wire is not None:
            self.wire.cut()
        self.world.workers.remove(self)

    def leave(self):
        """Shut down with no grace."""
        for task_id in list(self.held):
            self._finish(task_id, None)
        if self.is_connected:
            self.wire.send_up([*self.session.take_outbox(), (protocol.BYE,)])
        self.die()

    def on_welcome(self, about):
        pass

    def on_task(self, task_id, name, payload):
        require(task_id not in self.held, "a worker gets a task once", task_id)
        task = tasks.decode_task(payload)
        attempt = Attempt(task_id, CODE[name], task, task.checkpoint)
        serial, _ = self.world.outside.sent[self.id, task_id]
        self.held[task_id] = Held(attempt, self.wire, serial)
        if name == "limited":
            holders = [
                (worker.id, held.attempt.task_id.hex())
                for worker in self.world.workers
                for held in worker.held.values()
                if held.attempt.activity.name == name and not held.wire.has_lapsed
            ]
            require(len(holders) <= CONCURRENCY, "concurrency holds", holders)

    def on_cancel(self, task_id):
        # A `def` activity that has started may never look.
        if (held := self.held.get(task_id)) is None:
            return
        held.is_cancelled = True
        if held.ends_at is None or self.world.random.random() < 0.6:
            self._finish(task_id, _CANCELLED)

    def on_revoke(self, task_id):
        self.held.pop(task_id, None)

    def on_idle(self):
        world = self.world
        for task_id, held in list(self.held.items()):
            if held.ends_at is None:
                if world.strikes("give back", "task given back"):
                    del self.held[task_id]
                    self.session.give_back(task_id)
                    continue
                if not self._fetch(held.attempt):
                    continue
                self._start(held)
            if held.ends_at <= world.clock.ticks() and (ending := self._offload(held)):
                world.outside.on_ended(held.serial, held.attempt.task.attempt, held.ending)
                self._finish(task_id, ending)

    def _fetch(self, attempt):
        if (codec := self.world.blobs.codec) is None:
            return True
        has_blobs, attempt.codec = bool(encoding.references(attempt.task)), codec
        try:
            blobs._decode(attempt)
        except tasks.WorkerCodecFailed as error:
            self.world.outside.void.add((self.id, attempt.task_id))
            self._finish(attempt.task_id, Failure.of(error))
            return False
        attempt.codec = None  # or it would offload its result at once, and sleep through an outage
        if has_blobs:
            self.session.note(attempt.task_id, tasks.FETCHED)
        return True

    def _offload(self, held):
        """What to report, or None if that has to wait for the blob store."""
        world = self.world
        if not (world.blobs.is_offloading and isinstance(held.ending, bytes)):
            return held.ending
        try:
            return encoding.Offloading(world.blobs.peers_codec, held.ending).run()
        except outages.Outage as outage:
            held.tries += 1
            held.ends_at = world.clock.ticks() + outages.delay(held.tries, world.random.random())
            if held.tries >= outages.TRIES:
                self.session.note(held.attempt.task_id, tasks.NOT_STORED + str(outage).encode())
            return None

    def _start(self, held):
        self.world.events["attempt"] += 1
        performance = Performance(held.attempt)
        performance.run(None, self.world.settings.max_value_size)
        held.ends_at = self.world.clock.ticks() + performance.length
        held.ending = performance.ending
        is_undo = label_of(held.attempt.task.arguments).startswith(UNDO)
        if is_undo and self.world.strikes("failed undo"):
            held.ending = _OUTAGE
        for checkpoint in performance.checkpoints.values():
            self.session.note(held.attempt.task_id, checkpoint)

    def _finish(self, task_id, ending):
        is_cancelled = self.held.pop(task_id).is_cancelled
        payload = None if ending is None else tasks.CANCELLED * is_cancelled + tasks.encode(ending)
        self.session.finish(task_id, payload)
