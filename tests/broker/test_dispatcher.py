import pytest

from durable_broker import Route
from durable_broker.dispatcher import GRACE, LEASE, Dispatcher
from durable_broker.protocol import ACK, BYE, DONE, NOTE, RETURN, TASK
from durable_broker.queues import Line, QueuedTask
from tests.broker.bench import Wired


class Bench:
    def __init__(self):
        self.now, self.memo, self.consumers = 0.0, None, []
        self.restart()

    def __getattr__(self, name):
        return getattr(self.dispatcher, name)

    def restart(self):
        for consumer in self.consumers:
            consumer.cut()
        self.dispatcher = Dispatcher(secret=b"secret")
        self.dispatcher.restore(self.memo, lambda: self.now)

    def consumer(self, *args, **kwargs):
        self.consumers.append(Wired(*args, **kwargs).connect(self.dispatcher))
        self.settle()
        return self.consumers[-1]

    def fill(self, name, count, group=None, recovered=False, **route):
        for n in range(count):
            task_id = f"{group or name}{n}".encode()
            self.put(task_id, Route(name, **route), b"", group, recovered=recovered)

    def settle(self):
        """Let all be said, and return the reports on tasks."""
        for _ in range(2):
            for consumer in self.consumers:
                consumer.hear()
                consumer.speak()
            self.assign()
            for consumer in self.consumers:
                consumer.post()
                consumer.hear()
        reports, self.dispatcher.reports = self.reports, []
        self.memo = next((r[2] for r in reports if r[0] == "recovery"), self.memo)
        return [report for report in reports if report[0] != "recovery"]


@pytest.fixture
def bench():
    return Bench()


def holding(bench, count=1, **kwargs):
    bench.fill("a", count)
    return bench.consumer("w", count, **kwargs)


def test_tasks_go_out_in_order_as_credit_allows(bench):
    bench.fill("a", 4)
    w = bench.consumer("w", 2)
    assert w.started == [b"a0", b"a1"]
    w.finish(b"a1")
    assert bench.settle() == [("done", b"a1", b"result")]
    assert list(w.running) == [b"a0", b"a2"]


def test_consumers_share_the_work(bench):
    v, w = bench.consumer("v", 10), bench.consumer("w", 10)
    bench.fill("a", 10)
    bench.settle()
    assert len(v.started) == len(w.started) == 5


def test_names_take_turns(bench):
    bench.fill("a", 100)
    bench.fill("b", 100)
    assert bench.consumer("w", 4).started == [b"a0", b"b0", b"a1", b"b1"]


def test_a_large_group_does_not_starve_a_small_one(bench):
    bench.fill("a", 1000, group="large")
    bench.fill("a", 2, group="small")
    assert bench.consumer("w", 4).started == [b"large0", b"small0", b"large1", b"small1"]


def test_a_higher_priority_goes_first(bench):
    bench.fill("a", 2, group="low", priority=-1)
    bench.fill("b", 2, group="high", priority=1)
    assert bench.consumer("w", 3).started == [b"high0", b"high1", b"low0"]


def test_a_task_goes_only_to_a_consumer_of_its_name_and_queue(bench):
    bench.fill("c", 1)
    bench.fill("a", 1, queue="gpu")
    assert bench.consumer("v", 4, queues=("default",)).started == []
    assert (bench.state(b"c0"), bench.is_offered("c")) == ("queued", False)
    assert bench.consumer("w", 4, queues=("gpu",)).started == [b"a0"]


@pytest.mark.parametrize(
    ("item", "report"),
    [
        ((DONE, b"a0", b"x"), ("done", b"a0", b"x")),
        ((DONE, b"a0", None), ("lost", b"a0", b"")),
        ((RETURN, b"a0"), ("returned", b"a0", b"")),
        ((BYE,), ("lost", b"a0", b"")),
    ],
)
def test_only_the_holder_ends_a_task_and_only_once(bench, item, report):
    w, other = holding(bench), bench.consumer("other")
    bench.handle(other.peer, [(NOTE, b"a0", b"n"), item])
    assert bench.settle() == []
    bench.handle(w.peer, [item, item, (NOTE, b"a0", b"n")])
    assert bench.settle() == [report]


def test_a_result_is_kept_until_the_owner_removes_its_task(bench):
    w = holding(bench)
    w.finish(b"a0")
    bench.settle()
    w.connect(bench.dispatcher)
    assert (bench.settle(), w.consumer.has_unsafe_results) == ([], True)
    bench.remove(b"a0")
    assert w.peer.outbox == [(ACK, b"a0")]
    assert (bench.settle(), w.consumer.has_unsafe_results) == ([], False)


def test_a_removed_task_is_told_to_stop_and_its_result_only_frees_the_credit(bench):
    bench.fill("a", 2)
    w = bench.consumer("w")
    bench.remove(b"a0")
    bench.settle()
    assert w.cancelled == [b"a0"]
    w.finish(b"a0")
    assert (bench.settle(), list(w.running)) == ([], [b"a1"])


def test_an_id_is_reused_only_once_its_earlier_holder_has_let_go(bench):
    w = bench.consumer("w", 2)
    for payload in (b"old", b"new"):
        bench.remove(b"t")
        bench.put(b"t", Route("a"), payload)
        bench.settle()
    w.finish(b"t")
    assert (bench.settle(), w.running) == ([], {b"t": ("a", b"new")})
    assert w.peer.used == {"lane": 1}


def test_a_queued_task_that_is_cancelled_is_returned_and_never_sent(bench):
    bench.fill("a", 1)
    bench.cancel(b"a0")
    assert bench.settle() == [("returned", b"a0", b"")]
    assert bench.consumer("w").started == []


def test_a_cancel_reaches_a_consumer_that_was_away(bench):
    w = holding(bench)
    w.cut()
    bench.cancel(b"a0")
    w.connect(bench.dispatcher)
    bench.settle()
    assert w.cancelled == [b"a0"]


def test_removed_tasks_that_nobody_offers_are_not_kept(bench):
    for _ in range(30_000):
        bench.put(b"t", Route("a"), b"")
        bench.remove(b"t")
    assert bench.dispatcher._assigner.lines[Route("a")].size < 11_000


def test_a_draining_consumer_gets_nothing_more_even_after_a_break(bench):
    w = bench.consumer("w")
    bench.drain(w.peer)
    w.connect(bench.dispatcher)
    bench.fill("a", 1)
    bench.settle()
    assert (w.is_draining, w.started) == (True, [])


def test_concurrency_holds_across_consumers_and_the_strictest_limit_wins(bench):
    v, w = bench.consumer("v", 9), bench.consumer("w", 9, limits={"a": (3, None)})
    bench.fill("a", 9, concurrency=5)
    bench.settle()
    assert len(v.started + w.started) == 3
    v.finish(v.started[0])
    bench.settle()
    assert len(v.started + w.started) == 4


def test_concurrency_holds_across_a_restart(bench):
    bench.fill("a", 1, concurrency=1)
    v = bench.consumer("v")
    bench.restart()
    bench.fill("a", 1, group="new", concurrency=1)
    w = bench.consumer("w")
    v.connect(bench.dispatcher)
    bench.settle()
    assert (v.started, w.started) == ([b"a0"], [])


def test_a_rate_holds_across_consumers_and_a_restart(bench):
    v, w = bench.consumer("v", 9), bench.consumer("w", 9)
    bench.fill("a", 9, rate=(3, 60))
    bench.settle()
    assert len(v.started + w.started) == 3
    bench.restart()
    bench.now = 59
    bench.fill("a", 9, group="new", rate=(3, 60))
    x = bench.consumer("x", 9)
    assert (x.started, bench.time_to_wait()) == ([], 1)
    assert bench.time_to_wait() is None, "an owner that does not flush must not spin"
    bench.now = 60
    bench.settle()
    assert len(x.started) == 3


def test_a_shortened_period_applies_at_once(bench):
    w = bench.consumer("w", 9)
    bench.fill("a", 1, rate=(1, 86_400))
    bench.settle()
    bench.fill("a", 3, group="new", rate=(1, 1))
    for bench.now in (2, 4):
        bench.settle()
    assert w.started == [b"a0", b"new0", b"new1"]


def test_a_consumer_that_is_back_in_time_keeps_its_tasks(bench):
    w = holding(bench)
    w.cut()
    w.finish(b"a0")
    bench.pass_time(LEASE * GRACE * 0.9)
    w.connect(bench.dispatcher)
    assert bench.settle() == [("done", b"a0", b"result")]


def test_a_consumer_that_is_back_too_late_is_told_to_let_go(bench):
    w = holding(bench)
    w.cut()
    w.finish(b"a0")
    bench.pass_time(LEASE * GRACE)
    assert bench.settle() == [("lost", b"a0", b"")]
    w.connect(bench.dispatcher)
    assert (bench.settle(), w.revoked) == ([], [b"a0"])


def test_a_task_that_never_arrived_is_returned(bench):
    w = bench.consumer("w")
    bench.fill("a", 1)
    bench.assign()
    w.connect(bench.dispatcher)
    assert bench.settle() == [("returned", b"a0", b"")]


@pytest.mark.parametrize("put_first", [True, False])
def test_a_running_task_is_claimed_after_a_restart_and_not_started_again(bench, put_first):
    w = holding(bench, key="k")
    w.consumer.note(b"a0", b"halfway")
    bench.settle()
    bench.restart()
    other = bench.consumer("other")
    bench.fill("a", put_first, recovered=True)
    bench.settle()
    w.connect(bench.dispatcher)
    bench.fill("a", 1, recovered=True)
    assert bench.settle() == [("claimed", b"a0", b""), ("note", b"a0", b"halfway")]
    assert (w.started, other.started) == ([b"a0"], [])


def test_a_restarted_broker_waits_one_lease_for_a_consumer(bench):
    holding(bench)
    bench.restart()
    bench.fill("a", 1, recovered=True)
    bench.pass_time(LEASE - 1)
    other = bench.consumer("other")
    assert other.started == []
    bench.pass_time(1)
    bench.settle()
    assert other.started == [b"a0"]


def test_a_claimed_task_takes_a_credit_of_its_own_lane(bench):
    w = bench.consumer("w", {"async": 1, "long": 1}, lanes={"a": "async", "b": "long"})
    bench.fill("a", 1)
    bench.settle()
    bench.restart()
    w.connect(bench.dispatcher)
    bench.fill("a", 2)
    bench.fill("b", 1)
    bench.settle()
    assert w.started == [b"a0", b"b0"]


@pytest.mark.parametrize(
    ("key", "task_id", "name"), [("other", b"a0", "a"), ("k", b"a1", "a"), ("k", b"a0", "b")]
)
def test_a_token_proves_only_its_own_key_task_and_name(bench, key, task_id, name):
    [(_, _, token)] = holding(bench, key="k").consumer.hello()["holding"]
    bench.restart()
    bench.fill("a", 2, recovered=True)
    claimant = Wired("x", 0, key)
    claimant.consumer.on_items([(TASK, task_id, name, token, b"")])
    claimant.finish(task_id)
    bench.consumers.append(claimant.connect(bench.dispatcher))
    assert (bench.settle(), claimant.revoked) == ([], [task_id])


def test_another_key_cannot_pass_for_a_consumer_by_taking_its_id(bench):
    w = holding(bench, key="k")
    bench.handle(bench.consumer("w", key="other").peer, [(DONE, b"a0", b"x")])
    assert (bench.settle(), list(w.peer.held)) == ([], [b"a0"])


def test_groups_that_carry_on_go_ahead_without_starving_those_that_begin():
    line = Line()
    for group in range(200):
        line.push(
            QueuedTask(b"", "follows" if group >= 100 else "begins", b"", False, group >= 100),
            group,
        )
    order = [line.pop().name for _ in range(200)]
    assert order[:64] == (["follows"] * 31 + ["begins"]) * 2
    assert line.pop() is None
