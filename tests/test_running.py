"""Threads, contexts, hooks, and what a task can do with its run."""

import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

import pytest
from support import START, outcomes, poke, python, settle, wait_for

from piggycron import Scheduler, current_run


def test_tasks_run_side_by_side_up_to_max_threads(tmp_path):
    scheduler, pair, active, peaks = (
        Scheduler(tmp_path, max_threads=2),
        threading.Barrier(2),
        [],
        [],
    )

    def work():
        active.append(1)
        pair.wait(30)
        peaks.append(len(active))
        pair.wait(30)
        active.pop()

    for number in range(6):
        scheduler.add(work, name=f"task {number}", every="1h")
    poke(scheduler)
    assert peaks == [2] * 6


def test_tasks_that_share_a_lock_all_run_from_one_request_one_at_a_time(scheduler):
    events = []
    for name in "abc":
        work = lambda: (events.append("in"), time.sleep(0.02), events.append("out"))  # noqa: E731
        scheduler.add(work, name=name, every="1h", lock="db")
    poke(scheduler)
    assert events == ["in", "out"] * 3


def test_a_task_hung_for_a_week_is_reported_and_gives_up_its_thread(tmp_path, problems):
    scheduler, release = (
        Scheduler(tmp_path, max_threads=1, on_problem=problems.append),
        threading.Event(),
    )
    hung = scheduler.add(lambda: release.wait(60), name="hung", every="1h")
    scheduler.poke()
    wait_for(lambda: hung.status().running)
    scheduler.dispatcher.site.store.clock = lambda: time.time() + 7 * 86400
    other = scheduler.add(lambda: None, name="other", every="1h")
    scheduler.poke()
    wait_for(lambda: other.history() and problems)
    assert hung.status().stuck and [problem.kind for problem in problems] == ["stuck"]
    release.set()
    settle(scheduler)


def test_a_backlog_drains_with_no_traffic_and_other_tasks_get_their_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("piggycron._worker.worker._TURN_SECONDS", 0)
    scheduler, order = Scheduler(tmp_path, max_threads=1), []
    backlog = scheduler.add(lambda: order.append("backlog"), name="backlog")
    for _ in range(20):
        backlog.schedule()
    scheduler.add(lambda: order.append("other"), name="other", every="1h")
    poke(scheduler)
    assert order == ["backlog", "other", *["backlog"] * 19]


def test_the_context_wraps_tasks_and_the_hook_and_cannot_hide_a_failure(tmp_path, caplog):
    events = []

    @contextmanager
    def context():
        events.append("enter")
        with suppress(ZeroDivisionError):
            yield
        events.append("exit")

    def hook(problem):
        events.append(str(problem))
        raise OSError("no mail server")

    scheduler = Scheduler(tmp_path, context=context, on_problem=hook)
    scheduler.add(lambda: 1 / 0, name="task", every="1h")
    assert [run.outcome for run in scheduler.run_due()] == ["failed"]
    report = "task 'task' failed: ZeroDivisionError: division by zero"
    assert events == ["enter", "exit", "enter", report]
    assert "on_problem failed" in caplog.text


def test_text_from_a_task_cannot_forge_a_log_line(scheduler, caplog):
    def task():
        raise ValueError("x\nERROR forged\r\x1b[2J")

    scheduler.add(task).schedule(key="a\nERROR forged")
    scheduler.run_due()
    assert "\nERROR forged" not in caplog.text and "\x1b" not in caplog.records[0].getMessage()


def test_a_timeout_ends_the_run_at_a_checkpoint_whatever_the_task_catches(scheduler, problems):
    @scheduler.task(every="1h", timeout="20ms")
    def stubborn():
        with suppress(BaseException):
            while True:
                with suppress(Exception):
                    current_run().checkpoint()

    assert [run.outcome for run in scheduler.run_due()] == ["timeout"]
    assert [problem.kind for problem in problems] == ["failed"]


def test_cancelling_a_running_job_ends_it_at_a_checkpoint(scheduler):
    @scheduler.task
    def job():
        current_run().checkpoint()
        job.cancel("k")
        current_run().checkpoint()
        pytest.fail("went on")

    job.schedule(key="k")
    assert [run.outcome for run in scheduler.run_due()] == ["cancelled"] and job.jobs() == []


def test_stop_signals_a_run_and_waits_for_it(scheduler):
    @scheduler.task(every="1h")
    def endless():
        while True:
            current_run().checkpoint()
            time.sleep(0.001)

    scheduler.poke()
    wait_for(lambda: endless.status().running)
    scheduler.stop()
    assert outcomes(endless) == ["stopped"]


def test_repeated_and_nested_calls_keep_their_own_progress(scheduler):
    done, run = [], current_run

    def send(site, person):
        done.append(site + person)
        if len(done) == 3:
            job.pause()

    def visit(site):
        assert run().step("name", str, site) == site
        run().each(["x", "y", "x"], lambda person: send(site, person), in_doubt="skip")

    @scheduler.task(every="1h")
    def job():
        assert [run().step("same", int, n) for n in range(2)] == [0, 1]
        run().each(["a", "b"], visit, in_doubt="repeat")
        run().each(["a", "b"], done.append, in_doubt="skip")

    scheduler.run_due()
    job.resume()
    scheduler.run_due()
    assert done == ["ax", "ay", "bx", "by", "a", "b"] and outcomes(job) == ["stopped", "ok"]


def test_a_checkpoint_inside_a_skip_item_lets_the_item_finish(scheduler, problems):
    done = []

    def send(item):
        job.pause()
        current_run().checkpoint()
        done.append(item)

    job = scheduler.add(lambda: current_run().each([1, 2], send, in_doubt="skip"), name="job")
    job.schedule()
    scheduler.run_due()
    assert done == [1] and outcomes(job) == ["stopped"] and not problems


def test_the_next_slot_starts_with_fresh_progress(scheduler, box):
    done = []
    scheduler.add(
        lambda: current_run().each([1], done.append, in_doubt="skip"), name="t", every="1h"
    )
    box.advance("1h")
    assert done == [1, 1]


def test_run_now_takes_up_a_half_done_job_and_does_not_repeat_its_items(scheduler):
    done = []

    @scheduler.task(every="1h")
    def job():
        action = lambda n: done.append(n) or (n == 0 and job.pause())  # noqa: E731
        current_run().each(range(3), action, in_doubt="skip")

    scheduler.run_due()
    job.run_now()
    assert [run.trigger for run in scheduler.run_due()] == ["manual"]
    assert done == [0, 1, 2] and job.status().paused


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda run: run.step("s", object), "result of step 's' must be JSON"),
        (lambda run: run.each([object()], print, in_doubt="skip"), "pass key="),
        (lambda run: run.each("abc", print, in_doubt="skip"), "not one string"),
        (lambda run: run.each([1], print, in_doubt="maybe"), "'skip' or 'repeat'"),
        (lambda run: run.each([1], print), "in_doubt"),
        (lambda run: run.each([1], lambda n: (m for m in [n]), in_doubt="skip"), "would not run"),
    ],
)
def test_misuse_of_a_run_fails_it_with_the_cause(scheduler, misuse, cause):
    scheduler.add(lambda: misuse(current_run()), name="task", every="1h")
    [run] = scheduler.run_due()
    assert run.outcome == "failed" and cause in run.summary


def test_there_is_no_current_run_outside_a_task():
    with pytest.raises(RuntimeError, match="sandbox"):
        current_run()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"kwargs": {}}, "missing a required argument: 'user'"),
        ({"kwargs": {"user": 1, "typo": 1}}, "'typo'"),
        ({"kwargs": {"user": {1, 2}}}, r"kwargs\[.user.\] must be JSON"),
        ({"kwargs": {"user": float("nan")}}, "must be JSON"),
        ({"kwargs": {"user": [{1: 2}]}}, "come back as text"),
        ({"kwargs": {"user": "x" * 1_000_000}}, "1,000,000 bytes"),
        ({"at": datetime(2030, 1, 1)}, "naive"),
        ({"at": START, "after": timedelta(1)}, "not both"),
        ({"after": 60}, "no unit"),
        ({"key": 17}, "key must be text"),
        ({"key": ""}, "1 to 255"),
        ({"key": "a\x00"}, "NUL"),
    ],
)
def test_a_bad_job_is_refused_at_the_call(scheduler, call, cause):
    task = scheduler.add(lambda user: None, name="mail")
    with pytest.raises((TypeError, ValueError), match=f"task 'mail'.*{cause}"):
        task.schedule(**{"kwargs": {"user": 1}, **call})
    assert task.jobs() == []


def test_equal_items_are_one_but_objects_that_only_print_alike_fail_the_run(scheduler):
    class User:
        def __str__(self):
            return "Ann"

    for name, items in (("text", ["a", "a"]), ("users", [User(), User()])):
        each = lambda items=items: current_run().each(items, str, in_doubt="skip")  # noqa: E731
        scheduler.add(each, name=name, every="1h")
    text, users = scheduler.run_due()
    assert (text.outcome, text.detail) == ("ok", "2 of 2 items, 1 skipped as repeats")
    assert users.outcome == "failed" and "pass key=" in users.summary


def test_a_job_that_started_in_time_does_not_expire_half_done(scheduler, box):
    work = lambda: current_run().each([1, 0], lambda n: n and job.pause(), in_doubt="skip")  # noqa: E731
    job = scheduler.add(work, name="job", expires="1h")
    job.schedule()
    box.advance("1d")
    job.resume()
    box.advance()
    assert outcomes(job) == ["stopped", "ok"]


def test_a_task_that_the_budget_keeps_stopping_with_no_progress_is_reported(
    scheduler, box, problems
):
    @scheduler.task(every="1m")
    def endless():
        while True:
            current_run().checkpoint()

    for minutes in range(0, 25, 5):
        box.now = START + timedelta(minutes=minutes)
        terms = scheduler.dispatcher.terms("request", deadline=time.monotonic() + 0.1)
        list(scheduler.dispatcher.engine.run_due(terms, "after-response", is_awaited=False))
    assert [problem.kind for problem in problems] == ["overdue"]


def test_a_job_that_arrives_during_its_tasks_run_needs_no_further_request(scheduler):
    release = threading.Event()
    task = scheduler.add(lambda: release.wait(60), name="task", every="1h")
    scheduler.poke()
    wait_for(lambda: task.status().running)
    Scheduler(str(scheduler.dispatcher.site.store)).add(print, name="task").schedule()
    release.set()
    wait_for(lambda: outcomes(task) == ["ok", "ok"])


def test_at_exit_runs_are_stopped_before_executors_refuse_their_work(tmp_path):
    code = """
        import sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from piggycron import Scheduler, current_run
        scheduler, pool, begun = Scheduler(sys.argv[1]), ThreadPoolExecutor(), threading.Event()
        send = lambda n: begun.set() or pool.submit(time.sleep, 0.01).result()
        work = lambda: current_run().each(range(9999), send, in_doubt="skip")
        scheduler.add(work, name="task").schedule()
        scheduler.poke()
        begun.wait(60)
    """
    assert python(code, tmp_path).stderr.splitlines()[1:] == []  # the first is of the new store
    [status] = Scheduler(tmp_path).status()
    assert status.last_outcome == "stopped" and "failed" not in status.progress
