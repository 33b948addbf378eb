"""Locks, time zones, paths, the doctor and the command line, on every system."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from anywhere import kill, only_windows
from support import lines, python, running, wait_for

from piggycron import Scheduler, StoreError
from piggycron._doctor import examine
from piggycron.testing import sandbox

SITE = """
import os, signal, time
from pathlib import Path
from piggycron import Scheduler, current_run

HERE = Path(__file__).parent
scheduler = Scheduler(HERE / "store")
scheduler.add(lambda: "\\u0441\\u0447\\u0451\\u0442", name="feed", every="1h")

@scheduler.task
def held():
    (HERE / "pid").write_text(f"{os.getpid()}\\n")
    time.sleep(60)

@scheduler.task
def interrupted():
    signal.raise_signal(signal.SIGINT)
    while "DEAF" in os.environ or not current_run().checkpoint():
        time.sleep(0.01)
"""
PIGGYCRON = shutil.which("piggycron", path=sysconfig.get_path("scripts"))


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "mysite.py").write_text(SITE)

    def cli(*args, **environ):
        command = [PIGGYCRON, "--app", tmp_path / "mysite.py", *args]
        options = {"cwd": tmp_path, "env": {**os.environ, **environ}, "timeout": 60}
        return subprocess.run(command, capture_output=True, text=True, **options)

    return cli


def test_a_lock_keeps_others_out_until_its_holder_is_killed(cli, tmp_path):
    with running(
        [sys.executable, "-m", "piggycron", "--app", "mysite", "run", "held"], cwd=tmp_path
    ):
        [pid] = wait_for(lambda: lines(tmp_path / "pid"))
        assert cli("run", "held").returncode == 3
        kill(pid)
    cli("run")
    assert "interrupted" in cli("history", "held").stdout


def test_a_result_that_the_outputs_encoding_lacks_is_escaped(cli):
    done = cli("run", "feed", PYTHONIOENCODING="cp1252:surrogateescape")  # as Windows has it
    assert "\\u0441\\u0447" in done.stdout


def test_ctrl_c_stops_a_run_at_its_checkpoint(cli):
    assert "stopped" in cli("run", "interrupted").stdout


def test_ctrl_c_ends_a_run_that_reaches_no_checkpoint(cli):
    assert cli("run", "interrupted", DEAF="1").returncode != 0


def test_a_pattern_is_not_expanded_in_the_working_folder(cli, tmp_path):
    assert "there is no task '*.py'" in cli("status", "*.py").stderr


def test_the_doctor_finds_nothing_wrong_also_from_several_threads_at_once(scheduler):
    scheduler.run_due()
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda _: list(examine(scheduler)), range(3)))
    findings = [finding for report in reports for finding in report]
    assert [finding.check for finding in findings].count("lock") == 3
    # A temporary folder may well be in memory.
    assert [f.message for f in findings if f.level != "ok" and f.check != "file system"] == []


def test_a_cron_task_keeps_its_local_time_across_daylight_saving(scheduler):
    scheduler.add(print, cron="0 8 * * *", timezone="europe/berlin")
    with sandbox(scheduler, now=datetime(2030, 3, 30, tzinfo=UTC)) as box:
        assert [run.started.astimezone(UTC).hour for run in box.advance("2 days")] == [7, 6]


def test_a_config_file_takes_the_systems_own_paths(tmp_path):
    (tmp_path / "site.toml").write_text(f"store = '{tmp_path / 'a b' / 'счёт'}'", encoding="utf-8")
    scheduler = Scheduler.from_toml(tmp_path / "site.toml")
    scheduler.pause()
    scheduler.stop()
    assert (tmp_path / "a b/счёт/piggycron.sqlite3").exists()


def test_a_copy_of_the_site_can_be_made_while_its_store_is_open(scheduler, tmp_path):
    scheduler.add(lambda: shutil.copytree(tmp_path / "store", tmp_path / "copy"), name="copy")
    scheduler.tasks["copy"].schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]


def test_a_sites_own_tests_leave_its_store_alone(tmp_path):
    (tmp_path / "mysite.py").write_text(SITE)
    (tmp_path / "test_site.py").write_text(
        "from mysite import held\n"
        "def test_one(): held.schedule(); assert len(held.jobs()) == 1\n"
        "test_two = test_one\n"
    )
    done = python("import pytest; pytest.main(['-q', '-p', 'no:django'])", cwd=tmp_path)
    assert "2 passed" in done.stdout
    assert not (tmp_path / "store").exists()


@only_windows
def test_a_store_on_a_missing_drive_is_a_clear_error():
    scheduler = Scheduler("Q:\\site\\store")
    with pytest.raises(StoreError, match="cannot use the store"):
        scheduler.pause()
    assert next(examine(scheduler)).message == "Q:\\ does not exist"
