import random
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz

from piggycron._model.schedules import Every, make_rule

ZONES = [
    "Europe/Berlin",
    "America/New_York",
    "Australia/Lord_Howe",
    "America/Santiago",
    "America/Havana",
    "Africa/Casablanca",
    "Antarctica/Troll",
    "Asia/Kathmandu",
]
NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


def Cron(expression, zone):
    return make_rule(None, expression, zone, UTC)


def slots(expression, zone, after, count):
    cron, now = Cron(expression, ZoneInfo(zone)), datetime.fromisoformat(after).timestamp()
    times = [now := cron.first(now) for _ in range(count)]
    return [f"{datetime.fromtimestamp(time, ZoneInfo(zone)):%d %H:%M%z}" for time in times]


def offset_changes(zone):
    hours = [NEW_YEAR + 3600 * hour for hour in range(365 * 24)]
    offsets = [datetime.fromtimestamp(hour, zone).utcoffset() for hour in hours]
    return [hours[at] for at in range(1, len(hours)) if offsets[at] != offsets[at - 1]]


def test_steady_traffic_gives_no_drift_and_a_late_run_is_not_followed_at_once():
    rng, every = random.Random(3), Every(600)
    slot = 0
    for beat in range(1, 1000):
        slot = every.next(slot, slot + rng.uniform(0, 59))
        assert slot == beat * 600
    for _ in range(1000):
        started = rng.uniform(0, 100_000)
        assert 540 <= round(every.next(0, started) - started, 6) <= 600


def test_a_ping_with_the_tasks_own_period_misses_no_beat():
    rng, every, slot = random.Random(4), Every(300), 0
    for beat in range(1000):
        ping = 10 + beat * 300 + rng.uniform(-10, 10)
        assert slot <= ping
        slot = every.next(slot, ping)


def test_a_skipped_time_runs_right_after_the_gap():
    found = slots("30 2 * * *", "Europe/Berlin", "2026-03-28T12:00Z", 2)
    assert found == ["29 03:00+0200", "30 02:30+0200"]


def test_a_repeated_time_runs_once_even_when_asked_from_inside_the_repeat():
    found = slots("30 2 * * *", "Europe/Berlin", "2026-10-24T12:00Z", 2)
    assert found == ["25 02:30+0200", "26 02:30+0100"]
    assert slots("30 2 * * *", "Europe/Berlin", "2026-10-25T01:10Z", 1) == ["26 02:30+0100"]


@pytest.mark.parametrize("zone", [*map(ZoneInfo, ZONES)], ids=ZONES)
def test_a_daily_task_runs_once_per_local_day_through_every_change_of_offset(zone):
    rng = random.Random(str(zone))
    for hour in (0, 1, 2, 3, 23, rng.randrange(24)):
        cron, now, days = Cron(f"{rng.randrange(60)} {hour} * * *", zone), NEW_YEAR, Counter()
        for _ in range(365):
            now = cron.first(now + rng.choice((0, rng.uniform(0, 7200))))
            days[datetime.fromtimestamp(now, zone).toordinal()] += 1
        assert len(days) == max(days) - min(days) + 1 == 365


@pytest.mark.parametrize("zone", [*map(ZoneInfo, ZONES[:-1])], ids=ZONES[:-1])
def test_wildcards_agree_with_a_minute_by_minute_search_across_changes_of_offset(zone):
    rng = random.Random(str(zone))
    cases = {
        "*/20 * * * *": lambda local: local.minute % 20 == 0,
        "45 */2 * * *": lambda local: local.minute == 45 and local.hour % 2 == 0,
        "*/15 2-3 * * *": lambda local: local.minute % 15 == 0 and local.hour in (2, 3),
    }
    assert offset_changes(zone)
    for change in offset_changes(zone):
        for expression, matches in cases.items():
            for _ in range(15):
                now = change + rng.uniform(-4, 2) * 3600
                minute = now // 60 * 60 + 60
                while not matches(datetime.fromtimestamp(minute, zone)):
                    minute += 60
                assert Cron(expression, zone).first(now) == minute


def test_the_next_slot_is_always_later_and_the_latest_is_the_last_that_has_come():
    rng = random.Random(5)
    fields = [("*", "7", "*/7", "5-9"), ("*", "2", "1,2,3"), ("*", "1", "L"), ("*",), ("*", "sun")]
    for _ in range(400):
        cron = Cron(" ".join(map(rng.choice, fields)), ZoneInfo(rng.choice(ZONES)))
        now = NEW_YEAR + rng.uniform(0, 4e7)
        slot = cron.first(now)
        assert now < slot < cron.first(slot)
        later = slot + rng.uniform(0, 10 ** rng.randrange(8))
        latest = cron.latest(slot, later)
        assert slot <= latest <= later < cron.first(latest)
        assert cron.first(latest - 1) == latest


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("@Daily", "0 0 * * *"),
        ("  0\t7  * JAN Mon ", "0 7 * 1 1"),
        ("0 7 * * sat-sun", "0 7 * * 6,0"),
        ("0 7 * * Monday-Friday", "0 7 * * 1-5"),
        ("0 7 * * sun-sun", "0 7 * * 0"),
        ("*/60 * * * *", "@hourly"),
        ("0 9 ? * MON", "0 9 * * 1"),
        ("0 9 1 * ?", "0 9 1 * *"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("50-10/10 22-3/2 * * *", "0,10,50 0,2,22 * * *"),
        ("0 9 * * fri-mon", "0 9 * * 0,1,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 30-1 nov-feb *", "0 9 1,30,31 1,2,11,12 *"),
    ],
)
def test_what_crontabs_hold_is_accepted(written, plain):
    start = "2026-01-01T00:00Z"
    assert slots(written, "UTC", start, 12) == slots(plain, "UTC", start, 12)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("61 * * * *", "minute field '61'"),
        ("*/90 * * * *", "minute field.*every="),
        ("0 22-25 * * *", "hour field"),
        ("0 0 30 2 *", "day-of-month field"),
        ("0 0 * * funday", "day-of-week field"),
        ("0 0 7 * * *", r"5 fields.*write '0 7 \* \* \*'"),
        ("0 3 * * * root", "Leave out the user or the command"),
        ("H 7 * * *", "write a number"),
        ("@every 1h", "write every='1h'"),
        ("@reboot", "@hourly"),
        (5, "must be text"),
    ],
)
def test_a_bad_expression_is_refused_with_the_task_and_the_field(scheduler, expression, cause):
    with pytest.raises(ValueError, match=f"task 'digest': cron=.*{cause}"):
        scheduler.add(print, name="digest", cron=expression)


def test_any_expression_is_refused_clearly_or_has_a_next_slot():
    rng, accepted = random.Random(6), 0
    atoms = [
        "*",
        "*",
        "*",
        "1",
        "L",
        "LW",
        "5L",
        "1#2",
        "*/2",
        "1-",
        "31",
        "mon",
        "2/3",
        "L/2",
        "1,L",
    ]
    for _ in range(1500):
        try:
            cron = Cron(" ".join(rng.choices(atoms, k=5)), UTC)
        except ValueError as error:
            assert str(error).startswith("cron=")
        else:
            accepted += 1
            assert cron.first(NEW_YEAR) > NEW_YEAR and str(cron)
    assert accepted > 50


@pytest.mark.parametrize(
    ("options", "july_hour"),
    [
        ({"cron": "CRON_TZ=Asia/Tokyo 0 8 * * *"}, 23),
        ({"timezone": "europe/berlin"}, 6),
        ({"timezone": " America/New York"}, 12),
        ({"timezone": tz.gettz("Europe/Berlin")}, 6),
        ({"timezone": tz.gettz("America/Argentina/Salta")}, 11),
        ({"timezone": tz.tzoffset("IST", 19800 + 1800)}, 2),
        ({"timezone": tz.UTC}, 8),
        ({"timezone": timezone(timedelta(hours=8))}, 0),
        ({"timezone": "-05:00"}, 13),
        ({"timezone": timezone(timedelta(hours=1), "CET")}, 7),
    ],
    ids=range(10),
)
def test_zones_work_as_people_give_them_also_once_stored(scheduler, box, options, july_hour):
    box.now = datetime(2030, 7, 1, tzinfo=UTC)
    scheduler.add(lambda: None, name="task").schedule(key="k", **{"cron": "0 8 * * *", **options})
    assert [run.started.hour for run in box.advance("2d")] == [july_hour] * 2


@pytest.mark.parametrize("zone", ["GMT+8", "UTC+8", "CEST", "IST", "JST", "PST", "Asia/Beijing"])
def test_an_unknown_zone_gets_no_hint_at_one_that_is_hours_off(scheduler, zone):
    with pytest.raises(ValueError, match="not a zone name") as refusal:
        scheduler.add(print, cron="@daily", timezone=zone)
    assert "Did you mean" not in str(refusal.value)


def test_two_different_zones_for_one_expression_are_refused(scheduler):
    with pytest.raises(ValueError, match="different zones"):
        scheduler.add(print, cron="TZ=Asia/Tokyo 0 8 * * *", timezone="UTC")
