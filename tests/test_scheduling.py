"""The rules of time, on a clock that the tests set."""

from datetime import timedelta

import pytest
from support import START, outcomes

from piggycron import Scheduler, current_run
from piggycron.testing import sandbox


def after(**delta):
    return START + timedelta(**delta)


def redeploy(scheduler, name, **options):
    del scheduler._tasks[name], scheduler.dispatcher.site.specs[name]
    return scheduler.add(lambda: None, name=name, **options) if options else None


def test_an_interval_starts_at_once_and_cron_waits_for_its_slot_in_its_zone(scheduler, box):
    scheduler.add(lambda: None, name="often", every="10h")
    scheduler.add(lambda: None, name="morning", cron="0 7 * * *", timezone="Europe/Berlin")
    assert [(run.task, run.started) for run in box.advance("1d")] == [
        ("often", START),
        ("morning", after(hours=6)),
        ("often", after(hours=10)),
        ("often", after(hours=20)),
    ]


@pytest.mark.parametrize("schedule", [{"every": "5m"}, {"cron": "*/5 * * * *"}])
def test_a_day_of_downtime_gives_one_catch_up_run_and_one_report(
    scheduler, box, problems, schedule
):
    task = scheduler.add(lambda: None, name="task", **schedule)
    box.advance()
    box.now = after(days=1, minutes=1)
    assert task.status().overdue
    assert len(box.advance("3m")) == 1
    assert [problem.kind for problem in problems] == ["overdue"]
    assert not task.status().overdue


def test_a_changed_interval_applies_at_once(scheduler, box):
    scheduler.add(lambda: None, name="task", every="1 week")
    box.advance("30m")
    task = redeploy(scheduler, "task", every="1h")
    assert task.status().next_due == after(hours=1)
    assert [run.started for run in box.advance("1h")] == [after(hours=1)]
    redeploy(scheduler, "task", every="1d")
    assert [run.started for run in box.advance("1d")] == [after(hours=25)]


def test_a_changed_cron_expression_waits_for_its_own_slot(scheduler, box):
    scheduler.add(lambda: None, name="task", cron="0 7 * * *")
    box.advance()
    box.now = after(hours=9)
    redeploy(scheduler, "task", cron="0 8 * * *")
    assert [run.started for run in box.advance("1d")] == [after(days=1, hours=8)]


def test_a_task_that_left_the_code_keeps_its_rows_and_shows_as_an_orphan(scheduler, box):
    scheduler.add(lambda: None, name="task", every="1h")
    box.advance()
    redeploy(scheduler, "task")
    assert box.advance("1d") == []
    [status] = scheduler.status()
    assert (status.state, status.last_outcome, status.healthy) == ("orphan", "ok", True)


def test_a_task_that_lost_its_schedule_stops_recurring(scheduler, box):
    scheduler.add(lambda: None, name="task", every="1h")
    box.advance()
    task = redeploy(scheduler, "task", retries=1)
    assert box.advance("1d") == [] and task.status().waiting_jobs == 0


@pytest.mark.parametrize("schedule", [{"every": "1h"}, {"cron": "@hourly"}])
def test_after_a_clock_a_year_ahead_is_corrected_the_task_runs_within_one_interval(
    scheduler, box, schedule
):
    box.now = after(days=365)
    scheduler.add(lambda: None, name="task", **schedule)
    box.advance("2h")
    box.now = START
    assert len(box.advance("1h")) == 1


def test_a_retry_planned_by_a_wrong_clock_does_not_stall_the_task(scheduler, box):
    box.now = after(days=365)
    task = scheduler.add(lambda: 1 / (box.now < after(days=1)), name="t", every="1h", retries=1)
    scheduler.run_due()
    box.now = START
    box.advance("90m")
    assert outcomes(task) == ["failed", "ok", "ok"]


def test_a_small_step_back_does_not_repeat_a_slot(scheduler, box):
    scheduler.add(lambda: None, name="task", cron="0 7 * * *")
    assert len(box.advance("7h1m")) == 1
    box.now = after(hours=6, minutes=50)
    assert box.advance("12h") == []


def test_a_missed_night_job_is_skipped_and_reported(scheduler, box, problems):
    task = scheduler.add(lambda: None, name="night", cron="0 3 * * *", expires="2h")
    box.advance()
    box.now = after(hours=12)
    box.advance("1d")
    assert outcomes(task) == ["expired", "ok"]
    assert "expired" in [problem.kind for problem in problems]


def test_expiry_counts_from_the_latest_missed_slot(scheduler, box):
    scheduler.add(lambda: None, name="night", cron="0 3 * * *", expires="2h")
    box.advance()
    box.now = after(days=3, hours=4)
    assert [(run.outcome, run.due_at) for run in box.advance()] == [("ok", after(days=3, hours=3))]


def test_retries_back_off_and_then_the_schedule_goes_on(scheduler, box):
    task = scheduler.add(lambda: 1 / 0, name="task", every="1h", retries=3, retry_delay="1m")
    for _ in range(5):
        box.now = task.status().next_due
        scheduler.run_due()
    assert [(run.attempt, run.started) for run in reversed(task.history())] == [
        (1, START),
        (2, after(minutes=1)),
        (3, after(minutes=3)),
        (4, after(minutes=7)),
        (1, after(minutes=60)),
    ]


@pytest.mark.parametrize(("failing", "alerts"), [((1, 1), 1), ((1, 0), 3)])
def test_a_task_that_fails_every_minute_does_not_alert_every_minute(
    scheduler, box, problems, caplog, failing, alerts
):
    scheduler.add(lambda: 1 / (1 - failing[box.now.minute % 2]), name="task", every="1m")
    for minute in range(361):
        assert minute < 360 or len(problems) == alerts
        box.now = after(minutes=minute)
        scheduler.run_due()
    assert len(problems) == alerts + 1  # the reminder, six hours on
    assert caplog.text.count("task 'task' failed") > 180


def test_history_stays_bounded_over_years(scheduler, box):
    task = scheduler.add(lambda: None, name="task", every="2d")
    assert len(box.advance("730d")) == 366
    assert len(task.history(limit=10_000)) == 100


def test_a_run_knows_its_slot_and_the_last_success(scheduler, box):
    seen = []
    scheduler.add(lambda: seen.append(vars(current_run()).copy()), name="task", every="1h")
    box.advance("1h")
    assert [(run["due_at"], run["last_success"], run["key"]) for run in seen] == [
        (START, None, None),
        (after(hours=1), START, None),
    ]


def test_the_sandbox_raises_task_errors_and_never_touches_the_real_store(tmp_path):
    scheduler = Scheduler(tmp_path / "real", import_name="nowhere")
    task = scheduler.add(lambda: 1 / 0, name="task", process=True)
    with sandbox(scheduler) as box:
        task.schedule(after="3d")
        scheduler.poke()
        assert box.advance("2d") == []
        with pytest.raises(ZeroDivisionError):
            box.advance("2d")
        assert outcomes(task) == ["failed"]
    assert task.history() == [] and not (tmp_path / "real").exists()


def test_the_sandbox_refuses_to_spin_for_ever(scheduler, box, monkeypatch):
    monkeypatch.setattr("piggycron.testing._MOST_RUNS_AT_ONE_INSTANT", 10)
    task = scheduler.add(lambda: task.schedule(), name="task")
    task.schedule()
    with pytest.raises(RuntimeError, match="no delay"):
        box.advance("1s")
