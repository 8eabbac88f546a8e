"""Races between reports, requests and deadlines, staged one turn at a time."""

from random import Random

import pytest

from durable_actors import AlreadyExists, Context, Retry, StoreFull, activity, workflow
from durable_actors.client import arguments
from durable_actors.model import requests, tasks
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Urgency
from durable_actors.model.settings import Settings
from durable_actors.model.values import ANY
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.turn import alarms
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.store.store import Store
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.registry import Registry
from durable_broker.dispatcher import Dispatcher
from durable_broker.greetings import Hello, Offer
from durable_broker.protocol import DONE, OFFER, RETURN, TASK


@activity(retry=Retry(attempts=2, first_delay=1, jitter=0))
def work() -> str: ...


@workflow
async def job(ctx: Context, queue_timeout: float | None = None) -> str:
    task = ctx.call(work(), queue_timeout=queue_timeout)
    try:
        return await task
    finally:
        with ctx.shield():
            await ctx.gather(task, return_exceptions=True)


@workflow
async def nap(ctx: Context, seconds: int) -> None:
    await ctx.sleep(seconds)


class Stage(Dispatcher):
    """A loop's transport, whose one worker is played by the test."""

    def __init__(self, store, clock):
        super().__init__()
        self.clock, self.delivered = clock, []
        registry, guard = Registry([job, nap]), Watchdog(None, print)
        self.loop = Loop(store, self, clock, registry, Settings(), guard, Random(0))
        self.worker, _ = self.join(Hello("worker", True, b"", (), {}), is_local=True)
        self.offer(1)

    def receive(self):
        reports, self.reports = self.reports, []
        return reports

    def flush(self):
        self.assign()
        self.delivered += [item for item in self.worker.outbox if item[0] == TASK]
        self.worker.outbox.clear()

    def offer(self, credit):
        self.say(OFFER, Offer({"work": "lane"}, {"lane": credit})._asdict())

    def say(self, *item):
        self.handle(self.worker, [item])

    def turns(self, count=3, after=0.001):
        for _ in range(count):
            self.clock.advance(after)
            self.loop.drain()
            self.loop.step()
            assert self.loop.commit()
            self.loop.act()

    def ask(self, request, receipt=None):
        answers = []
        self.loop.requests.append((request, answers.append, receipt))
        self.turns(1)
        return arguments.accepted(answers[0])

    def start(self, call):
        return self.ask(arguments.Starting([(None, call)]).request)[0]

    def info(self, number):
        return self.ask(requests.Describe(number))

    @property
    def task(self):
        return self.delivered[-1][1]


@pytest.fixture
def stage(store, clock):
    opened = Store(store)
    stage = Stage(opened, clock)
    yield stage
    stage.loop.unload()
    opened.close()


def test_a_late_or_repeated_result_is_dropped(stage):
    number = stage.start(job())
    first = stage.task
    stage.say(DONE, first, tasks.encode(Failure.of(OSError("no"))))
    stage.turns(after=1)
    for task, text in [(first, "late"), (stage.task, "right"), (stage.task, "repeated")]:
        stage.reports.append(("done", task, tasks.encode(ANY.pack(text))))
    outcome = stage.ask(requests.PeekOutcome(number, b""))
    assert ANY.unpack(outcome.value) == "right"


def test_a_resent_start_is_not_a_clash(stage):
    request = arguments.Starting([("a", nap(5))], "fail").request
    assert stage.ask(request, b"first") == stage.ask(request, b"first")
    with pytest.raises(AlreadyExists):
        stage.ask(request, b"second")


def test_a_repeat_in_the_turn_of_its_original_shares_its_answer(stage):
    request, answers = arguments.Starting([("a", nap(5))], "fail").request, []
    stage.loop.requests.append((request, answers.append, b"first"))
    assert [stage.ask(request, b"first")] == answers


def test_a_receipt_outlasts_the_time_for_resending_and_then_goes(stage):
    request = arguments.Starting([("a", nap(5))], "fail").request
    for age in range(5):
        stage.turns(1, after=requests.REPEATABLE_FOR - 1)
        stage.ask(requests.Cancel(stage.start(nap(5))), bytes([age]))
        if age < 3:
            assert [ref.number for ref in stage.ask(request, b"first")] == [2]
    with pytest.raises(AlreadyExists):
        stage.ask(request, b"first")


def test_a_full_store_does_not_deny_a_request_that_it_carried_out_before(stage, monkeypatch):
    def full(store, urgency):
        store.rollback()
        raise StoreFull("full")

    old, new = (arguments.Starting([(name, nap(5))]).request for name in "ab")
    numbers, answers = stage.ask(old, b"old"), []
    stage.loop.requests += [(old, answers.append, b"old"), (new, answers.append, b"new")]
    monkeypatch.setattr(Store, "commit", full)
    stage.loop.drain()
    stage.loop.step()
    assert not stage.loop.commit()
    assert answers == [numbers, requests.Rejection("StoreFull", "full")]


@pytest.mark.parametrize("ending", [(RETURN,), (DONE, None)], ids=["returned", "lost"])
def test_a_task_that_comes_back_in_the_turn_of_its_cancel_is_not_sent_again(stage, ending):
    number = stage.start(job())
    stage.say(ending[0], stage.task, *ending[1:])
    stage.ask(requests.Cancel(number))
    stage.turns()
    assert (stage.info(number).status, len(stage.delivered)) == ("cancelled", 1)


def test_a_task_that_is_given_back_after_its_queue_timeout_still_times_out(stage):
    number = stage.start(job(10))
    stage.turns(after=5)
    assert stage.info(number).status == "running"
    stage.offer(0)
    stage.say(RETURN, stage.task)
    stage.turns()
    assert "queue_timeout" in stage.info(number).reason


def test_a_queue_timeout_leaves_a_worker_its_time_to_come_back_after_a_restart(stage):
    number = stage.start(job(2))
    stage.turns()
    stage.loop.cache.evict([number.number])
    stage.loop.step()
    reopened = Stage(stage.loop._store, stage.clock)
    reopened.offer(0)
    reopened.turns(after=2)
    assert reopened.info(number).status == "running"
    reopened.turns(after=3)
    assert "queue_timeout" in reopened.info(number).reason


def test_losses_spend_no_attempt_and_back_off_from_the_fifth_to_five_minutes(stage):
    number = stage.start(job())
    for loss in range(1, 20):
        stage.say(DONE, stage.task, None)
        stage.turns()
        assert len(stage.delivered) == (loss + 1 if loss < 5 else loss)
        stage.turns(1, after=300)
        assert len(stage.delivered) == loss + 1
    assert {tasks.decode_task(item[4]).attempt for item in stage.delivered} == {1}
    assert "lost 19 times" in stage.info(number).waiting_on[0].detail


def test_alarms_of_many_pages_fire_on_time_in_a_loop_that_never_waits(stage, monkeypatch):
    monkeypatch.setattr(alarms, "PAGE", 3)
    lengths = [100 * (1 + n % 4) for n in range(20)]
    for length in lengths:
        stage.start(nap(length))
    for passed in (100, 200, 300, 400):
        stage.clock.advance(100)
        stage.turns(5)
        infos = stage.ask(requests.ListInstances()).infos[::-1]
        assert [info.status == "completed" for info in infos] == [n <= passed for n in lengths]


def test_an_unexpected_error_in_a_step_blocks_only_that_instance(stage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Machine, "step", lambda *arguments: 1 / 0)
        number = stage.start(nap(1))
    assert "ZeroDivisionError" in stage.info(number).reason
    stage.ask(requests.Resume(number))
    stage.turns(after=1)
    assert stage.info(number).status == "completed"


def test_old_receipts_go_without_a_new_one_and_from_a_full_store(stage, monkeypatch):
    tables, commit, urgencies = stage.loop.services.tables, Store.commit, []

    def only_for_purges(store, urgency):
        urgencies.append(urgency)
        if urgency is not Urgency.PURGING:
            store.rollback()
            raise StoreFull("full")
        commit(store, urgency)

    stage.ask(arguments.Starting([("a", nap(10**6))]).request, b"first")
    written = stage.loop.services.batch.now
    monkeypatch.setattr(Store, "commit", only_for_purges)
    for _ in range(20):
        stage.clock.advance(requests.REPEATABLE_FOR)
        stage.loop.drain()
        stage.loop.step()
        if stage.loop.commit():
            stage.loop.act()
    assert tables.receipt(written, b"first") is None
    assert urgencies == [Urgency.PROGRESS, Urgency.PURGING]
