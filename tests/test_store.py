"""What every kind of store must do. Each test runs on SQLite and on each database server."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from support import START, lines, outcomes, poke, python, running_python, settle, wait_for

from piggycron import Scheduler, StoreError, current_run


@contextmanager
def held(scheduler, **options):
    """A task that is running, and goes on until the block ends."""
    started, release = threading.Event(), threading.Event()
    task = scheduler.add(lambda: started.set() or release.wait(60), **{"every": "1h", **options})
    scheduler.poke()
    assert started.wait(40)
    try:
        yield task
    finally:
        release.set()
        settle(scheduler)


def test_a_run_is_recorded_and_remembered_by_the_next_process(site, store):
    site.add(lambda: "42 rows \U0001f437\x00\udcff", name="task", every="1h")
    [run] = site.run_due()
    assert (run.outcome, run.trigger, run.attempt) == ("ok", "run_due", 1)
    assert run.detail == "42 rows \U0001f437\\x00\\udcff" and run.duration >= 0
    restarted = Scheduler(store)
    task = restarted.add(print, name="task", every="1h")
    assert restarted.run_due() == [] and task.history() == restarted.history() == [run]
    status = task.status()
    assert (status.last_started, status.last_success) == (run.started, run.started)
    assert abs(status.next_due - run.due_at - timedelta(hours=1)) < timedelta(milliseconds=1)


@pytest.mark.parametrize("func", [lambda: 1 / 0, lambda: sys.exit(3)])
def test_a_failure_is_recorded_logged_and_reported_and_harms_no_other(site, problems, caplog, func):
    bad = site.add(func, name="bad", every="1h")
    good = site.add(lambda: None, name="good", every="1h")
    poke(site)
    poke(site)
    assert (outcomes(bad), outcomes(good)) == (["failed"], ["ok"])
    assert bad.status().failing and "task 'bad' failed" in caplog.text
    assert [(problem.task, problem.kind) for problem in problems] == [("bad", "failed")]
    assert problems[0].detail == bad.history()[0].detail and "Traceback" in problems[0].detail


def test_eight_processes_that_meet_an_empty_store_run_a_due_task_once(store, tmp_path):
    code = """
        import sys
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])
        scheduler.add(lambda: print("ran", file=open(sys.argv[2], "a")), name="t", every="1h")
        print(flush=True)
        sys.stdin.read()
        scheduler.run_due()
    """
    with ExitStack() as stack:
        workers = [
            stack.enter_context(running_python(code, store, tmp_path / "ran", stdin=-1, stdout=-1))
            for _ in range(8)
        ]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
        assert [worker.wait(60) for worker in workers] == [0] * 8
    assert lines(tmp_path / "ran") == ["ran"]


def test_pauses_are_stored_so_that_every_worker_obeys(site, store):
    site.add(lambda: None, name="a", every="1h")
    site.add(lambda: None, name="b", every="1h")
    other = Scheduler(store)
    other.add(print, name="a").pause()
    other.pause()
    assert site.run_due() == [] and all(status.paused for status in site.status())
    other.resume()
    assert [run.task for run in site.run_due()] == ["b"]
    other.tasks["a"].resume()
    assert [run.task for run in site.run_due()] == ["a"]


def test_a_shared_lock_holds_site_wide_and_delays_no_other_task(site, store):
    other = Scheduler(store)
    other.add(lambda: None, name="same lock", every="1h", lock="db")
    other.add(lambda: None, name="other lock", every="1h", lock="DB")
    with held(site, name="holder", lock="db") as holder:
        assert [run.task for run in other.run_due()] == ["other lock"]
        assert holder.status().running
    assert [run.task for run in other.run_due()] == ["same lock"]


def test_a_run_past_its_timeout_is_stuck_reported_once_and_keeps_its_lock(site, store, problems):
    other = Scheduler(store, on_problem=problems.append)
    other.add(pytest.fail, name="hung", every="1ms", timeout="50ms")
    with held(site, name="hung", every="1ms", timeout="50ms") as task:
        wait_for(lambda: task.status().stuck)
        assert other.run_due() == other.run_due() == site.run_due() == []
        assert [problem.kind for problem in problems] == ["stuck"]


def test_a_killed_run_is_found_reported_and_not_restarted(site, store, problems, caplog):
    code = """
        import os, sys
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])
        scheduler.add(lambda: os.kill(os.getpid(), 9), name="task", every="1h")
        scheduler.run_due()
    """
    assert python(code, store).returncode == -9
    task = site.add(pytest.fail, name="task", every="1h")
    wait_for(lambda: task.status().last_outcome == "interrupted")
    assert site.run_due() == site.run_due() == []
    assert outcomes(task) == [problem.kind for problem in problems] == ["interrupted"]
    assert "task 'task' interrupted" in caplog.text and task.status().next_due > datetime.now(UTC)


def test_a_forked_child_neither_records_the_run_nor_keeps_its_lock(site, store, tmp_path):
    code = """
        import os, sys
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])

        @scheduler.task(every="1h")
        def returns():
            if pid := os.fork():
                return f"child left with {os.waitpid(pid, 0)[1]}"

        @scheduler.task
        def lingers():
            if os.fork() == 0:
                sys.stdin.read()
            else:
                os.kill(os.getpid(), 9)

        scheduler.run_due()
        lingers.schedule()
        scheduler.run_due()
    """
    lingers = site.add(print, name="lingers")
    with running_python(code, store, stdin=-1) as parent:
        assert parent.wait(60) == -9
        wait_for(lambda: site.run_due() or outcomes(lingers) == ["interrupted"])
    assert [run.detail for run in site.history() if run.task == "returns"] == ["child left with 0"]


def test_one_off_jobs_run_in_order_with_their_arguments_and_later_ones_wait(site):
    seen = []
    task = site.add(lambda n: seen.append((current_run().key, n)), name="task")
    keys = [task.schedule(kwargs={"n": n}) for n in range(5)]
    later = START.replace(year=2100)
    task.schedule(at=later, key="later", kwargs={"n": "\U0001f437"})
    site.run_due()
    assert seen == list(zip(keys, range(5), strict=True))
    [job] = task.jobs()
    assert (job.key, job.due_at, job.kwargs) == ("later", later, {"n": "\U0001f437"})
    assert (task.cancel("later"), task.cancel("later"), task.jobs()) == (True, False, [])


def test_keys_compare_exactly(site):
    task = site.add(lambda: None, name="task")
    keys = [
        "a",
        "A",
        "a ",
        "\xe4",
        "a\u0308",
        "\U0001f437",
        "\U0001f416",
        "%s?'\\",
        "\U0001f437" * 255,
    ]
    for key in keys * 2:
        task.schedule(key=key)
    assert sorted(run.key for run in site.run_due()) == sorted(keys)


def test_the_same_key_replaces_the_job_even_while_an_earlier_one_runs(site):
    @site.task
    def count(n):
        if n < 3:
            count.schedule(key="k", kwargs={"n": n + 1})
        current_run().checkpoint()
        return 1 / (n - 2)

    count.schedule(key="k", kwargs={"n": 0})
    count.schedule(key="k", kwargs={"n": 1})
    assert [run.outcome for _ in range(4) for run in site.run_due()] == ["ok", "failed", "ok"]
    assert count.jobs() == count.jobs(failed=True) == []


def test_concurrent_callers_leave_one_job_for_one_key(site):
    task = site.add(lambda n: None, name="task")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: task.schedule(key="k", kwargs={"n": n}), range(30)))
    assert task.status().waiting_jobs == 1


def test_a_job_that_fails_for_good_is_kept_until_retried_or_cancelled(site, store):
    task = site.add(lambda: 1 / 0, name="task", retries=1, retry_delay="1ms")
    task.schedule(key="a")
    task.schedule(key="b")
    wait_for(lambda: site.run_due() is None or task.status().failed_jobs == 2)
    assert outcomes(task) == ["failed"] * 4 and site.run_due() == []
    assert "ZeroDivisionError" in task.jobs(failed=True)[0].error
    mended = Scheduler(store)
    task = mended.add(lambda: None, name="task")
    assert task.retry("a") and not task.retry("a") and task.cancel("b")
    assert [(run.key, run.outcome) for run in mended.run_due()] == [("a", "ok")]


def test_a_retry_skips_finished_steps_and_takes_only_the_failed_items(site):
    calls = []

    def send(item):
        calls.append(item)
        assert item != 2 or current_run().attempt > 1, "mailbox full"

    @site.task(retries=1, retry_delay="1ms")
    def job():
        items = current_run().step("load", lambda n: calls.append("load") or tuple(range(n)), 4)
        assert items == [0, 1, 2, 3]
        current_run().each(items, send, in_doubt="skip")

    job.schedule()
    [run] = site.run_due()
    assert "4 of 4 items, 1 failed: '2': AssertionError: mailbox full" in run.summary
    assert job.status().progress == "4 of 4 items, 1 failed"
    wait_for(site.run_due)
    assert calls == ["load", 0, 1, 2, 3, 2] and outcomes(job) == ["failed", "ok"]
    assert job.status().progress is None
    with site.dispatcher.site.store.read() as db:
        assert db.execute("SELECT * FROM piggycron_progress") == []


def test_a_pause_stops_a_run_at_a_checkpoint_and_it_resumes_with_no_retry(site, problems):
    done = []

    @site.task(every="1h")
    def job():
        with suppress(Exception):
            current_run().each(
                range(5), lambda n: done.append(n) or (n == 2 and job.pause()), in_doubt="repeat"
            )

    site.run_due()
    assert done == [0, 1, 2] and job.status().progress == "3 of 5 items"
    job.resume()
    site.run_due()
    assert done == [0, 1, 2, 3, 4] and outcomes(job) == ["stopped", "ok"] and not problems


def test_a_store_from_a_newer_version_is_refused(site):
    site.add(pytest.fail, name="task", every="1h")
    with site.dispatcher.site.store.write() as db:
        db.execute("UPDATE piggycron_site SET version = 3")
    for use in (site.run_due, site.status, site.pause):
        with pytest.raises(StoreError, match="newer piggycron"):
            use()


def test_a_job_that_replaces_itself_and_is_stopped_still_finishes(site):
    done = []

    def send(item):
        done.append((current_run().key, item))
        if item == 0:
            chain.pause()

    @site.task
    def chain():
        chain.schedule(after="1d", key="k")
        current_run().each(range(3), send, in_doubt="skip")

    chain.schedule(key="k")
    site.run_due()
    chain.resume()
    site.run_due()
    assert done == [("k", 0), ("k", 1), ("k", 2)] and [job.key for job in chain.jobs()] == ["k"]
    assert [(run.key, run.outcome) for run in chain.history()] == [("k", "ok"), ("k", "stopped")]
