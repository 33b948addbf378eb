"""The default store, when its folder or its disk goes wrong."""

import errno
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from disks import fill, small_disk
from support import errors, health, hello, outcomes, poke, python, settle, visit, wait_for

from piggycron import Scheduler, SchedulerMiddleware, StoreError, current_run
from piggycron._doctor import examine
from piggycron.tasks import delete_old_files


@contextmanager
def corrupt(folder, request):
    file = folder / "piggycron.sqlite3"
    good, garbage = file.read_bytes(), b"not a database " * 1000
    file.write_bytes(garbage)
    yield
    assert file.read_bytes() == garbage
    file.write_bytes(good)


@contextmanager
def locked(folder, request):
    request.getfixturevalue("monkeypatch").setattr("piggycron._store.store.PATIENCE", 0.05)
    with closing(sqlite3.connect(folder / "piggycron.sqlite3")) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def read_only(folder, request):
    if os.geteuid() == 0:  # root ignores permissions
        request.getfixturevalue("mount")(folder, "-o", "bind,ro", folder)
        yield
        subprocess.run(["mount", "-o", "remount,bind,rw", folder], check=True)
    else:
        subprocess.run(["chmod", "-R", "u-w", folder], check=True)
        yield
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


@contextmanager
def refusing_locks(folder, request):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcntl.flock", flock)
        yield


@pytest.mark.parametrize("fault", [corrupt, locked, read_only, refusing_locks])
def test_the_site_serves_one_error_is_logged_and_work_resumes(
    scheduler, tmp_path, caplog, request, fault
):
    runs = []
    for name in "abc":
        scheduler.add(lambda: runs.append(1), name=name, every="1ms")
    app = SchedulerMiddleware(hello, scheduler)
    scheduler.run_due()
    with fault(tmp_path / "store", request):
        for _ in range(4):
            scheduler.dispatcher.gate.wake()
            assert visit(app) == [b"hello"]
            settle(scheduler)
        assert len(runs) == 3
        [error] = errors(caplog)
        assert f"cannot use the store {tmp_path}/store" in error
        assert "error" in [finding.level for finding in examine(scheduler)]
    poke(scheduler)
    assert len(runs) >= 6


def test_a_second_outage_is_logged_too(scheduler, tmp_path, caplog, request):
    scheduler.add(lambda: None, name="task", every="1h")
    for _ in range(2):
        poke(scheduler)
        with corrupt(tmp_path / "store", request):
            poke(scheduler)
    assert len(errors(caplog)) == 2


def test_a_deleted_store_is_reported_once_and_made_again(scheduler, tmp_path, caplog):
    task = scheduler.add(lambda: None, name="task", every="1h")
    poke(scheduler)
    shutil.rmtree(tmp_path / "store")
    poke(scheduler)
    poke(scheduler)
    [error] = errors(caplog)
    assert "was deleted" in error and outcomes(task) == ["ok"]


def test_a_run_whose_store_is_deleted_stops_at_its_next_checkpoint(scheduler, tmp_path):
    @scheduler.task(every="1h")
    def task():
        shutil.rmtree(tmp_path / "store")
        current_run().checkpoint()
        (tmp_path / "went on").touch()

    with pytest.raises(StoreError):
        scheduler.run_due()
    assert not (tmp_path / "went on").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a part of a folder")
def test_deleting_the_lock_files_lets_no_second_run_start(scheduler, tmp_path):
    other = """
        import sys, piggycron
        scheduler = piggycron.Scheduler(sys.argv[1])
        task = scheduler.add(lambda: None, name="task", retries=1, retry_delay="1ms")
        task.schedule()
        print(len(scheduler.run_due()), task.status().running)
    """

    @scheduler.task(name="task")
    def task():
        for path in (tmp_path / "store").glob("*.lock"):
            path.unlink()
        return python(other, tmp_path / "store").stdout.strip()

    task.schedule()
    assert [run.detail for run in scheduler.run_due()] == ["0 True"]
    assert python(other, tmp_path / "store").stdout == "2 False\n"


def test_the_store_is_private_whatever_the_umask(scheduler, tmp_path):
    scheduler.add(lambda: None, name="../odd/name", every="1h", lock="db")
    umask = os.umask(0)
    try:
        scheduler.run_due()
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "store").stat().st_mode) == 0o700
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "store").iterdir()]
    assert set(modes) == {0o600}


def test_asking_for_the_status_makes_no_store(scheduler, tmp_path):
    task = scheduler.add(print, every="1h")
    assert task.status().last_started is None and task.history() == []
    assert not (tmp_path / "store").exists()


def test_a_store_of_format_1_opens_whole(tmp_path, request):
    with closing(sqlite3.connect(tmp_path / "piggycron.sqlite3")) as db:
        db.executescript((request.path.parent / "store_format_1.sql").read_text())
    scheduler, sent = Scheduler(tmp_path), []
    task = scheduler.add(
        lambda to: current_run().each(
            current_run().step("load", list), sent.append, in_doubt="skip"
        ),
        name="mail",
    )
    assert task.status().paused and outcomes(task) == ["stopped"]
    assert task.jobs()[0].kwargs == {"to": "everyone"}
    task.resume()
    scheduler.run_due()
    assert sent == ["b", "c"]


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_full_disk_does_not_stop_the_cleanup_that_frees_it(tmp_path, mount, kind, caplog):
    disk = small_disk(tmp_path, mount, kind)
    scheduler = Scheduler(disk / "store")
    cleanup = scheduler.add(delete_old_files(disk / "uploads", older_than="1ms"))
    noisy = scheduler.add(lambda: int("x" * 150 + "\n" * 3000), name="noisy", every="1ms")
    mail = scheduler.add(lambda text: None, name="mail")
    cleanup.schedule(key="sweep")
    cleanup.pause()
    scheduler.run_due()
    fill(disk / "uploads")

    # Everything else tries to use up the store's reserve first.
    with pytest.raises(StoreError, match="full"):
        for _ in range(1000):
            mail.schedule(after="1d", kwargs={"text": "x" * 2000})
    noisy.pause()
    assert health(scheduler) == 503
    assert any("no room" in finding.message for finding in examine(scheduler))
    noisy.resume()
    for _ in range(60):
        time.sleep(0.002)
        assert [run.task for run in scheduler.run_due()] == [noisy.name]
    cleanup.resume()
    scheduler.run_due()
    assert os.listdir(disk / "uploads") == [] and outcomes(cleanup) == ["ok"]


def test_a_fork_beside_a_busy_timer_leaves_the_child_a_usable_store(tmp_path):
    code = """
        import os, sys, time
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])
        task = scheduler.add(lambda: None, name="busy", every="1ms")
        scheduler.run_due()
        scheduler.start()
        for _ in range(30):
            time.sleep(0.003)
            if (pid := os.fork()) == 0:
                task.schedule(after="1d")
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        print(task.status().waiting_jobs)
    """
    assert python(code, tmp_path).stdout == "30\n"


def test_an_idle_scheduler_stops_without_sleeping(scheduler, monkeypatch):
    task = scheduler.add(lambda: None, name="task", every="1h")
    poke(scheduler)
    wait_for(task.history)
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited"))
    scheduler.stop()
