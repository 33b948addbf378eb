"""Stores that version 0.1.0 really wrote, and its workers beside ours during a deploy."""

import os
import random
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from support import ROOT, lines, outcomes, python, require, running_python, wait_for

from piggycron import Scheduler

RELEASED = "8440f10"


@pytest.fixture(scope="session")
def old_version(tmp_path_factory):
    """The environment of a process that imports 0.1.0."""
    folder = tmp_path_factory.mktemp("released")
    repository = os.environ.get("PIGGYCRON_TEST_REPOSITORY", ROOT)
    command = ["git", "-C", repository, "archive", "-o", folder / "src.tar", RELEASED, "src"]
    require(subprocess.run(command).returncode == 0, "a clone with the project's history")
    subprocess.run(["tar", "-xf", "src.tar"], cwd=folder, check=True)
    return {**os.environ, "PYTHONPATH": str(folder / "src")}


SITE = """
import os, sys, time
from pathlib import Path
from piggycron import Scheduler, current_run

def declare(store, folder):
    scheduler, folder = Scheduler(store), Path(folder)

    def note(text):
        with open(folder / "done", "a") as file:
            print(text, file=file)

    def hold():
        (folder / "holding").touch()
        while not (folder / "release").exists():
            time.sleep(0.01)

    @scheduler.task(cron="0 7 1 1 *", timezone="Asia/Tokyo")
    def yearly(): ...

    scheduler.add(lambda: note("hourly"), name="hourly", every="1h")
    scheduler.add(lambda n: note(n), name="waiting")
    scheduler.add(lambda: 1 / (folder / "mended").exists(), name="failed")
    scheduler.add(lambda: 1 / 0, name="retrying", every="1d", retries=1, retry_delay="1h")

    @scheduler.task(every="1d")
    def mailing():
        def send(address):
            note(address)
            if address == "b":
                mailing.pause()
        addresses = current_run().step("load", lambda: note("load") or list("abcd"))
        current_run().each(addresses, send, in_doubt="skip")

    @scheduler.task
    def killed():
        send = lambda n: note(n) or (n == "y" and os.kill(os.getpid(), 9))
        current_run().each(["x", "y", "z"], send, in_doubt="skip")

    @scheduler.task(retries=3, retry_delay="1ms")
    def slow(how):
        def work(n):
            note(f"slow {n}")
            if n == 0:
                hold()
                scheduler.tasks["waiting"].schedule(key="chained", kwargs={"n": "chained"})
        if how == "each":
            current_run().each(range(3), work, in_doubt="repeat")
        else:
            work(0)
            assert how != "failing" or current_run().attempt > 1

    return scheduler
"""
OLD_LIFE = """
scheduler = declare(*sys.argv[1:])
tasks = scheduler.tasks
tasks["failed"].schedule(key="broken \\U0001f437")
scheduler.run_due()
for n in range(600):
    tasks["waiting"].schedule(after=f"{n + 1}h", key=f"job {n}", kwargs={"n": n})
tasks["waiting"].schedule(after="30d", key="run-now", kwargs={"n": "mine"})
print([(s.name, s.next_due and s.next_due.timestamp()) for s in scheduler.status()])
runs = scheduler.history()
print([(r.task, r.key, r.outcome, r.detail, r.started.timestamp()) for r in runs], flush=True)
tasks["killed"].schedule(key="k")
scheduler.run_due()
"""


def new_site(store, folder):
    names = {}
    exec(SITE, names)
    return names["declare"](store, folder)


def old_life(old_version, store, folder):
    done = python(SITE + OLD_LIFE, store, folder, env=old_version)
    assert done.returncode == -9, done.stderr
    return [eval(line) for line in done.stdout.splitlines()]


def assert_whole(scheduler, folder, due_times, history):
    tasks = scheduler.tasks
    runs = [
        (r.task, r.key, r.outcome, r.detail, r.started.timestamp()) for r in scheduler.history()
    ]
    assert runs == history
    for name, due in due_times:
        status = tasks[name].status()
        assert name == "killed" or (status.next_due and status.next_due.timestamp()) == due
    assert tasks["waiting"].status().waiting_jobs == len(tasks["waiting"].jobs(limit=1000)) == 601
    assert tasks["waiting"].job("job 599").kwargs == {"n": 599}
    assert tasks["waiting"].job("run-now").state == "waiting"
    assert "ZeroDivisionError" in tasks["failed"].jobs(failed=True)[0].error
    assert tasks["retrying"].status().failing
    assert tasks["mailing"].status().paused
    assert tasks["mailing"].status().progress == "2 of 4 items"

    before = lines(folder / "done")
    (folder / "mended").touch()
    tasks["mailing"].resume()
    assert tasks["failed"].retry("broken \U0001f437")
    wait_for(lambda: scheduler.run_due() is None or outcomes(tasks["killed"])[-1:] == ["ok"])
    assert sorted(lines(folder / "done")[len(before) :]) == ["c", "d", "z"]
    assert outcomes(tasks["failed"]) == ["failed", "ok"]
    assert "'y'" in tasks["killed"].doubts()[0].detail
    assert tasks["mailing"].status().next_due > datetime.now(UTC) + timedelta(hours=23)


def test_a_store_of_format_1_opens_whole(old_version, store, tmp_path):
    facts = old_life(old_version, store, tmp_path)
    assert_whole(new_site(store, tmp_path), tmp_path, *facts)
    refused = python(SITE + "declare(*sys.argv[1:]).run_due()", store, tmp_path, env=old_version)
    assert "from a newer piggycron" in refused.stderr


KILLED_MIGRATION = """
scheduler = declare(*sys.argv[1:3])
connection, left = scheduler.dispatcher.site.store.connection, int(sys.argv[3])
execute = connection.execute

def counted(*statement):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    return execute(*statement)

connection.execute = counted
scheduler.history()
"""


def test_a_migration_survives_a_kill_at_any_point(old_version, store, tmp_path):
    facts, rng, statements = old_life(old_version, store, tmp_path), random.Random(12), 0
    step = int(os.environ.get("PIGGYCRON_TEST_MIGRATION_STEP", 30))
    while (done := python(SITE + KILLED_MIGRATION, store, tmp_path, statements)).returncode:
        assert done.returncode == -9, done.stderr
        statements += rng.randint(1, step)
    assert statements > 50
    assert_whole(new_site(store, tmp_path), tmp_path, *facts)


@contextmanager
def old_worker_in_a_run(old_version, store, folder, how):
    code = """
scheduler = declare(*sys.argv[1:3])
scheduler.run_due()
scheduler.tasks["slow"].schedule(key="k", kwargs={"how": sys.argv[3]})
scheduler.run_due()
"""
    with running_python(SITE + code, store, folder, how, env=old_version) as worker:
        wait_for((folder / "holding").exists)
        yield worker


@pytest.mark.parametrize(
    ("how", "history", "work"),
    [
        ("plain", ["ok"], [0]),
        ("each", ["stopped", "ok"], [0, 1, 2]),
        ("failing", ["failed", "ok"], [0, 0]),
    ],
)
def test_an_old_worker_finishes_its_run_with_no_overlap_and_no_repeat(
    old_version, store, tmp_path, how, history, work
):
    scheduler = new_site(store, tmp_path)
    slow, waiting = scheduler.tasks["slow"], scheduler.tasks["waiting"]
    with old_worker_in_a_run(old_version, store, tmp_path, how) as old:
        waiting.schedule(kwargs={"n": "new"})
        assert [run.task for run in scheduler.run_due()] == ["waiting"]
        assert slow.status().running
        (tmp_path / "release").touch()
        assert old.wait(60) == 0
    wait_for(lambda: scheduler.run_due() is None or outcomes(slow) == history)
    scheduler.run_due()
    done = lines(tmp_path / "done")
    assert [line for line in done if "slow" in line] == [f"slow {n}" for n in work]
    assert done.count("hourly") == 1
    assert "chained" in done
    assert slow.status().waiting_jobs == waiting.status().waiting_jobs == 0
    assert not slow.status().paused


def test_an_old_worker_that_is_killed_after_the_migration_leaves_a_job_to_retry(
    old_version, store, tmp_path
):
    scheduler = new_site(store, tmp_path)
    slow = scheduler.tasks["slow"]
    with old_worker_in_a_run(old_version, store, tmp_path, "plain") as old:
        assert slow.status().running
        old.kill()
    (tmp_path / "release").touch()
    wait_for(lambda: scheduler.run_due() is None or slow.job("k").state == "done")
    assert outcomes(slow) == ["interrupted", "ok"]


def test_a_job_that_is_cancelled_while_an_old_worker_runs_it_does_not_come_back(
    old_version, store, tmp_path
):
    scheduler = new_site(store, tmp_path)
    with old_worker_in_a_run(old_version, store, tmp_path, "each") as old:
        assert scheduler.tasks["slow"].cancel("k")
        (tmp_path / "release").touch()
        assert old.wait(60) == 0
    scheduler.run_due()
    assert outcomes(scheduler.tasks["slow"]) == ["stopped"]


def test_a_migrated_file_gives_back_the_space_that_the_old_version_kept(old_version, tmp_path):
    code = """
        import sys, piggycron
        scheduler = piggycron.Scheduler(sys.argv[1])
        task = scheduler.add(lambda text: None, name="task")
        for _ in range(10):
            task.schedule(kwargs={"text": "x" * 999_000})
        scheduler.run_due()
    """
    python(code, tmp_path, env=old_version)
    assert (tmp_path / "piggycron.sqlite3").stat().st_size > 9e6
    Scheduler(tmp_path).run_due()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.5e6
    assert len(Scheduler(tmp_path).history()) == 10


def test_an_old_workers_cancel_and_pause_count_while_it_can_still_use_the_store(
    old_version, store, tmp_path
):
    scheduler = new_site(store, tmp_path)
    waiting = scheduler.tasks["waiting"]

    def as_old(code):
        code = f"{SITE}waiting = declare(*sys.argv[1:]).tasks['waiting']\n{code}"
        return python(code, store, tmp_path, env=old_version).stdout

    with old_worker_in_a_run(old_version, store, tmp_path, "plain"):
        as_old("for key in 'ab': waiting.schedule(key=key, after='1h', kwargs={'n': 1})")
        assert waiting.status().waiting_jobs == 2
        assert as_old("waiting.pause(); print(waiting.cancel('a'))") == "True\n"
        assert [job.key for job in waiting.jobs()] == ["b"]
        assert (waiting.status().waiting_jobs, waiting.status().paused) == (1, True)
        waiting.resume()
        assert not waiting.status().paused
