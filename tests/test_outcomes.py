"""Finished work stays finished, killed work resumes, and lost work is never healthy."""

import sqlite3
import sys
import threading
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import date, timedelta
from decimal import Decimal

import click
import pytest
from support import (
    START,
    errors,
    health,
    hello,
    kill,
    kinds,
    outcomes,
    poke,
    python,
    run_until_killed,
    settle,
    visit,
    wait_for,
)
from werkzeug.local import LocalProxy

from piggycron import Scheduler, SchedulerMiddleware, StoreError, current_run
from piggycron._worker import lanes


class DetachedRow:
    def __str__(self):
        raise RuntimeError("not bound to a session")

    @property
    def __class__(self):
        raise RuntimeError("not bound to a session")


def endless():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    "finish",
    [
        sys.exit,
        lambda: sys.exit(0),
        lambda: click.command()(lambda: None).main([]),
        DetachedRow,
        lambda: 10**5000,
        lambda: float("nan"),
        lambda: "\x00\udcff" * 2_000_000,
        endless,
        lambda: LocalProxy(object),
        lambda: LocalProxy(ContextVar("unbound")),
        lambda: (number for number in range(3)),
        lambda: current_run().step("exit", sys.exit),
        lambda: current_run().each([0], sys.exit, in_doubt="skip"),
    ],
    ids=range(13),
)
def test_a_function_that_has_finished_is_ok_and_runs_once(deploy, clock, problems, finish):
    scheduler = deploy()
    task = scheduler.add(lambda: finish(), name="invoice", retries=2)
    task.schedule()
    for _ in range(2):
        scheduler.run_due()
        clock.move(minutes=5)
    assert outcomes(task) == ["ok"]
    assert problems == []


def test_an_item_that_exits_with_an_error_fails_alone(scheduler):
    scheduler.add(
        lambda: current_run().each([2, 0], sys.exit, in_doubt="skip"), name="t"
    ).schedule()
    [run] = scheduler.run_due()
    assert "2 of 2 items, 1 failed" in run.summary


@contextmanager
def locked_for(path, seconds):
    with closing(sqlite3.connect(path / "piggycron.sqlite3", check_same_thread=False)) as db:
        timer = threading.Timer(seconds, db.rollback)
        yield lambda: db.execute("BEGIN EXCLUSIVE") and timer.start()
        timer.join()


def test_recording_outlasts_a_store_that_is_locked_for_a_while(scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr("piggycron._store.store.PATIENCE", 0.05)
    scheduler.run_due()
    with locked_for(tmp_path / "store", 0.6) as lock_it:
        task = scheduler.add(lock_it, name="task", every="1h", retries=2)
        scheduler.run_due()
    assert outcomes(task) == ["ok"]


def test_what_a_time_budget_left_unrecorded_is_recorded_at_a_later_look(tmp_path, monkeypatch):
    monkeypatch.setattr("piggycron._store.store.PATIENCE", 0.05)
    scheduler, other = Scheduler(tmp_path), Scheduler(tmp_path)
    scheduler.run_due()
    with closing(sqlite3.connect(tmp_path / "piggycron.sqlite3")) as db:
        task = scheduler.add(
            lambda: db.execute("BEGIN EXCLUSIVE") and None, name="task", every="1h"
        )
        terms = scheduler.dispatcher.terms("request", deadline=time.monotonic() + 2)
        with pytest.raises(StoreError):
            list(scheduler.dispatcher.engine.run_due(terms, "after-response", is_awaited=True))
    other.add(pytest.fail, name="task", every="1h")
    other.run_due()
    scheduler.run_due()
    assert outcomes(task) == ["ok"]


@pytest.mark.parametrize("commit", range(1, 6))
def test_a_commit_that_went_through_but_seemed_to_fail_repeats_nothing(postgresql, commit):
    scheduler, done, commits = Scheduler(postgresql.new_url()), [], []
    connection = scheduler.dispatcher.site.store.connection
    end = connection.end

    def lose_the_answer(verb, *, write):
        end(verb, write=write)
        if write and done and len(commits.append(1) or commits) == commit:
            raise StoreError("the connection was lost")

    connection.end = lose_the_answer
    work = lambda n: current_run().each([n, -n], done.append, in_doubt="skip")  # noqa: E731
    task = scheduler.add(work, name="task")
    task.schedule_many([{"kwargs": {"n": n}} for n in (1, 2, 3)])
    scheduler.run_due()
    assert done == [1, -1, 2, -2, 3, -3]
    assert outcomes(task) == ["ok"] * 3


def test_a_first_claim_that_went_through_but_seemed_to_fail_loses_no_job(scheduler, monkeypatch):
    task, edit_task = scheduler.add(lambda: None, name="task"), lanes.edit_task

    def lose_the_answer(*arguments):
        edit_task(*arguments)
        raise StoreError("the connection was lost")

    task.schedule(key="k")
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(lanes, "edit_task", lose_the_answer)
        scheduler.run_due()
    scheduler.run_due()
    assert (outcomes(task), task.job("k").state) == (["stopped", "ok"], "done")


@pytest.fixture
def transactional(tmp_path, problems):
    rows = []

    @contextmanager
    def transaction():
        scheduler.pending = []
        yield
        rows.extend(scheduler.pending)

    scheduler = Scheduler(tmp_path, context=transaction, on_problem=problems.append)
    return scheduler, rows


@pytest.mark.parametrize("upset", ["pause", "defer", "fail"])
def test_a_transaction_around_the_run_keeps_the_items_that_count_as_done(transactional, upset):
    scheduler, rows = transactional

    def insert(number):
        if number == 2 and not task.history():
            {
                "pause": task.pause,
                "defer": lambda: current_run().defer("1ms"),
                "fail": {}.popitem,
            }[upset]()
        scheduler.pending.append(number)

    work = lambda: current_run().each(range(5), insert, in_doubt="repeat")  # noqa: E731
    task = scheduler.add(work, name="task", retries=1, retry_delay="1ms")
    task.schedule()
    wait_for(lambda: (scheduler.run_due(), task.resume(), "ok" in outcomes(task))[-1])
    assert sorted(rows) == [0, 1, 2, 3, 4]


def test_a_transaction_keeps_finished_work_also_when_other_code_fails(transactional):
    scheduler, rows = transactional

    def feed():
        yield from range(3)
        assert task.history()
        yield from range(3, 5)

    work = lambda: current_run().each(feed(), scheduler.pending.append, in_doubt="repeat")  # noqa: E731
    task = scheduler.add(work, name="task")
    task.schedule(key="k")
    scheduler.run_due()
    assert "AssertionError" in task.job("k").error
    task.retry("k")
    scheduler.run_due()
    assert rows == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("call", ["step", "each"])
def test_a_failed_parts_writes_are_rolled_back_or_else_are_in_doubt(transactional, call):
    scheduler, rows = transactional

    def insert(number):
        scheduler.pending.append(number)
        return 1 / number

    @scheduler.task
    def task(numbers):
        if call == "each":
            current_run().each(numbers, insert, in_doubt="repeat")
        for number in numbers:
            current_run().step(str(number), insert, number)

    task.schedule(kwargs={"numbers": [0]})
    scheduler.run_due()
    assert (rows, task.doubts()) == ([], [])
    task.schedule(kwargs={"numbers": [1, 0]})
    scheduler.run_due()
    assert rows == [1, 0]
    assert [doubt.detail[:18] for doubt in task.doubts()] == ["'0' ended part way"]


@pytest.mark.parametrize("call", ["step", "each"])
@pytest.mark.parametrize("way", ["defer", "checkpoint", "inner step", "caught"])
@pytest.mark.parametrize("has_finished_work", [False, True])
def test_the_writes_of_a_part_that_yields_are_rolled_back_or_else_are_in_doubt(
    transactional, call, way, has_finished_work
):
    scheduler, rows = transactional

    def give_way(run):
        if way == "defer":
            run.defer("1ms")
        task.pause()
        with suppress(BaseException) if way == "caught" else nullcontext():
            run.step("inner", int) if way == "inner step" else run.checkpoint()

    def transfer(name):
        scheduler.pending.append("debit")
        if not task.history():
            give_way(current_run())
        scheduler.pending += ["credit"] * bool(task.history())

    @scheduler.task
    def task():
        if has_finished_work:
            current_run().step("first", int)
        if call == "each":
            current_run().each(["pay"], transfer, in_doubt="repeat")
        else:
            current_run().step("pay", transfer, "pay")

    task.schedule()
    wait_for(lambda: (scheduler.run_due(), task.resume(), "ok" in outcomes(task))[-1])
    doubts = [doubt.detail[:20] for doubt in task.doubts()]
    if has_finished_work:
        assert doubts == ["'pay' ended part way"]
    else:
        assert (rows, doubts) == (["debit", "credit"], [])


@pytest.mark.parametrize(
    ("commits", "killed_at", "doubts"), [(True, 2, 1), (True, 0, 0), (False, 2, 0)]
)
def test_a_kill_puts_in_doubt_what_a_context_had_yet_to_commit(deploy, commits, killed_at, doubts):
    scheduler = deploy()
    scheduler.add_context(nullcontext)
    scheduler.add_context(nullcontext, commits=commits)
    insert = lambda number: number == killed_at and not task.history() and kill()  # noqa: E731
    task = scheduler.add(lambda: current_run().each(range(4), insert, in_doubt="repeat"), name="t")
    task.schedule()
    run_until_killed(scheduler)
    scheduler.run_due()
    assert outcomes(task) == ["interrupted", "ok"]
    assert ["may have been lost" in doubt.detail for doubt in task.doubts()] == [True] * doubts
    assert health(scheduler) == (503 if doubts else 200)


def test_a_job_that_keeps_deferring_and_gets_nowhere_is_unhealthy(deploy, clock, problems):
    scheduler, ready = deploy(), []
    task = scheduler.add(lambda: ready or current_run().defer("6h"), name="task", every="1h")
    seen = []
    for _ in range(7):
        scheduler.run_due()
        seen.append(health(scheduler))
        clock.move(hours=6)
    assert seen == [200] * 5 + [503] * 2
    assert {problem.kind for problem in problems} == {"overdue"}
    assert "keeps deferring" in problems[0].detail
    assert (task.status().overdue, task.status().failing) == (True, False)
    ready.append(True)
    scheduler.run_due()
    assert (outcomes(task)[-1], health(scheduler)) == ("ok", 200)


@pytest.mark.parametrize("cause", ["pause", "failure"])
def test_days_in_which_a_job_could_not_run_do_not_count_as_deferring(deploy, clock, cause):
    scheduler = deploy()

    @scheduler.task
    def task():
        assert cause == "pause" or task.history()
        current_run().defer("1 min")

    task.schedule(key="k")
    scheduler.run_due()
    task.pause()
    clock.move(days=3)
    task.retry("k")
    task.resume()
    for _ in range(3):
        scheduler.run_due()
        clock.move(minutes=1)
    assert health(scheduler) == 200


def test_a_job_that_defers_for_days_is_healthy_while_it_gets_somewhere(deploy, clock, problems):
    scheduler = deploy()

    @scheduler.task
    def task():
        current_run().step(f"{clock.now:%d}", int)
        current_run().defer("6h")

    task.schedule()
    for _ in range(12):
        scheduler.run_due()
        clock.move(hours=6)
    assert problems == []


@pytest.mark.parametrize("job", [{}, {"every": "7d"}], ids=["one-off", "slot"])
@pytest.mark.parametrize(
    "kwargs", [{}, {"language": "en"}, {"since": date(2030, 1, 1), "lists": ("news", "offers")}]
)
def test_run_now_takes_up_a_failed_job_that_makes_the_same_call(deploy, job, kwargs):
    scheduler, sent = deploy(), []

    def send(number):
        assert number != 1 or task.history()
        sent.append(number)

    @scheduler.task
    def task(language="en", lists=("news", "offers"), since=date(2030, 1, 1), how=send, **more):
        current_run().each(range(3), how, in_doubt="skip")

    task.schedule(key="january", kwargs=kwargs, **job)
    scheduler.run_due()
    task.run_now()
    scheduler.run_due()
    assert (sent, task.job("january").state) == ([0, 2, 1], "done")


@pytest.mark.parametrize("kwargs", [{"n": 0}, {"n": 1, "other": 1}, {"how": None}])
def test_run_now_leaves_a_failed_job_with_other_arguments_alone(deploy, kwargs):
    scheduler = deploy()

    @scheduler.task
    def task(n=1, how=print, **more):
        current_run().each([n], lambda n: 1 / len(task.history()), in_doubt="skip")

    task.schedule(key="k", kwargs=kwargs)
    scheduler.run_due()
    task.run_now()
    scheduler.run_due()
    assert (outcomes(task), task.job("k").state) == (["failed", "ok"], "failed")


def test_a_step_whose_result_cannot_be_stored_is_not_retried(deploy, clock):
    scheduler, charges = deploy(), []
    charge = lambda: charges.append(1) or object()  # noqa: E731
    task = scheduler.add(lambda: current_run().step("charge", charge), name="task", retries=2)
    task.schedule(key="k")
    scheduler.run_due()
    assert (task.job("k").state, charges) == ("failed", [1])
    assert "the result of step 'charge' must be JSON" in task.job("k").error


class Namesake:
    def __repr__(self):
        return "<User: Ann Lee>"


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([(object(), "en")], "memory address"),
        ([{"user": [object()]}], "memory address"),
        ([{"to": "ann", "tags": {"news", "offers"}}], "holds a set"),
        ([frozenset("ab")], "holds a set"),
        ([(Namesake(), "en"), (Namesake(), "en")], "is the key of two items"),
    ],
    ids=range(5),
)
def test_items_that_their_text_does_not_identify_need_a_key(scheduler, items, cause):
    scheduler.add(lambda: current_run().each(items, bool, in_doubt="skip"), name="t").schedule()
    [run] = scheduler.run_due()
    assert run.outcome == "failed"
    assert cause in run.summary and "key=" in run.summary


@pytest.mark.parametrize(
    "item", [(1, None, START, {"price": Decimal(1)}), ("<seen at 0x1f> twice", {1, 2}), START]
)
def test_plain_values_that_come_twice_are_one_item(scheduler, item):
    work = lambda: current_run().each([item, item], bool, in_doubt="skip")  # noqa: E731
    scheduler.add(work, name="task").schedule()
    assert scheduler.run_due()[0].summary == "2 of 2 items, 1 skipped as repeats"


def test_a_failed_item_that_has_left_the_list_by_the_next_run_is_reported(scheduler, box):
    tried = set()

    def send(number):
        tried.add(number)
        1 / number

    @scheduler.task
    def task():
        current_run().each(sorted({0, 1, 2} - tried), send, in_doubt="skip", rate="2/hour")

    task.schedule()
    box.advance("2h")
    assert "'0': ZeroDivisionError" in task.doubts()[0].detail


@pytest.mark.parametrize("delay", [0, timedelta(0), "-1s"])
def test_a_deferral_of_zero_or_less_goes_on_at_once(deploy, delay):
    scheduler = deploy()
    task = scheduler.add(lambda: task.history() or current_run().defer(delay), name="task")
    task.schedule()
    scheduler.run_due()
    scheduler.run_due()
    assert outcomes(task) == ["deferred", "ok"]


def test_a_transaction_around_a_run_that_fails_is_rolled_back(transactional):
    scheduler, rows = transactional
    scheduler.add(lambda: scheduler.pending.append(1) or 1 / 0, name="task").schedule()
    scheduler.run_due()
    assert rows == []


def test_a_context_that_fails_after_the_function_repeats_nothing_and_needs_a_person(tmp_path):
    @contextmanager
    def context():
        yield
        raise OSError("commit failed")

    scheduler = Scheduler(tmp_path, context=context)
    task = scheduler.add(lambda: None, name="task", retries=2)
    task.schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]
    assert "commit failed" in task.doubts()[0].detail
    assert health(scheduler) == 503
    assert task.dismiss_doubts() == 1
    assert health(scheduler) == 200


@pytest.mark.parametrize("in_doubt", ["skip", "repeat"])
def test_three_kills_in_a_row_that_finish_nothing_fail_the_job(deploy, in_doubt):
    scheduler = deploy()
    work = lambda: current_run().each(range(6), lambda n: kill(), in_doubt=in_doubt)  # noqa: E731
    task = scheduler.add(work, name="task")
    task.schedule(key="k")
    for _ in range(3):
        run_until_killed(scheduler)
    assert scheduler.run_due() == []
    assert task.job("k").state == "failed"
    assert health(scheduler) == 503


@pytest.mark.parametrize("how", ["step", "each"])
def test_kills_use_no_retry_while_the_job_gets_somewhere(deploy, how):
    scheduler, calls = deploy(), []

    def piece(number):
        calls.append(number)
        if calls.count(number) <= 2:
            kill()

    @scheduler.task
    def task():
        if how == "each":
            current_run().each(range(3), piece, in_doubt="repeat")
        for number in range(3) if how == "step" else ():
            current_run().step("piece", piece, number)

    task.schedule(key="k")
    for _ in range(6):
        run_until_killed(scheduler)
        assert task.status().waiting_for == "resume"
    [run] = scheduler.run_due()
    assert (run.outcome, run.attempt) == ("ok", 1)


def test_run_now_on_a_slots_failed_job_takes_only_what_is_left(deploy, clock):
    scheduler, sent, broken = deploy(), [], {7}

    def send(address):
        assert address not in broken
        sent.append(address)

    work = lambda: current_run().each(range(20), send, in_doubt="skip")  # noqa: E731
    task = scheduler.add(work, name="mailing", every="1d", retries=1)
    for _ in range(2):
        scheduler.run_due()
        clock.move(minutes=5)
    assert (task.status().failed_jobs, health(scheduler)) == (1, 503)
    broken.clear()
    task.run_now()
    scheduler.run_due()
    assert sorted(sent) == list(range(20))
    assert health(scheduler) == 200


def test_a_slots_failed_job_gives_way_to_the_next_slot(deploy, clock):
    scheduler = deploy()
    work = lambda: current_run().each([1], lambda n: n / (clock.now > START), in_doubt="skip")  # noqa: E731
    task = scheduler.add(work, name="task", every="1h")
    scheduler.run_due()
    clock.move(hours=1)
    scheduler.run_due()
    assert outcomes(task) == ["failed", "ok"]
    assert task.jobs(failed=True) == []


def test_a_retry_never_delays_the_next_slot(scheduler, box):
    ends = START + timedelta(hours=4, minutes=30)
    task = scheduler.add(lambda: 1 / (box.now >= ends), name="task", every="5m", retries=10)
    while task.status().last_outcome != "ok":
        box.now = task.status().next_due
        scheduler.run_due()
    assert box.now == ends


def test_a_job_with_the_key_run_now_waits_for_its_own_time(scheduler):
    task = scheduler.add(lambda: None, name="task")
    task.schedule(key="run-now", after="30d")
    task.run_now()
    assert [run.key for run in scheduler.run_due()] == [None]
    assert task.job("run-now").state == "waiting"


def test_cancelling_a_key_that_was_scheduled_again_ends_its_run_too(deploy):
    scheduler = deploy()

    @scheduler.task
    def task():
        task.schedule(key="k", after="1h")
        assert task.cancel("k")
        current_run().checkpoint()

    task.schedule(key="k")
    assert [run.outcome for run in scheduler.run_due()] == ["cancelled"]
    assert task.jobs() == []


def test_failed_jobs_are_unhealthy_and_reported_until_they_are_dealt_with(deploy, clock, problems):
    scheduler = deploy()
    task = scheduler.add(lambda n: 1 / n, name="task")
    first, second, _ = task.schedule_many([{"kwargs": {"n": n}} for n in (0, 0, 1)])
    scheduler.run_due()
    assert health(scheduler) == 503
    clock.move(hours=6)
    scheduler.run_due()
    assert "2 failed jobs" in problems[-1].detail
    task.cancel(first)
    assert health(scheduler) == 503
    task.retry(second)
    assert health(scheduler) == 200


def test_a_job_whose_retry_expires_is_kept_as_failed(deploy, clock):
    scheduler = deploy()
    task = scheduler.add(lambda: 1 / 0, name="task", retries=1, retry_delay="1h", expires="30m")
    task.schedule(key="k")
    for _ in range(2):
        scheduler.run_due()
        clock.move(hours=1)
    assert outcomes(task) == ["failed", "expired"]
    assert "ZeroDivisionError" in task.job("k").error
    assert health(scheduler) == 503


@pytest.mark.parametrize(
    "work", [{"after": "1h"}, {"after": "30d"}, {"key": "k", "cron": "@yearly"}]
)
def test_the_work_of_a_renamed_task_is_reported_as_stranded(deploy, clock, problems, work):
    key = deploy().add(print, name="old").schedule(**work)
    renamed = deploy()
    renamed.add(print, name="new")
    clock.move(days=7)
    renamed.run_due()
    assert [(problem.task, problem.kind) for problem in problems] == [("old", "stranded")]
    assert health(renamed) == 503
    renamed.find("old").cancel(key)
    assert health(renamed) == 200


def test_jobs_that_start_late_behind_a_backlog_are_overdue(deploy, clock):
    scheduler = deploy()
    task = scheduler.add(lambda: clock.move(minutes=10) or task.status().overdue, name="task")
    task.schedule_many([{}] * 4)
    assert [run.detail for run in scheduler.run_due()] == ["False", "True", "True", "False"]


def test_a_hung_run_is_reported_every_six_hours_also_once_it_is_cancelled(deploy, clock, problems):
    scheduler, other = deploy(), deploy()
    other.add(pytest.fail, name="hung")

    @scheduler.task
    def hung():
        hung.cancel("k")
        for _ in range(25):
            clock.move(hours=1, seconds=1)
            other.run_due()

    hung.schedule(key="k")
    scheduler.run_due()
    assert kinds(problems) == ["stuck"] * 5


def test_a_hook_that_blocks_holds_up_no_task_and_no_other_report(tmp_path):
    heard, release = [], threading.Event()
    scheduler = Scheduler(tmp_path, on_problem=lambda p: heard.append(p.task) or release.wait(60))
    for number in range(6):
        scheduler.add(lambda: 1 / 0, name=f"bad {number}", every="1h")
    good = scheduler.add(lambda: None, name="good")
    visit(SchedulerMiddleware(hello, scheduler))
    wait_for(lambda: len(heard) == 6)
    visit(SchedulerMiddleware(lambda *call: [good.schedule().encode()], scheduler))
    wait_for(good.history)
    release.set()
    settle(scheduler)


@pytest.mark.parametrize("trigger", [None, lambda request: False])
def test_a_job_from_a_generator_app_starts_with_no_further_request(scheduler, trigger):
    task = scheduler.add(lambda: None, name="task")

    def app(environ, start_response):
        settle(scheduler)
        yield task.schedule().encode()

    list(visit(SchedulerMiddleware(app, scheduler, trigger=trigger)))
    wait_for(task.history)


def test_a_job_from_a_view_waits_until_the_view_has_returned(scheduler):
    task, seen = scheduler.add(lambda: None, name="task"), []
    app = SchedulerMiddleware(hello, scheduler)
    visit(app)
    settle(scheduler)
    app.app = lambda *call: (task.schedule(), settle(scheduler), seen.extend(task.history()))
    visit(app)
    assert seen == []
    wait_for(task.history)


def test_a_call_that_a_kill_cut_off_is_made_by_another_process(deploy, problems):
    doomed = deploy(on_problem=lambda problem: kill())
    doomed.add(lambda: 1 / 0, name="task", every="1h")
    run_until_killed(doomed)
    for _ in range(2):
        deploy().run_due()
    assert kinds(problems) == ["failed"]


def test_a_call_that_fails_is_tried_again_later_but_not_for_ever(deploy, clock):
    calls = []
    scheduler = deploy(on_problem=lambda problem: calls.append(clock.now) or 1 / 0)
    scheduler.add(lambda: 1 / 0, name="task", every="1d")
    for _ in range(20):
        scheduler.run_due()
        clock.move(minutes=10)
    assert calls == [START + timedelta(minutes=20 * n) for n in range(5)]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE piggycron_v2_jobs SET kwargs = '{' WHERE task = 'bad'",
        "UPDATE piggycron_v2_jobs SET due_at = 'soon', wait = '?' WHERE task = 'bad'",
        "UPDATE piggycron_v2_jobs SET wait = '?' WHERE task = 'bad'",
        "UPDATE piggycron_v2_schedules SET rule = 'cron ?' WHERE task = 'bad'",
        "UPDATE piggycron_v2_tasks SET reported = '[', runs = 'x' WHERE name = 'bad'",
    ],
)
def test_one_tasks_damaged_rows_stop_no_other_task(scheduler, damage):
    bad = scheduler.add(lambda: None, name="bad")
    bad.schedule_many([{}, {"key": "k", "every": "1h"}])
    with scheduler.dispatcher.site.store.write() as db:
        db.execute(damage)
    good = scheduler.add(lambda: None, name="good", every="1h")
    poke(scheduler)
    assert outcomes(good) == ["ok"]
    assert [status.name for status in scheduler.status()] == ["bad", "good"]


def test_a_worker_that_was_short_of_memory_looks_for_work_again(tmp_path):
    code = """
        import contextlib, resource, sys, time
        from piggycron import Scheduler
        scheduler, runs = Scheduler(sys.argv[1]), []
        scheduler.add(lambda: runs.append(1), name="task", every="10ms")

        def browse(done):
            ends = time.monotonic() + 30
            while not done() and time.monotonic() < ends:
                with contextlib.suppress(MemoryError):
                    scheduler.dispatcher.gate.wake()
                    scheduler.poke()
                    time.sleep(0.01)

        browse(lambda: runs)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        until = time.monotonic() + 1
        resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
        browse(lambda: time.monotonic() > until)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        runs.clear()
        browse(lambda: len(runs) > 2)
        print(len(runs) > 2)
    """
    assert python(code, tmp_path).stdout == "True\n"


def test_failures_are_logged_after_the_site_has_configured_logging(tmp_path):
    code = """
        import logging.config, sys
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])
        scheduler.add(lambda: 1 / 0, name="task", every="1h")
        logging.config.dictConfig({"version": 1})
        scheduler.run_due()
    """
    assert "task 'task' failed" in python(code, tmp_path).stderr


def test_a_failure_is_logged_with_its_exception(scheduler, caplog):
    scheduler.add(lambda: 1 / 0, name="task", every="1h")
    scheduler.run_due()
    assert errors(caplog) == ["task 'task' failed: ZeroDivisionError: division by zero"]
    assert caplog.records[-1].exc_info[0] is ZeroDivisionError
    assert caplog.text.count("Traceback") == 1


def test_a_run_leaves_no_audit_hook_in_the_sites_process(tmp_path):
    code = """
        import sys
        from piggycron import Scheduler
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and print("hooked"))
        scheduler = Scheduler(sys.argv[1])
        scheduler.add(lambda: None, name="task", every="1h", lock="db")
        print(scheduler.run_due()[0].outcome)
    """
    assert python(code, tmp_path).stdout == "ok\n"


def test_an_odd_character_in_a_contexts_error_is_recorded_like_any_other(tmp_path):
    @contextmanager
    def context():
        yield
        raise OSError("no file \udcff")

    scheduler = Scheduler(tmp_path, context=context)
    scheduler.add(lambda: None, name="task").schedule_many([{}, {}])
    assert [run.outcome for run in scheduler.run_due()] == ["ok", "ok"]


def test_a_context_that_fails_as_a_run_is_stopped_puts_its_items_in_doubt(tmp_path):
    @contextmanager
    def context():
        yield
        raise OSError("commit failed")

    scheduler = Scheduler(tmp_path, context=context)
    work = lambda: current_run().each([1, 2], lambda n: task.pause(), in_doubt="skip")  # noqa: E731
    task = scheduler.add(work, name="task", every="1h")
    scheduler.run_due()
    assert "steps or items were done" in task.doubts()[0].detail


@pytest.mark.parametrize("work", ["stop", "lambda: run().each([1], stop, in_doubt='skip')"])
def test_an_exit_from_a_signal_handler_is_a_kill_and_no_success(scheduler, tmp_path, work):
    code = f"""
        import signal, sys
        from piggycron import Scheduler, current_run as run
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        stop = lambda *_: signal.raise_signal(signal.SIGTERM)
        scheduler = Scheduler(sys.argv[1])
        scheduler.add({work}, name="task").schedule()
        scheduler.run_due()
        print("went on")
    """
    assert python(code, tmp_path / "store").stdout == ""
    assert scheduler.add(print, name="task").status().last_outcome == "interrupted"


def test_a_log_handler_that_raises_costs_no_job(scheduler, monkeypatch):
    task = scheduler.add(lambda n: 1 / n, name="task")
    task.schedule_many({"kwargs": {"n": n}} for n in (0, 0, 1))
    monkeypatch.setattr("logging.Logger.handle", lambda *call: 1 / 0)
    scheduler.run_due()
    assert outcomes(task) == ["failed", "failed", "ok"]


def test_run_now_does_not_cut_a_deferral_short(scheduler):
    task = scheduler.add(lambda: current_run().defer("1h"), name="task")
    task.run_now()
    assert [len(scheduler.run_due()) for _ in range(2)] == [1, 0]


def test_a_job_that_schedules_its_own_key_again_finishes_before_the_new_one(deploy, clock):
    scheduler, sent = deploy(), []

    @scheduler.task
    def newsletter(issue):
        if not sent:
            newsletter.schedule(key="k", kwargs={"issue": 2})
        current_run().each(
            ["a", "b"], lambda to: sent.append((issue, to)), in_doubt="skip", rate="1/h"
        )

    newsletter.schedule(key="k", kwargs={"issue": 1})
    for _ in range(5):
        scheduler.run_due()
        clock.move(hours=1)
    assert sent == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]


def test_a_task_is_unhealthy_while_any_job_waits_for_a_retry(deploy, clock):
    scheduler = deploy()
    work = lambda: 1 / (current_run().key == "b" and current_run().attempt > 1)  # noqa: E731
    task = scheduler.add(work, name="task", retries=5)
    task.schedule_many([{"key": "a"}, {"key": "b"}])
    for _ in range(2):
        scheduler.run_due()
        clock.move(minutes=1)
    assert (task.job("b").state, health(scheduler)) == ("done", 503)
    task.cancel("a")
    assert health(scheduler) == 200


def test_kills_with_clean_runs_between_them_are_not_in_a_row(deploy, clock):
    scheduler, runs = deploy(), []

    @scheduler.task
    def poller():
        runs.append(current_run().step("order", int))
        kill() if len(runs) % 2 else current_run().defer("1 min")

    poller.schedule(key="k")
    for _ in range(5):
        run_until_killed(scheduler)
        scheduler.run_due()
        clock.move(minutes=1)
    assert poller.job("k").state == "waiting"


def test_a_slot_that_failed_is_reported_until_the_next_one(deploy, clock, problems):
    scheduler = deploy()
    scheduler.add(lambda: 1 / 0, name="task", every="30d")
    for _ in range(4):
        scheduler.run_due()
        clock.move(hours=6)
    assert kinds(problems) == ["failed"] * 4


def test_a_stored_schedules_failed_job_outlasts_a_slot_that_expires(deploy, clock):
    scheduler = deploy()
    task = scheduler.add(lambda: 1 / 0, name="task", expires="1h")
    task.schedule(key="k", cron="0 1 * * *")
    for hours in (1, 27):
        clock.move(hours=hours)
        scheduler.run_due()
    assert outcomes(task) == ["failed", "expired"]
    assert health(scheduler) == 503
