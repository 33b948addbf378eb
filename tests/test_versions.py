"""Two versions of a site's code on one store, and clocks that are wrong."""

from datetime import timedelta
from itertools import pairwise

import pytest
from support import START, kinds, outcomes

from piggycron import current_run


def declare(deploy, runs, **options):
    scheduler = deploy()
    scheduler.add(lambda: runs.append(current_run().due_at), name="task", **options)
    return scheduler


def browse(clock, workers, *, times, **step):
    for _ in range(times):
        for worker in workers:
            worker.run_due()
        clock.move(**step)


@pytest.mark.parametrize("order", [1, -1])
def test_two_cron_expressions_both_get_their_slots(deploy, clock, order):
    runs = []
    workers = [declare(deploy, runs, cron=cron) for cron in ("0 7 * * *", "30 7 * * *")]
    browse(clock, workers[::order], times=3 * 48, minutes=30)
    assert [f"{slot:%d %H:%M}" for slot in runs] == [
        f"0{day} 07:{minute}" for day in "123" for minute in ("00", "30")
    ]


@pytest.mark.parametrize(("hours", "reports"), [(6, []), (9, ["expired"])])
def test_a_due_slot_that_a_new_expression_skips_is_reported(
    deploy, clock, problems, hours, reports
):
    declare(deploy, [], cron="0 7 * * *").run_due()
    clock.move(hours=hours)
    declare(deploy, [], cron="0 5 * * *").run_due()
    assert kinds(problems) == reports


@pytest.mark.parametrize(("hours", "reports"), [(3, []), (24, ["expired"])])
def test_after_a_rollback_only_a_skipped_slot_of_the_rule_in_use_is_reported(
    deploy, clock, problems, hours, reports
):
    for cron in ("0 7 * * *", "0 9 1 * *"):
        declare(deploy, [], cron=cron).run_due()
    clock.move(hours=7)
    declare(deploy, [], cron="0 7 * * *").run_due()
    clock.move(hours=hours)
    declare(deploy, [], cron="0 5 * * *").run_due()
    assert kinds(problems) == reports


def test_a_slot_that_two_expressions_share_runs_once(deploy, clock):
    runs = []
    workers = [declare(deploy, runs, cron=cron) for cron in ("0 7 * * *", "0 7 1-9 * *")]
    browse(clock, workers, times=12, hours=6)
    assert len(runs) == 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_task_that_gains_a_schedule_runs_once_beside_an_old_worker(deploy, clock, order):
    runs = []
    workers = [declare(deploy, runs), declare(deploy, runs, every="daily")]
    browse(clock, workers[::order], times=10, seconds=1)
    assert len(runs) == 1


def test_two_intervals_give_the_shorter_and_a_rollback_gives_the_old_one(deploy, clock):
    runs = []
    old, new = declare(deploy, runs, every="4h"), declare(deploy, runs, every="1h")
    browse(clock, [old, new], times=9, hours=1)
    browse(clock, [old], times=8, hours=1)
    assert [(slot - START) // timedelta(hours=1) for slot in runs] == [*range(9), 12, 16]


@pytest.mark.parametrize("later", [{"cron": "0 9 * * *"}, {}])
def test_a_half_done_job_outlives_a_change_of_schedule(deploy, later):
    done = []

    def work():
        current_run().each(range(3), lambda n: done.append(n) or n or task.pause(), in_doubt="skip")

    old, new = deploy(), deploy()
    task = old.add(work, every="1h")
    old.run_due()
    new.add(work, **later).resume()
    new.run_due()
    assert done == [0, 1, 2]


def test_an_old_worker_leaves_a_new_tasks_jobs_alone(deploy, clock, problems):
    old, new = deploy(), deploy()
    task = new.add(lambda: None, name="new")
    task.schedule(after="3d")
    browse(clock, [new, old], times=4 * 6, hours=4)
    assert outcomes(task) == ["ok"]
    assert problems == []


@pytest.mark.parametrize("rule", [{"cron": "0 7 * * *"}, {"every": "1d"}])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("behind", [{"days": 3}, {"hours": 2}, {"days": 400}])
def test_a_clock_that_is_behind_for_a_while_repeats_and_loses_no_slot(
    deploy, clock, problems, rule, stored, behind
):
    runs = []
    worker = declare(deploy, runs, **({} if stored else rule))
    if stored:
        worker.tasks["task"].schedule(key="k", **rule)
    clock.move(hours=7)
    browse(clock, [worker], times=4, days=1)
    clock.move(hours=-23)
    right, count = clock.now, len(runs)
    clock.now -= timedelta(**behind)
    browse(clock, [worker], times=2, minutes=1)
    clock.now = right
    worker.run_due()
    assert len(runs) == count
    clock.move(hours=23)
    worker.run_due()
    assert runs[count:] == [runs[count - 1] + timedelta(days=1)]
    assert "overdue" not in kinds(problems[1:])


def test_a_clock_that_stays_behind_repeats_no_slot(deploy, clock):
    runs = []
    worker = declare(deploy, runs, cron="0 7 * * *")
    browse(clock, [worker], times=16, hours=6)
    clock.move(days=-3)
    browse(clock, [worker], times=20, hours=6)
    assert {later - earlier for earlier, later in pairwise(runs)} == {timedelta(days=1)}
    assert len(runs) == 6


@pytest.mark.parametrize(
    ("stored", "between"), [(False, []), (True, []), (True, [{"cron": "0 7,19 * * *"}])]
)
@pytest.mark.parametrize("days_served", [0, 2])
def test_an_interval_takes_over_no_slot_that_ran_before_the_clock_went_back(
    deploy, clock, problems, stored, between, days_served
):
    runs = []

    def change_to(rule):
        worker = declare(deploy, runs, **({} if stored else rule))
        if stored:
            worker.tasks["task"].schedule(key="customer", **rule)
        return worker

    worker = change_to({"cron": "0 7 * * *"})
    browse(clock, [worker], times=5, days=1)
    clock.move(days=-4)
    browse(clock, [worker], times=days_served, days=1)
    browse(clock, [worker], times=1, hours=9)  # the slot at 7 comes again, unseen
    for rule in between:
        change_to(rule)
    count = len(runs)
    browse(clock, [change_to({"every": "5h"})], times=2, hours=5)
    assert len(runs) > count
    assert len(set(runs)) == len(runs)
    assert "expired" not in [problem.kind for problem in problems]


def test_a_job_that_resumes_after_days_is_not_followed_at_once_by_the_next(deploy, clock):
    done, worker = [], deploy()

    @worker.task(every="1d")
    def mailing():
        send = lambda n: done.append(n) or (len(done) == 1 and mailing.pause())  # noqa: E731
        current_run().each(range(2), send, in_doubt="skip")

    worker.run_due()
    clock.move(days=3)
    mailing.resume()
    browse(clock, [worker], times=3, hours=1)
    assert done == [0, 1]
