"""Stores that version 0.1.0 really wrote, and its workers beside ours during a deploy."""

import os
import random
import shutil
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from disks import fill, small_disk
from support import ROOT, lines, outcomes, python, require, running_python, wait_for

from piggycron import Scheduler, StoreError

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
    def held(n):
        current_run().step("first", lambda: note(f"held {n}"))
        while not (folder / "go").exists():
            if (folder / "ordered").exists():  # so that we see several orders at once
                current_run().checkpoint()
            time.sleep(0.01)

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


@pytest.fixture
def deploying(old_version, store, tmp_path):
    """Our scheduler, and a way to run the old version's code, while its worker is in a run."""

    def as_old(code):
        code = f"{SITE}scheduler = declare(*sys.argv[1:])\ntasks = scheduler.tasks\n{code}"
        done = python(code, store, tmp_path, env=old_version)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    as_old("tasks['failed'].schedule(key='old'); tasks['waiting'].pause()")
    scheduler = new_site(store, tmp_path)
    with old_worker_in_a_run(old_version, store, tmp_path, "plain") as worker:
        scheduler.status()

        def finish():
            (tmp_path / "release").touch()
            assert worker.wait(60) == 0

        yield scheduler, as_old, finish
    scheduler.stop()


BY_HAND = """
from piggycron._cli import _run_by_hand
_run_by_hand(scheduler, tasks[{!r}], bool)
"""


def test_the_old_versions_pauses_and_resumes_take_effect(deploying):
    scheduler, as_old, finish = deploying

    def paused():
        return {status.name for status in scheduler.status() if status.paused}

    assert paused() == {"waiting", "mailing"}
    scheduler.tasks["hourly"].pause()
    scheduler.add(print, name="only ours").pause()
    as_old("for name in ('waiting', 'hourly', 'only ours'): scheduler._find(name).resume()")
    assert paused() == {"mailing"}
    as_old("scheduler.pause()")
    assert paused() == set(scheduler.tasks)
    as_old("scheduler.resume(); assert scheduler.run_due() == []")
    assert paused() == {"mailing"}
    as_old("tasks['mailing'].resume(); tasks['yearly'].pause()")
    finish()
    assert paused() == {"yearly"}


def test_the_old_versions_orders_reach_the_jobs_of_both_versions(deploying, tmp_path):
    scheduler, as_old, finish = deploying
    failed, waiting = scheduler.tasks["failed"], scheduler.tasks["waiting"]
    failed.schedule(key="new")
    failed.schedule(key="dropped")
    scheduler.run_due()
    for key in ("cancelled", "replaced", "kept"):
        waiting.schedule(key=key, kwargs={"n": key})
    answers = as_old("""
print(*map(tasks["failed"].retry, ["old", "new", "unknown"]), tasks["failed"].cancel("dropped"))
print(tasks["waiting"].cancel("cancelled"), tasks["waiting"].retry("kept"))
tasks["waiting"].schedule(key="replaced", kwargs={"n": "replacement"})
tasks["waiting"].resume()
""")
    assert answers == ["True", "True", "False", "True", "True", "False"]
    assert (failed.status().waiting_jobs, failed.status().failed_jobs) == (2, 0)
    before = lines(tmp_path / "done")
    (tmp_path / "mended").touch()
    finish()
    scheduler.run_due()
    assert sorted(lines(tmp_path / "done")[len(before) :]) == ["chained", "kept", "replacement"]
    assert [failed.job(key).state for key in ("old", "new")] == ["done", "done"]
    assert (failed.status().failed_jobs, waiting.status().waiting_jobs) == (0, 0)


@pytest.mark.parametrize(
    "order", ["tasks['mailing']._request_run()", BY_HAND.format("mailing")], ids=["page", "command"]
)
def test_the_old_versions_run_now_takes_up_a_half_done_job(deploying, tmp_path, order):
    scheduler, as_old, finish = deploying
    before = lines(tmp_path / "done")
    as_old(order)
    scheduler.run_due()
    finish()
    scheduler.run_due()
    assert lines(tmp_path / "done")[len(before) :] == ["c", "d"]
    assert outcomes(scheduler.tasks["mailing"]) == ["stopped", "ok"]
    assert scheduler.tasks["mailing"].status().next_due > datetime.now(UTC) + timedelta(hours=23)


def test_a_run_that_the_old_command_line_starts_later_is_waited_for(
    deploying, old_version, store, tmp_path
):
    scheduler, as_old, finish = deploying
    as_old(BY_HAND.format("hourly"))
    scheduler.tasks["hourly"].schedule()
    scheduler.run_due()
    code = f"""{SITE}
scheduler = declare(*sys.argv[1:])
tasks = scheduler.tasks
tasks["hourly"]._spec = tasks["hourly"]._spec._replace(func=lambda: print(flush=True) or input())
{BY_HAND.format("hourly")}"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running_python(code, store, tmp_path, env=old_version, **pipes) as by_hand:
        by_hand.stdout.readline()
        finish()
        assert scheduler.tasks["hourly"].status().running
        by_hand.communicate(b"\n", timeout=60)
        assert by_hand.returncode == 0
    scheduler.run_due()
    assert outcomes(scheduler.tasks["hourly"]) == ["ok"] * 4
    assert lines(tmp_path / "done").count("hourly") == 3


CANCEL_AND_SCHEDULE = "cancel('k'); tasks['held'].schedule(key='k', kwargs={'n': 2})"


@pytest.mark.parametrize(
    ("order", "history", "work"),
    [
        ("cancel('k')", ["cancelled"], ["held 1"]),
        ("schedule(key='k', kwargs={'n': 2})", ["stopped", "ok", "ok"], ["held 1", "held 2"]),
        (CANCEL_AND_SCHEDULE, ["cancelled", "ok"], ["held 1", "held 2"]),
    ],
    ids=["cancel", "schedule", "both"],
)
def test_the_old_versions_orders_reach_a_job_that_we_are_running(
    deploying, tmp_path, order, history, work
):
    scheduler, as_old, _ = deploying
    held = scheduler.tasks["held"]
    held.schedule(key="k", kwargs={"n": 1})
    scheduler.poke()
    wait_for(lambda: "held 1" in lines(tmp_path / "done"))
    as_old(f"tasks['held'].{order}; tasks['held'].pause()")
    (tmp_path / "ordered").touch()
    wait_for(lambda: outcomes(held))
    (tmp_path / "go").touch()
    as_old("tasks['held'].resume()")
    wait_for(lambda: scheduler.run_due() is None or outcomes(held) == history)
    assert [line for line in lines(tmp_path / "done") if "held" in line] == work


def test_a_run_of_ours_that_the_old_version_finds_dead_is_recorded_once(deploying, store, tmp_path):
    scheduler, as_old, _ = deploying
    held = scheduler.tasks["held"]
    held.schedule(key="k", kwargs={"n": 1})
    with running_python(f"{SITE}declare(*sys.argv[1:]).run_due()", store, tmp_path) as ours:
        wait_for(lambda: held.job("k").progress)
        assert as_old("scheduler.run_due(); print(tasks['held'].status().running)") == ["True"]
        ours.kill()
    wait_for(lambda: as_old("scheduler.run_due(); print(len(tasks['held'].history()))") == ["1"])
    (tmp_path / "go").touch()
    wait_for(lambda: scheduler.run_due() is None or held.job("k").state == "done")
    assert outcomes(held) == ["interrupted", "ok"]
    assert lines(tmp_path / "done").count("held 1") == 1


def test_a_task_runs_one_job_at_a_time_until_the_old_worker_has_finished(deploying):
    scheduler, _, finish = deploying
    release = threading.Event()
    task = scheduler.add(lambda: release.wait(60), name="wide", concurrency=3)
    task.schedule_many([{}] * 3)
    scheduler.start()
    wait_for(lambda: task.status().running)
    release.wait(0.3)  # in which the others would start
    assert task.status().running_jobs == 1
    finish()
    wait_for(lambda: scheduler.dispatcher.gate.wake() or task.status().running_jobs == 3)
    release.set()


def test_a_job_that_the_old_version_cancels_is_not_retried_when_its_worker_is_killed(
    old_version, store, tmp_path
):
    scheduler = new_site(store, tmp_path)
    slow = scheduler.tasks["slow"]
    with old_worker_in_a_run(old_version, store, tmp_path, "plain") as old:
        assert slow.status().running
        code = SITE + "declare(*sys.argv[1:]).tasks['slow'].cancel('k')"
        assert python(code, store, tmp_path, env=old_version).returncode == 0
        old.kill()
    (tmp_path / "release").touch()
    wait_for(lambda: scheduler.run_due() is None or slow.job("k").state == "cancelled")
    assert outcomes(slow) == ["interrupted"]


FULL_SITE = """
import os, sys
from piggycron import Scheduler, StoreError
from piggycron.tasks import delete_old_files

def declare(disk):
    scheduler = Scheduler(f"{disk}/store")
    scheduler.add(delete_old_files(f"{disk}/uploads", older_than="1ms"), name="cleanup", every="1h")
    scheduler.add(lambda: int("x" * 150), name="noisy")
    scheduler.add(lambda text: None, name="mail")
    scheduler.add(lambda: os.kill(os.getpid(), 9), name="killed")
    for number in range(10):
        scheduler.add(lambda: "done", name=f"task {number}")
    return scheduler
"""
FULL_LIFE = """
import logging
logging.disable()
scheduler = declare(sys.argv[1])
tasks, jobs = scheduler.tasks, int(sys.argv[2])
scheduler.run_due()
for name, task in tasks.items():
    for _ in range(100 * name.startswith(("task", "noisy"))):
        task.schedule(key="k")
        scheduler.run_due()
for number in range(jobs):
    tasks["mail"].schedule(after="1d", key=f"job {number}", kwargs={"text": "x" * 50})
print(flush=True)
input()
try:  # the disk is full by now, and the site uses up all that format 1 lets it
    while True:
        tasks["mail"].schedule(after="1d", key=f"job {jobs}", kwargs={"text": "x" * 2000})
        jobs += 1
except StoreError:
    print(jobs, len(scheduler.history(5000)), flush=True)
tasks["killed"]._request_run()
scheduler.run_due()
"""


def at_its_quota(old_version, disk, jobs):
    """Our scheduler on the old version's store, and how many jobs and runs that has."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": old_version}
    with running_python(FULL_SITE + FULL_LIFE, disk, jobs, **pipes) as old:
        old.stdout.readline()
        fill(disk / "uploads")
        jobs, runs = map(int, old.communicate(b"\n", timeout=60)[0].split())
        assert old.returncode == -9
    names = {}
    exec(FULL_SITE, names)
    return names["declare"](disk), jobs, runs


def format_of(disk):
    with closing(sqlite3.connect(disk / "store/piggycron.sqlite3")) as db:
        return db.execute("SELECT version FROM piggycron_site").fetchone()[0]


def assert_cleans_up_and_is_whole(scheduler, disk, jobs, runs):
    scheduler.dispatcher.site.store.clock = lambda: time.time() + 3700
    assert [(run.task, run.outcome) for run in scheduler.run_due()] == [("cleanup", "ok")]
    assert os.listdir(disk / "uploads") == []
    mail = scheduler.tasks["mail"]
    assert mail.status().waiting_jobs == len(mail.jobs(limit=10_000)) == jobs
    assert mail.job("job 7").kwargs == {"text": "x" * 50}
    assert outcomes(scheduler.tasks["killed"]) == ["interrupted"]
    assert len([run for run in scheduler.history(5000) if run.task != "cleanup"]) == runs
    assert format_of(disk) == 2


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_an_ordinary_store_migrates_on_a_full_disk(old_version, tmp_path, mount, kind):
    disk = small_disk(tmp_path, mount, kind)
    scheduler, jobs, runs = at_its_quota(old_version, disk, 50)
    assert scheduler.tasks["mail"].status().waiting_jobs == jobs
    assert format_of(disk) == 2
    assert_cleans_up_and_is_whole(scheduler, disk, jobs, runs)


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_the_cleanup_runs_while_a_large_store_waits_for_room_to_migrate(
    old_version, tmp_path, mount, kind
):
    disk = small_disk(tmp_path, mount, kind)
    scheduler, jobs, runs = at_its_quota(old_version, disk, 3000)
    for ask in (scheduler.status, lambda: scheduler.tasks["mail"].cancel("job 999")):
        with pytest.raises(StoreError, match="too full to finish its upgrade"):
            ask()
    refused = python(FULL_SITE + "declare(sys.argv[1]).pause()", disk, env=old_version)
    assert "from a newer piggycron" in refused.stderr
    assert_cleans_up_and_is_whole(scheduler, disk, jobs, runs)


def test_the_cleanup_runs_though_the_site_takes_all_room_that_the_migration_frees(
    old_version, tmp_path, mount, monkeypatch
):
    disk, truncate = small_disk(tmp_path, mount, "tmpfs"), os.truncate
    scheduler, jobs, runs = at_its_quota(old_version, disk, 50)

    def truncate_and_fill(path, size):
        truncate(path, size)
        with suppress(OSError), open(disk / "uploads/filler1", "ab", buffering=0) as file:
            while file.write(bytes(512)):
                pass

    monkeypatch.setattr("os.truncate", truncate_and_fill)
    assert_cleans_up_and_is_whole(scheduler, disk, jobs, runs)


def test_a_migration_on_a_full_disk_survives_a_kill_at_any_point(old_version, tmp_path, mount):
    disk, statements = small_disk(tmp_path, mount, "tmpfs"), 0
    scheduler, jobs, runs = at_its_quota(old_version, disk, 50)
    code = FULL_SITE + KILLED_MIGRATION.replace("*sys.argv[1:3]", "sys.argv[1]")
    while (done := python(code, disk, "", statements)).returncode:
        assert done.returncode == -9, done.stderr
        statements += 23
    assert_cleans_up_and_is_whole(scheduler, disk, jobs, runs)


def test_a_full_disk_does_not_cost_an_old_worker_its_run(old_version, tmp_path, mount):
    disk = small_disk(tmp_path, mount, "tmpfs")
    store = disk / "store"
    code = "for n in range(3000): waiting.schedule(after='1d', kwargs={'n': n})"
    code = f"{SITE}waiting = declare(*sys.argv[1:]).tasks['waiting']\n{code}"
    python(code, store, tmp_path, env=old_version)
    scheduler = new_site(store, tmp_path)
    with old_worker_in_a_run(old_version, store, tmp_path, "plain") as old:
        fill(disk / "uploads")
        with pytest.raises(StoreError, match="too full to finish its upgrade"):
            scheduler.run_due()
        shutil.rmtree(disk / "uploads")
        (tmp_path / "release").touch()
        assert old.wait(60) == 0
    assert outcomes(scheduler.tasks["slow"]) == ["ok"]
    assert scheduler.tasks["waiting"].status().waiting_jobs >= 3000


OLD_ORDERS = """
tasks = declare(*sys.argv[1:]).tasks
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def test_orders_from_both_versions_in_any_mix_come_out_as_from_one(
    deploying, old_version, store, tmp_path
):
    scheduler, _, finish = deploying
    (tmp_path / "alone").mkdir()
    alone, rng = new_site(tmp_path / "alone", tmp_path / "alone"), random.Random(12)
    alone.tasks["waiting"].pause()
    alone.tasks["failed"].schedule(key="old")
    alone.run_due()

    def state(site):
        statuses = [site.tasks[name].status() for name in ("waiting", "failed")]
        jobs = [site.tasks[name].job(key) for name in ("waiting", "failed") for key in "abc"]
        return [(status.paused, status.waiting_jobs, status.failed_jobs) for status in statuses], [
            (job.state, job.kwargs) if job and job.state in ("waiting", "failed") else None
            for job in jobs
        ]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with running_python(SITE + OLD_ORDERS, store, tmp_path, env=old_version, **pipes) as old:
        for number in range(120):
            name, key = rng.choice(["waiting", "failed"]), repr(rng.choice("abc"))
            kwargs = {"n": number} if name == "waiting" else {}
            calls = [f"schedule(key={key}, kwargs={kwargs})", f"retry({key})"] * 2
            call = rng.choice([*calls, f"cancel({key})", "pause()", "resume()", "resume()"])
            order = f"tasks[{name!r}].{call}"
            if rng.random() < 0.7:
                print(order, file=old.stdin)
                answer = old.stdout.readline().strip()
            else:
                answer = str(eval(order, {"tasks": scheduler.tasks}))
            assert answer == str(eval(order, {"tasks": alone.tasks})), order
            if rng.random() < 0.2:
                assert state(scheduler) == state(alone)
                scheduler.run_due()
                alone.run_due()
    assert state(scheduler) == state(alone)
    finish()
    assert scheduler.tasks["waiting"].cancel("chained")
    assert state(scheduler) == state(alone)
