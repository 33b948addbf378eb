"""Stored schedules, rates, retry control, batches, parallel jobs and results."""

import os
import random
import threading
import time
import tracemalloc
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from unittest.mock import Mock
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from support import (
    START,
    health,
    kill,
    lines,
    outcomes,
    poke,
    run_until_killed,
    running_python,
    settle,
    wait_for,
)

from piggycron import Scheduler, current_run


def hours(count):
    return START + timedelta(hours=count)


def live(clock, scheduler, until):
    """Look at each time at which something is due."""
    while True:
        scheduler.run_due()
        due = min(
            (status.next_due for status in scheduler.status() if status.next_due), default=None
        )
        if due is None or due > until:
            return
        clock.now = max(due, clock.now)


# Stored schedules


def test_each_customer_has_a_schedule_in_their_own_zone(deploy, clock):
    scheduler, seen = deploy(timezone="Europe/Berlin"), []
    report = scheduler.add(lambda who: seen.append((who, clock.now, current_run().key)), name="r")
    report.schedule(key="c7", cron="0 8 * * *", timezone="Asia/Tokyo", kwargs={"who": 7})
    report.schedule(key="c8", cron="0 8 * * *", kwargs={"who": 8})
    report.schedule(key="c9", every="20h", kwargs={"who": 9})
    live(clock, scheduler, hours(24))
    assert seen == [
        (9, START, "c9"),
        (8, hours(7), "c8"),
        (9, hours(20), "c9"),
        (7, hours(23), "c7"),
    ]
    assert [(s.key, s.next_due, s.kwargs) for s in report.schedules(limit=1)] == [
        ("c8", hours(31), {"who": 8})
    ]


def test_the_same_key_replaces_a_schedule_and_cancel_removes_it(deploy, clock):
    scheduler, seen = deploy(), []
    task = scheduler.add(lambda n: seen.append((n, clock.now)), name="task")
    task.schedule(key="k", after="1h", kwargs={"n": 0})
    task.schedule(key="k", cron="0 2 * * *", kwargs={"n": 1})
    clock.now = hours(3)
    task.schedule(key="k", cron="0 2 * * *", kwargs={"n": 2})  # saved again: its slot is kept
    scheduler.run_due()
    task.schedule(key="k", cron="0 5 * * *", kwargs={"n": 3})
    live(clock, scheduler, hours(6))
    assert task.cancel("k")
    assert not task.cancel("k")
    live(clock, scheduler, hours(100))
    assert seen == [(2, hours(3)), (3, hours(5))]
    assert task.schedules() == []


@pytest.mark.parametrize("old", [{"cron": "0 2 * * *"}, {"every": "2h"}])
@pytest.mark.parametrize("new", [{"cron": "0 9 * * *"}, {"every": "6h"}])
def test_a_slot_that_is_due_outlives_a_change_of_its_stored_schedule(deploy, clock, old, new):
    scheduler, seen = deploy(), []
    task = scheduler.add(lambda n: seen.append((n, clock.now)), name="task")
    task.schedule(key="k", kwargs={"n": 0}, **old)
    scheduler.run_due()
    seen.clear()
    clock.now = hours(3)
    task.schedule(key="k", kwargs={"n": 1}, **new)
    scheduler.run_due()
    clock.now = hours(9)
    scheduler.run_due()
    assert seen == [(1, hours(3)), (1, hours(9))]


def test_a_failed_slot_is_unhealthy_and_does_not_end_its_schedule(deploy, clock):
    scheduler, successes = deploy(), []

    @scheduler.task
    def report():
        assert (current_run().key, clock.now) != ("a", hours(1))
        successes.append((current_run().key, current_run().last_success))

    report.schedule_many([{"key": key, "every": "1h"} for key in "ab"])
    live(clock, scheduler, hours(1))
    assert (report.job("a").state, health(scheduler)) == ("failed", 503)
    live(clock, scheduler, hours(2))
    assert (report.job("a").state, health(scheduler)) == ("done", 200)
    assert sorted(successes[-2:]) == [("a", START), ("b", hours(1))]


def test_a_stored_schedules_missed_slots_become_one_and_may_expire(deploy, clock):
    scheduler = deploy()
    task = scheduler.add(lambda: None, name="task", expires="2h")
    task.schedule_many(
        [{"key": "night", "cron": "0 3 * * *"}, {"key": "noon", "cron": "0 12 * * *"}]
    )
    clock.now = hours(72 + 13)
    assert {(run.key, run.outcome, run.due_at) for run in scheduler.run_due()} == {
        ("night", "expired", hours(75)),
        ("noon", "ok", hours(84)),
    }


def test_thousands_of_schedules_that_are_due_together_all_run_from_one_request(scheduler):
    seen = []
    task = scheduler.add(lambda: seen.append(current_run().key), name="task", concurrency=8)
    task.schedule_many({"key": str(number), "every": "1d"} for number in range(2500))
    poke(scheduler)
    assert Counter(seen) == Counter(map(str, range(2500)))


@pytest.mark.parametrize("work", [{"cron": "@yearly"}, {"after": "1d"}])
def test_a_look_and_a_status_take_the_same_steps_with_10_or_10000(tmp_path, work):
    steps = Counter()
    for count in (10, 10_000):
        scheduler = Scheduler(tmp_path / str(count))
        task = scheduler.add(print)
        task.schedule_many({"key": str(number), **work} for number in range(count))
        scheduler.run_due()
        database = scheduler.dispatcher.site.store.connection._db
        database.set_progress_handler(lambda count=count: steps.update([count]), 1)
        scheduler.run_due()
        scheduler.status()
    assert 0 < steps[10_000] <= 1.1 * steps[10]


# Rates


def assert_within_rate(times, limit, window):
    times = sorted(times)
    assert all(
        later - earlier >= window for earlier, later in zip(times, times[limit:], strict=False)
    )


def test_a_tasks_rate_holds_across_workers_and_a_quiet_night(deploy, clock, problems):
    starts, workers = [], [deploy(), deploy()]
    for worker in workers:
        task = worker.add(lambda: starts.append(clock.now), name="mail", rate="20/hour")
    task.schedule_many([{}] * 70)
    workers[0].run_due()
    clock.move(minutes=59)
    assert workers[1].run_due() == []
    status = task.status()
    assert (status.waiting_for, status.next_due, status.healthy) == ("rate", hours(1), True)
    assert problems == []
    clock.now = hours(9)
    live(clock, workers[1], hours(24))
    assert Counter(starts) == {START: 20, hours(9): 20, hours(10): 20, hours(11): 10}


def test_an_items_rate_is_shared_by_the_tasks_jobs_and_uses_no_retry(deploy, clock, problems):
    scheduler, sent = deploy(), []

    def send(address):
        sent.append((current_run().key, address, clock.now))
        clock.move(seconds=10)

    work = lambda: current_run().each(range(25), send, in_doubt="skip", rate="20/hour")  # noqa: E731
    task = scheduler.add(work, name="newsletter", expires="1h", timeout="30 min")
    task.schedule_many([{"key": "a"}, {"key": "b"}])
    scheduler.run_due()
    clock.move(minutes=50)
    status = task.status()
    assert (status.waiting_for, status.progress, status.healthy) == ("rate", "20 of 25 items", True)
    live(clock, scheduler, hours(9))
    assert len({entry[:2] for entry in sent}) == len(sent) == 50
    assert_within_rate([at for *_, at in sent], 20, timedelta(hours=1))
    assert {run.attempt for run in task.history()} == {1}
    assert len(task.history()) < 12
    assert problems == []


PACED = """
    import os, sys, time
    from piggycron import Scheduler, current_run
    scheduler = Scheduler(sys.argv[1])
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    note = lambda kind: os.write(log, f"{kind} {time.time()}\\n".encode())
    scheduler.add(lambda: note("job"), name="jobs", rate="5/300ms", concurrency=3)
    send = lambda n: note("item")
    work = lambda: current_run().each(range(10), send, in_doubt="skip", rate="5/300ms")
    scheduler.add(work, name="items", concurrency=3)
    scheduler.start()
    time.sleep(100)
"""


def test_rates_hold_in_real_time_across_processes(site, store, tmp_path):
    site.add(print, name="jobs").schedule_many([{}] * 30)
    site.add(print, name="items").schedule_many([{}] * 3)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(running_python(PACED, store, tmp_path / "log"))
        wait_for(lambda: len(lines(tmp_path / "log")) == 60, 90)
    for kind in ("job", "item"):
        times = [float(line.split()[1]) for line in lines(tmp_path / "log") if kind in line]
        assert_within_rate(times, 5, 0.3)


def test_a_start_that_was_killed_still_counts(deploy):
    scheduler = deploy()
    scheduler.add(kill, rate="1/hour").schedule_many([{}, {}])
    run_until_killed(scheduler)
    assert scheduler.run_due() == []


# Retry control


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionError, 3), (ValueError, 1)])
@pytest.mark.parametrize("in_item", [False, True])
def test_only_the_named_errors_are_retried(scheduler, box, error, attempts, in_item):
    def fail(*item):
        raise error

    work = (lambda: current_run().each([1], fail, in_doubt="skip")) if in_item else fail
    task = scheduler.add(work, name="task", retries=2, retry_on=(OSError,))
    task.schedule(key="k")
    for hour in range(4):
        box.now = hours(hour)
        scheduler.run_due()
    assert outcomes(task) == ["failed"] * attempts
    assert task.job("k").state == "failed"


@pytest.mark.parametrize("in_doubt", ["skip", "repeat"])
@pytest.mark.parametrize("swallow", [False, True])
def test_a_deferred_item_is_neither_done_nor_in_doubt(deploy, clock, problems, in_doubt, swallow):
    scheduler, sent = deploy(), []

    def send(item):
        if item == 1 and clock.now == START:
            with suppress(BaseException if swallow else Exception):
                current_run().defer("1h")
        else:
            sent.append((item, clock.now))

    task = scheduler.add(lambda: current_run().each(range(3), send, in_doubt=in_doubt), name="t")
    task.schedule()
    live(clock, scheduler, hours(2))
    assert sent == [(0, START), (1, hours(1)), (2, hours(1))]
    assert [(run.outcome, run.attempt) for run in task.history()] == [("ok", 1), ("deferred", 1)]
    assert problems == []


# Batches


def test_a_batch_is_stored_whole_and_a_repeated_key_counts_once(site):
    task = site.add(lambda n: n, name="task")
    task.schedule(key="k", kwargs={"n": -1})
    keys = task.schedule_many(
        {"kwargs": {"n": n}, "key": None if n > 1 else "k"} for n in range(2000)
    )
    assert keys[:2] == ["k", "k"]
    assert task.status().waiting_jobs == len(set(keys)) == 1999
    assert [job.kwargs["n"] for job in task.jobs(limit=3)] == [1, 2, 3]
    assert task.schedule_many([]) == []


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"kwargs": {"m": 1}}, "do not fit"),
        ({"n": 1}, "unknown argument 'n'.*kwargs"),
        ({"kwargs": {"n": 1}, "priority": "high"}, "priority='high'"),
        ({"kwargs": {"n": 1}, "cron": "@daily"}, "needs a key"),
        ({"kwargs": {"n": 1}, "key": "k", "cron": "@daily", "after": "1h"}, "for one job"),
        ({"kwargs": {"n": 1}, "key": "k", "cron": "0 25 * * *"}, "hour field '25'"),
        ({"kwargs": {"n": 1}, "timezone": "Asia/Tokyo"}, "goes with cron"),
        (17, "17 must be a dict"),
    ],
)
def test_one_bad_job_is_named_and_none_of_its_batch_is_stored(scheduler, job, cause):
    task = scheduler.add(lambda n: n, name="mail")
    with pytest.raises((TypeError, ValueError), match=rf"task 'mail': jobs\[1\]: .*{cause}"):
        task.schedule_many([{"kwargs": {"n": 0}}, job])
    assert task.jobs() == []


def test_a_batchs_memory_grows_no_faster_than_the_batch(scheduler):
    task, peaks = scheduler.add(lambda n: n, name="task"), []
    for count in (1, 10_000, 40_000):
        tracemalloc.start()
        task.schedule_many({"kwargs": {"n": n}} for n in range(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 5 * peaks[1]


# Parallel jobs


@pytest.mark.parametrize("how", [poke, Scheduler.run_due])
def test_n_jobs_run_at_once_and_no_more(site, how):
    together, active, peaks = threading.Barrier(6), [], []

    def work():
        active.append(1)
        together.wait(30)
        peaks.append(len(active))
        together.wait(30)
        active.pop()

    task = site.add(work, concurrency=6)
    task.schedule_many([{}] * 18)
    how(site)
    assert outcomes(task) == ["ok"] * 18
    assert max(peaks) == 6


def test_the_limit_holds_site_wide_and_no_key_or_schedule_overlaps_itself(deploy, clock):
    release, started = threading.Event(), []
    workers = [deploy(), deploy()]
    for worker in workers:
        work = lambda: started.append(current_run().key) or release.wait(60)  # noqa: E731
        task = worker.add(work, name="task", every="1h", concurrency=4)
    task.schedule_many([{"key": "job"}, {"key": "stored", "every": "1h"}])
    workers[0].poke()
    wait_for(lambda: len(started) == 3)
    task.schedule(key="job")
    task.run_now()
    clock.move(minutes=61)
    assert workers[1].run_due() == []
    task.schedule_many([{"key": "fourth"}, {"key": "fifth"}])
    workers[1].poke()
    wait_for(lambda: len(started) == 4)
    assert workers[0].run_due() == []
    assert task.status().running_jobs == 4
    release.set()
    wait_for(lambda: started.count("job") == 2 and "fifth" in started)


PARALLEL = """
    import os, sys, time
    from piggycron import Scheduler, current_run
    scheduler = Scheduler(sys.argv[1])
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    work = lambda: os.write(log, f"{current_run().key}\\n".encode()) and time.sleep(0.01)
    scheduler.add(work, name="task", concurrency=5)
    scheduler.start()
    time.sleep(100)
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIGGYCRON_TEST_LIVES", 100)) // 25))
def test_jobs_that_block_among_instant_ones_still_run_side_by_side_and_once(scheduler, seed):
    rng, ran, together = random.Random(seed), [], threading.Barrier(4)
    kinds = []
    for _ in range(8):
        kinds += rng.choices(["instant", "nap", "fail"], [200, 1, 1], k=rng.randrange(200))
        kinds += ["meet"] * 4

    @scheduler.task(concurrency=4)
    def task(number, kind):
        assert current_run().key == str(number)
        ran.append(number)
        assert kind != "fail"
        if kind != "instant":
            together.wait(30) if kind == "meet" else time.sleep(0.003)

    jobs = enumerate(kinds)
    task.schedule_many({"key": str(n), "kwargs": {"number": n, "kind": k}} for n, k in jobs)
    scheduler.poke()
    wait_for(lambda: len(ran) == len(kinds))
    settle(scheduler)
    assert sorted(ran) == list(range(len(kinds)))
    assert (task.status().failed_jobs, task.status().running) == (kinds.count("fail"), False)


def test_under_run_due_one_long_job_does_not_stop_the_other_lanes(scheduler, monkeypatch):
    monkeypatch.setattr("piggycron._worker.worker._TURN_SECONDS", 0.01)
    last_has_run = threading.Event()

    @scheduler.task(concurrency=2)
    def task(number):
        assert number or last_has_run.wait(30)
        time.sleep(0.005)
        if number == 10:
            last_has_run.set()

    task.schedule_many({"kwargs": {"number": number}} for number in range(11))
    assert [run.outcome for run in scheduler.run_due()] == ["ok"] * 11


def test_callers_that_share_commits_each_get_their_own_runs(tmp_path):
    scheduler, ran = Scheduler(tmp_path, max_threads=1), defaultdict(set)
    work = lambda: ran[threading.current_thread()].add(current_run().key)  # noqa: E731
    scheduler.add(work, name="task", concurrency=2).schedule_many([{}] * 400)

    def run_due(_):
        returned = {run.key for run in scheduler.run_due()}
        return returned == ran.pop(threading.current_thread(), set())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_due, range(2))) == [True, True]


def test_ctrl_c_between_a_claim_and_its_call_costs_no_job(scheduler, monkeypatch):
    task = scheduler.add(lambda: None, name="task")
    task.schedule(key="k")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("piggycron._worker.worker.Control", Mock(side_effect=KeyboardInterrupt))
        scheduler.run_due()
    assert task.job("k").state == "waiting"
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]


def test_parallel_jobs_run_once_or_are_kept_as_failed_through_kills(site, store, tmp_path):
    task, log = site.add(print, name="task"), tmp_path / "log"
    keys = task.schedule_many([{}] * 400)
    for target in (50, 120, 200, None):
        with running_python(PARALLEL, store, log) as one, running_python(PARALLEL, store, log):
            if target is None:
                wait_for(lambda: not (task.status().waiting_jobs or task.status().running))
            else:
                wait_for(lambda target=target: len(lines(log)) >= target)
            one.kill()
    assert max(Counter(lines(log)).values()) == 1
    assert all(task.job(key).state == "failed" for key in set(keys) - set(lines(log)))


def test_priority_orders_the_jobs_that_are_due(deploy, clock):
    scheduler = deploy()
    task = scheduler.add(lambda: None, name="task")
    task.schedule(key="low", priority=-1, after="-1h")
    task.schedule(key="plain")
    task.schedule(key="later", priority=9, after="1h")
    task.schedule(key="stored", priority=2, every="1d")
    task.schedule(key="high", priority=5)
    assert [run.key for run in scheduler.run_due()] == ["high", "stored", "plain", "low"]


# Results


def test_a_view_can_poll_a_job_from_start_to_end(deploy):
    scheduler, seen = deploy(), []
    polled = deploy().add(print, name="export")

    def poll(*item):
        job = polled.job("k")
        seen.append((job.state, job.progress, job.result))

    @scheduler.task
    def export():
        current_run().each([1, 2], poll, in_doubt="repeat")
        return {"rows": 2}

    assert polled.job("k") is None
    export.schedule(key="k")
    poll()
    scheduler.run_due()
    poll()
    assert seen == [
        ("waiting", None, None),
        ("running", None, None),
        ("running", "1 of 2 items", None),
        ("done", "2 of 2 items", {"rows": 2}),
    ]


def test_a_killed_job_does_not_show_as_running(deploy):
    scheduler = deploy()
    task = scheduler.add(kill)
    task.schedule(key="k")
    run_until_killed(scheduler)
    assert task.job("k").state == "failed"
    assert "killed" in task.job("k").error


def test_ended_jobs_are_pruned_by_age_and_count_and_failed_ones_stay(deploy, clock, monkeypatch):
    monkeypatch.setattr("piggycron._worker.tidy.KEPT_JOBS", 600)
    scheduler = deploy()
    task = scheduler.add(lambda n: 1 / n, name="task")
    failed, *keys = task.schedule_many({"kwargs": {"n": n}} for n in range(1101))
    for key in keys:
        clock.move(seconds=1)
        task.cancel(key)
    scheduler.run_due()
    assert (task.job(keys[499]), task.job(keys[500]).state) == (None, "cancelled")
    clock.move(days=7, hours=2)
    scheduler.run_due()
    assert (task.job(keys[-1]), task.job(failed).state) == (None, "failed")


def test_large_results_and_arguments_are_kept_up_to_a_size(deploy, clock, monkeypatch):
    monkeypatch.setattr("piggycron._worker.tidy.KEPT_RESULT_BYTES", 650_000)
    monkeypatch.setattr("piggycron._worker.tidy.KEPT_ARGUMENT_BYTES", 250_000)
    scheduler = deploy()
    task = scheduler.add(lambda text: text, name="task")
    sizes = [1, *[100_000] * 9, 1]
    keys = task.schedule_many({"kwargs": {"text": "x" * size}} for size in sizes)
    scheduler.run_due()
    jobs = [task.job(key) for key in keys]
    assert jobs[:4] == [None] * 4
    assert [len(job.result) for job in jobs[4:]] == sizes[4:]
    assert [bool(job.kwargs) for job in jobs[4:]] == [False] * 4 + [True] * 3


def test_pruning_takes_no_memory_for_each_ended_job(scheduler, monkeypatch):
    monkeypatch.setattr("piggycron._worker.tidy.KEPT_JOBS", 100)
    task = scheduler.add(bool)
    keys = task.schedule_many([{}] * 50_000)
    with scheduler.dispatcher.site.store.write() as db:
        db.execute("UPDATE piggycron_v2_jobs SET state = 'done', ended_at = ?", (db.now,))
        db.execute("UPDATE piggycron_v2_tasks SET waiting_jobs = 0, untidy = 50000000")
    tracemalloc.start()
    try:
        scheduler.run_due()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (task.job(keys[-101]), task.job(keys[-100]).state) == (None, "done")
    assert peak < 5_000_000


def test_dates_uuids_and_decimals_come_back_as_they_went_in(site):
    second_pass = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    given = {
        "moments": [second_pass, datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC)],
        "nested": {"day": date(2030, 1, 2), "id": UUID(int=7), "price": Decimal("1.10")},
        "lookalike": ["typed ", {"datetime": "2030-01-01"}],
    }
    task = site.add(lambda **kwargs: current_run().step("echo", dict, kwargs), name="task")
    task.schedule(key="k", kwargs=given)
    site.run_due()
    job = task.job("k")
    assert repr(job.kwargs) == repr(job.result) == repr(given)


@pytest.mark.parametrize("after", ["0s", "-5 min", 0, timedelta(0), timedelta(days=-1)])
def test_a_delay_of_zero_or_less_means_now(scheduler, box, after):
    task = scheduler.add(print)
    assert task.job(task.schedule(after=after)).due_at == START


def test_values_past_the_limits_are_refused_clearly(scheduler):
    task, deep, wide = scheduler.add(lambda tree: None, name="task"), [], [1]
    for _ in range(980):
        deep = [deep]
    for _ in range(100):
        wide = [wide, wide]
    with pytest.raises(ValueError, match=r"kwargs\['tree'\] is nested more than 200 deep"):
        task.schedule(kwargs={"tree": deep})
    with pytest.raises(ValueError, match="1,000,000 bytes"):
        task.schedule(kwargs={"tree": wide})
    with pytest.raises(ValueError, match=r"task 'task': limit=10+ must be"):
        task.jobs(limit=10**30)


def test_a_key_from_an_enum_is_its_text(site):
    class Plan(str, Enum):  # noqa: UP042  (the kind whose str() is its name)
        FREE = "free"

    task = site.add(print)
    for _ in range(2):
        task.schedule(key=Plan.FREE, every="1d")
    assert [schedule.key for schedule in task.schedules()] == ["free"]


def test_priority_holds_behind_many_higher_ones_that_are_not_due(site):
    task = site.add(lambda: None, name="task")
    task.schedule_many({"priority": 10 + n, "after": "1h"} for n in range(50))
    task.schedule_many({"priority": n % 3, "key": str(n)} for n in range(6))
    assert [run.key for run in site.run_due()] == list("251403")
