from datetime import UTC, datetime
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest

from durable_actors import BadValue
from durable_actors.model.timetable import Timetable

NOW = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
SPRING, AUTUMN = (2030, 3, 31), (2030, 10, 27)


def cron(text, zone="UTC"):
    return Timetable(text, None, zone).checked(NOW)


def on_day(text, day):
    zone = ZoneInfo("Europe/Oslo")
    times = cron(text, zone.key).after(datetime(*day, tzinfo=zone).timestamp() - 1, 0)
    moments = (datetime.fromtimestamp(time, zone) for time in times)
    return [f"{m:%H:%M%z}" for m in takewhile(lambda m: m.day == day[2], moments)]


def test_a_fixed_hour_fires_once_on_both_daylight_saving_days():
    assert on_day("30 2 * * *", SPRING) == ["03:00+0200"]
    assert on_day("30 2 * * *", AUTUMN) == ["02:30+0200"]


def test_an_hourly_job_fires_every_real_hour():
    assert len(set(on_day("0 * * * *", SPRING))) == 23
    assert len(set(on_day("@hourly", AUTUMN))) == 25


@pytest.mark.parametrize("text", ["30 2 * * *", "0,20,40 1-3 * * *", "15 * * * *", "*/20 0 * * 0"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Oslo", SPRING),
        ("Europe/Oslo", AUTUMN),
        ("America/Santiago", (2030, 9, 8)),  # it has no midnight
        ("Australia/Lord_Howe", (2030, 4, 7)),  # it shifts by half an hour
    ],
)
def test_the_times_do_not_depend_on_when_one_asks(text, zone, day):
    timetable = cron(text, zone)
    midnight = datetime(*day, tzinfo=ZoneInfo(zone)).timestamp()
    since = midnight - 8 * 86400
    times = list(islice(timetable.after(since, 0), 300))
    assert times == sorted(set(times))
    for now in range(int(midnight) - 3600, int(midnight) + 6 * 3600, 300):
        assert next(timetable.after(now, 0)) == min(t for t in times if t > now)
        assert timetable.latest(since, now, 0) == max(t for t in times if t <= now)


def test_an_interval_counts_from_its_anchor_without_drifting():
    timetable = Timetable(None, 0.1, "UTC")
    time = NOW
    for _ in range(1000):
        time = next(timetable.after(time, NOW))
        assert timetable.latest(NOW, time, NOW) == time
    assert time == NOW + 100


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("  0\t9 * *  MON-FRI\n", "0 9 * * mon-fri"),
        ("0 9 * * Monday-Friday", "0 9 * * mon-fri"),
        ("0 9 ? January,Sept Sat-Sun", "0 9 * jan,sep sat-7"),
        ("@Daily", "0 0 * * *"),
        ("00 09 L * *", "00 09 l * *"),
    ],
)
def test_cron_is_read_as_people_type_it(typed, plain):
    assert cron(typed).cron == plain


@pytest.mark.parametrize(
    ("typed", "plain", "hour"),
    [
        ("utc", "UTC", 12),
        (" america/new york ", "America/New_York", 17),
        ("UTC+2", "UTC+02:00", 10),
        ("gmt -3", "UTC-03:00", 15),
        ("+0530", "UTC+05:30", 6.5),
        ("+00:00", "UTC", 12),
    ],
)
def test_a_zone_is_read_as_people_type_it(typed, plain, hour):
    timetable = cron("0 12 * * *", typed)
    assert timetable.zone == plain
    assert next(timetable.after(NOW, 0)) == NOW + hour * 3600


@pytest.mark.parametrize(
    "text",
    [
        "",
        "daily",
        "61 * * * *",
        "0 0 30 2 *",
        "0 30 2 * * *",
        "0 0 */31 2 5L",
        "9" * 5000 + " * * * *",
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_cron_expression_is_refused(text):
    with pytest.raises(BadValue, match="cron expression"):
        cron(text)


@pytest.mark.parametrize(
    ("zone", "hint"),
    [("Oslo", "mean 'Europe/Oslo'"), ("Europe/Pariss", "mean 'Europe/Paris'"), ("+25", "such as")],
)
def test_a_bad_zone_is_refused_with_a_hint(zone, hint):
    with pytest.raises(BadValue, match=hint):
        cron("@daily", zone)
