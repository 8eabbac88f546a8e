"""Consumers and an owner under breaks, lapses and restarts, in an order drawn from a seed."""

import random
from collections import Counter

import pytest

from durable_broker import Route
from durable_broker.dispatcher import LEASE, Dispatcher
from tests.broker.bench import Wired

ROUTES = [Route("a"), Route("b", concurrency=2), Route("c", rate=(3, 5.0))]
CREDITS = 3


class World:
    def __init__(self, seed, may_lapse):
        self.random, self.may_lapse = random.Random(seed), may_lapse
        self.consumers = [Wired(f"w{n}", CREDITS, "k" * n, "abc") for n in range(3)]
        self.now, self.memo = 0.0, None
        self.open, self.results, self.rated = {}, Counter(), []
        self.stale = set()
        self.restart()

    def restart(self):
        for consumer in self.consumers:
            consumer.cut()
        self.dispatcher = Dispatcher(secret=b"secret")
        self.dispatcher.restore(self.memo, lambda: self.now)
        for task_id in self.open:
            self.put(task_id, recovered=True)

    def put(self, task_id, recovered=False):
        self.dispatcher.put(task_id, self.open[task_id], task_id, task_id[-1], False, recovered)

    def add(self):
        task_id = b"%d" % (len(self.open) + len(self.results))
        self.open[task_id] = self.random.choice(ROUTES)
        self.put(task_id)

    def act(self):
        dispatcher = self.dispatcher
        reports, dispatcher.reports = dispatcher.reports, []
        for kind, task_id, payload in reports:
            if kind == "recovery":
                self.memo = payload
            elif kind == "done":
                assert payload == task_id
                # A claim may bring back a result that an earlier owner made safe.
                assert task_id in self.open or task_id in self.stale
                self.stale.discard(task_id)
                if self.open.pop(task_id, None):
                    self.results[task_id] += 1
                dispatcher.remove(task_id)
            elif kind in ("lost", "returned"):
                dispatcher.remove(task_id)
                if task_id in self.open:
                    self.put(task_id)
            elif kind == "claimed" and task_id not in self.open:
                self.stale.add(task_id)
                dispatcher.remove(task_id)

    def turn(self):
        self.act()
        peers = list(self.dispatcher.peers.values())
        before = {task_id for peer in peers for task_id in peer.held}
        self.dispatcher.assign()
        held = [task for peer in peers for task in peer.held.values()]
        assert len({task.id for task in held}) == len(held)
        new = [task for task in held if task.id not in before]
        assert all(len(task.holder.held) <= CREDITS for task in new)
        if any(task.name == "b" for task in new):
            assert sum(task.name == "b" for task in held) <= 2
        self.rated += [self.now for task in new if task.name == "c"]
        assert sum(start + 5.0 > self.now for start in self.rated) <= 3
        self.act()
        for consumer in self.consumers:
            consumer.post()

    def pass_time(self):
        seconds = self.random.random() * LEASE / 5
        self.now += seconds
        if self.may_lapse:
            self.dispatcher.pass_time(seconds)

    def work(self, consumer):
        if consumer.running:
            task_id = self.random.choice(list(consumer.running))
            is_given_up = self.may_lapse and self.random.random() < 0.1
            consumer.finish(task_id, None if is_given_up else task_id)

    def step(self):
        consumer, count = self.random.choice(self.consumers), self.random.randint(1, 4)
        weights = {
            self.add: 5,
            self.turn: 15,
            self.pass_time: 5,
            self.restart: 1,
            consumer.cut: 2,
            lambda: consumer.connect(self.dispatcher): 1 if consumer.peer else 20,
            lambda: consumer.hear(count): 20,
            lambda: consumer.speak(count): 20,
            lambda: self.work(consumer): 12,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()
        if not self.may_lapse:
            assert sum(n == "b" for c in self.consumers for n, _ in c.running.values()) <= 2

    def calm_down(self):
        for consumer in self.consumers:
            consumer.connect(self.dispatcher)
        for _ in range(1000):
            for consumer in self.consumers:
                consumer.hear()
                self.work(consumer)
                consumer.speak()
            self.pass_time()
            self.turn()
            if not self.open and not any(c.consumer.hello()["holding"] for c in self.consumers):
                break
        for consumer in self.consumers:
            consumer.speak()
        self.act()


@pytest.mark.parametrize("may_lapse", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_every_task_ends_once_and_the_limits_hold(seed, may_lapse):
    world = World(seed, may_lapse)
    for _ in range(1200):
        world.step()
    world.calm_down()
    assert not world.open
    assert set(world.results.values()) == {1}
    for consumer in world.consumers:
        assert not (consumer.running or consumer.consumer.has_unsafe_results)
        assert not (consumer.peer.held or any(consumer.peer.used.values()))
    assert not any(map(world.dispatcher.state, world.results))
    if not may_lapse:
        starts = Counter(task_id for consumer in world.consumers for task_id in consumer.started)
        assert starts == world.results
