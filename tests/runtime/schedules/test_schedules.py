import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from durable_actors import (
    AlreadyExists,
    AsyncClient,
    BadValue,
    Client,
    NotFound,
    Refused,
    workflow,
)
from tests.waiting import until

HOUR = 3600
YEAR = 365 * 24 * HOUR
START = datetime(2030, 1, 1, 0, 30, tzinfo=UTC)


@workflow
def quick(ctx, label: str = ""):
    return label


@workflow
async def slow(ctx):
    await ctx.receive("finish")


def at(hour):
    return START.replace(minute=0) + timedelta(hours=hour)


class Scene:
    """One schedule, called "job", on a clock that begins at half past midnight."""

    def __init__(self, open_engine, clock):
        self._open, self.clock = open_engine, clock
        clock.step_wall(START.timestamp() - clock.wall())
        self._begin()

    def restart(self, downtime=0, step=0):
        self.engine.close(0)
        self.clock.advance(downtime)
        self.clock.step_wall(step)
        self._begin()

    def _begin(self):
        self.engine = self._open(quick, slow)
        self.schedules = self.engine.schedules
        self.schedules.list()  # so that it has seen the clock before that moves again

    def hourly(self, call, **plan):
        self.schedules.create("job", call, cron="0 * * * *", **plan)

    def info(self):
        [info] = self.schedules.list()
        return info

    def pass_hours(self, count):
        for _ in range(count):
            self.clock.advance(HOUR)
            self.info()

    def step(self, seconds):
        self.clock.step_wall(seconds)
        self.info()

    def nominals(self, status=None):
        self.info()  # a listing does not show what its own turn starts
        infos = list(self.engine.instances(status, tags={"schedule": "job"}))
        return [datetime.fromisoformat(info.tags["scheduled_for"]) for info in reversed(infos)]

    def hours(self, status=None):
        return [(nominal - at(0)) / timedelta(hours=1) for nominal in self.nominals(status)]

    def finish(self):
        [info] = self.engine.instances("running")
        self.engine.get(info.id).send("finish")


@pytest.fixture
def scene(open_engine, clock):
    return Scene(open_engine, clock)


@pytest.mark.parametrize(
    ("overlap", "running", "outcomes"),
    [
        ("skip", [1], ["started", "skipped", "skipped"]),
        ("queue", [1], ["started", "queued", "queued"]),
        ("allow", [1, 2, 3], ["started"] * 3),
        ("cancel", [3], ["started"] * 3),
    ],
)
def test_overlap_policies_hold_across_a_restart(scene, overlap, running, outcomes):
    scene.hourly(slow(), overlap=overlap)
    scene.pass_hours(2)
    scene.restart()
    scene.pass_hours(1)
    assert scene.hours("running") == running
    assert scene.hours("cancelled") == ([1, 2] if overlap == "cancel" else [])
    assert [firing.outcome for firing in scene.info().recent] == outcomes


def test_queued_firings_start_one_by_one_in_order(scene):
    scene.hourly(slow(), overlap="queue")
    scene.pass_hours(3)
    for hour in (1, 2, 3):
        assert (scene.hours("running"), scene.info().queued) == ([hour], 3 - hour)
        scene.finish()
        scene.restart()
    assert scene.info().running == 0


@pytest.mark.parametrize(
    ("plan", "hours"), [({}, [3]), ({"catch_up": "all"}, [1, 2, 3]), ({"catch_up": "none"}, [])]
)
def test_catch_up_policies_after_downtime(scene, plan, hours):
    scene.hourly(quick(), **plan)
    scene.restart(downtime=3 * HOUR)
    assert scene.hours() == hours
    scene.clock.advance(HOUR / 2)
    assert scene.hours() == [*hours, 4]


def test_catching_up_on_more_than_the_queue_holds_loses_none(scene):
    scene.hourly(quick(), catch_up="all")
    scene.restart(downtime=1100 * HOUR)
    until(lambda: (info := scene.info()).next == at(1101) and not info.running)
    assert scene.hours("completed") == list(range(1, 1101))
    assert [firing.nominal for firing in scene.info().recent] == [at(h) for h in range(1081, 1101)]


def test_a_pause_survives_a_restart_and_is_not_caught_up(scene):
    scene.hourly(quick(), catch_up="all")
    scene.schedules.pause("job")
    scene.restart(downtime=2 * HOUR)
    scene.hourly(quick(), catch_up="all")
    assert (scene.info().paused, scene.info().next) == (True, None)
    scene.schedules.resume("job")
    scene.pass_hours(1)
    assert scene.hours() == [3]


def test_a_trigger_fires_a_paused_schedule_and_respects_overlap(scene):
    scene.hourly(slow())
    scene.schedules.pause("job")
    first = scene.schedules.trigger("job")
    assert scene.engine.get(first.instance_id).info().status == "running"
    assert scene.schedules.trigger("job").outcome == "skipped"
    assert scene.schedules.trigger("job", overlap="allow").outcome == "started"


def test_a_backfill_runs_each_past_time_once(scene):
    scene.hourly(slow())
    assert scene.schedules.backfill("job", at(-2), at(0)) == 2
    scene.restart()
    assert scene.schedules.backfill("job", at(-2), at(50)) == 1
    assert scene.schedules.backfill("job", at(40), at(50)) == 0
    for _ in range(3):
        scene.finish()
    assert scene.hours("completed") == [-2, -1, 0]
    with pytest.raises(Refused, match="shorter span"):
        scene.schedules.backfill("job", at(-2000), at(0))


def test_creating_it_at_every_start_up_keeps_its_rhythm(scene):
    for _ in range(4):
        scene.schedules.create("job", quick("a"), every=timedelta(hours=1))
        scene.restart(downtime=0.6 * HOUR)
    assert scene.hours() == pytest.approx([1.5, 2.5], abs=0.01)


def test_a_different_schedule_needs_replace(scene):
    scene.hourly(quick("a"))
    scene.schedules.create("job", quick(label="a"), cron="@Hourly", tz="utc")
    with pytest.raises(AlreadyExists, match="replace=True"):
        scene.hourly(quick("b"))
    scene.hourly(quick("b"), replace=True)
    scene.pass_hours(1)
    assert scene.engine.get("job@2030-01-01T01:00:00Z").result() == "b"


def test_deleting_it_leaves_its_instances(scene):
    scene.hourly(slow(), overlap="queue")
    scene.pass_hours(2)
    scene.schedules.delete("job")
    scene.finish()
    scene.restart(downtime=HOUR)
    assert scene.schedules.list() == []
    assert [info.status for info in scene.engine.instances()] == ["completed"]
    with pytest.raises(NotFound):
        scene.schedules.trigger("job")


@pytest.mark.parametrize(("day", "length"), [((2030, 3, 31), 23), ((2030, 10, 27), 25)])
@pytest.mark.parametrize("cron", ["30 2 * * *", "0 * * * *"])
def test_daylight_saving_days(scene, day, length, cron):
    zone = ZoneInfo("Europe/Oslo")
    scene.clock.advance(datetime(*day, tzinfo=zone).timestamp() - 900 - scene.clock.wall())
    scene.schedules.create("job", quick(), cron=cron, tz=zone)
    scene.pass_hours(3)
    scene.restart()
    scene.pass_hours(length - 3)
    assert len(scene.nominals()) == (length if cron == "0 * * * *" else 1)


@pytest.mark.parametrize("catch_up", ["latest", "all"])
def test_no_time_fires_twice_when_the_clock_steps_back(scene, catch_up):
    scene.hourly(quick(), catch_up=catch_up)
    scene.pass_hours(12)
    for hour in scene.hours():
        scene.engine.get(f"job@{at(hour):%Y-%m-%dT%H:%M:%SZ}").purge()
    scene.step(-11 * HOUR)
    scene.pass_hours(5)
    scene.restart()
    scene.pass_hours(7)
    assert scene.hours() == [13]


@pytest.mark.parametrize("is_off", [False, True])
def test_a_clock_that_was_years_ahead_does_not_silence_it(scene, is_off):
    scene.hourly(quick())
    scene.pass_hours(1)
    scene.step(5 * YEAR)
    scene.pass_hours(10)
    ahead = scene.hours()[1:]
    for info in list(scene.engine.instances()):
        scene.engine.get(info.id).purge()
    if is_off:
        scene.restart(step=-5 * YEAR)
    else:
        scene.step(-5 * YEAR)
    scene.pass_hours(10)
    assert scene.hours() == list(range(12, 22))
    scene.clock.advance(5 * YEAR - 20 * HOUR)
    scene.pass_hours(11)
    assert scene.hours()[10:] == [ahead[-1] + 1]


def test_a_schedule_made_while_the_clock_was_ahead_follows_the_correction(scene):
    scene.clock.step_wall(5 * YEAR)
    scene.hourly(quick())
    scene.step(-5 * YEAR)
    assert scene.info().next == at(1)


def test_it_waits_out_a_boot_with_the_clock_in_the_past(scene):
    scene.hourly(quick())
    scene.restart(step=-50 * YEAR)
    scene.pass_hours(2)
    assert scene.hours() == []
    scene.step(50 * YEAR)
    assert scene.hours() == [2]


def test_an_idle_engine_fires_by_itself(open_engine):
    fired = []

    @workflow
    async def tick(ctx):
        await ctx.record(lambda: fired.append(ctx.instance_id))

    open_engine(tick).schedules.create("job", tick(), every=0.02)
    until(lambda: len(set(fired)) >= 3)


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"cron": "@daily", "every": 60},
        {"cron": "0 25 * * *"},
        {"cron": "\udcff"},
        {"cron": 5},
        {"cron": "@daily", "tz": "Mars/Olympus"},
        {"every": 0},
        {"every": 60, "overlap": "never"},
        {"every": 60, "catch_up": True},
    ],
    ids=ascii,
)
def test_a_bad_plan_is_refused_at_creation(scene, store, plan):
    with Client(store) as client:
        for schedules in (scene.schedules, client.schedules):
            with pytest.raises(BadValue):
                schedules.create("job", quick(), **plan)
    assert scene.schedules.list() == []


def test_an_unknown_workflow_is_refused_at_creation(scene):
    with pytest.raises(NotFound, match="did you mean 'quick'"):
        scene.hourly(workflow.named("quik")())


def test_a_client_steers_schedules(scene, store):
    with Client(store) as client:
        scene.schedules = schedules = client.schedules
        schedules.create("job", quick("a"), cron="@hourly", tz="europe/oslo", overlap="Queue")
        scene.pass_hours(1)
        assert schedules.backfill("job", at(-1), at(2)) == 2
        assert client.get(schedules.trigger("job").instance_id).result() == "a"
        schedules.pause("job")
        assert schedules.list() == scene.engine.schedules.list()
        schedules.resume("job")
        assert (scene.info().tz, scene.info().next) == ("Europe/Oslo", at(2))
        schedules.delete("job")
        assert schedules.list() == []


def test_an_async_client_steers_schedules(scene, store):
    async def steer():
        async with AsyncClient(store) as client:
            await client.schedules.create("job", quick(), cron="@hourly")
            await client.schedules.pause("job")
            await client.schedules.trigger("job")
            await client.schedules.backfill("job", at(0), at(1))
            await client.schedules.resume("job")
            [info] = await client.schedules.list()
            await client.schedules.delete("job")
            return info

    assert [firing.outcome for firing in asyncio.run(steer()).recent] == ["started"] * 2
