import json
import os
import pty
import subprocess
import sys

import pytest
from support import lines, running, wait_for

SITE = """
import os, time
from pathlib import Path
from piggycron import Scheduler, current_run

HERE = Path(__file__).parent
scheduler = Scheduler(os.environ.get("STORE") or HERE / "store")

@scheduler.task(every="1h")
def feed():
    with open(HERE / "runs", "a") as file:
        print("ran", file=file)
    if "NOISY" in os.environ:
        print("noise")
    while (HERE / "hold").exists():
        current_run().checkpoint()
        time.sleep(0.01)
    return "12 items \\x1b[2J"

@scheduler.task
def mail(to):
    raise OSError(f"no route to {to}")

if "MAIL" in os.environ:
    mail.schedule(key="welcome", kwargs={"to": "ann"})
"""
COMMAND = [sys.executable, "-m", "piggycron"]


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "mysite.py").write_text(SITE)

    def cli(*args, code=0, **environ):
        environ = {**os.environ, "PIGGYCRON_APP": "mysite:scheduler", **environ}
        done = subprocess.run(
            [*COMMAND, *args], cwd=tmp_path, env=environ, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return cli


def test_run_is_quiet_and_status_and_history_show_what_it_did(cli):
    assert "made a new store" in cli("pause", "mail")
    assert cli("run") == ""
    assert cli("status").splitlines()[1].split()[:4] == ["feed", "every", "hour", "idle"]
    assert "in 1 hour" in cli("status", "feed")
    assert "12 items \\x1b[2J" in cli("history")
    [run] = json.loads(cli("history", "feed", "--json"))
    assert (run["outcome"], run["trigger"]) == ("ok", "command")
    assert json.loads(cli("status", "--json"))[0]["last_started"] == run["started"]


def test_a_paused_task_runs_only_by_hand_and_keeps_its_schedule(cli, tmp_path):
    cli("pause", "feed")
    cli("run")
    assert lines(tmp_path / "runs") == []
    assert "manual" in cli("run", "feed")
    assert "Still paused by name: feed" in cli("resume")
    cli("resume", "feed")
    cli("run")
    assert len(lines(tmp_path / "runs")) == 2


def test_failed_jobs_can_be_listed_retried_and_cancelled(cli):
    assert "no route to ann" in cli("run", code=1, MAIL="1")
    assert "mail: OSError: no route to ann" in cli("status", code=1)
    assert "task 'mail' is failing" in cli("doctor")
    assert "Traceback" in cli("history", "-v")
    assert "welcome" in cli("jobs", "--failed")
    cli("retry", "mail", "welcome")
    assert json.loads(cli("jobs", "mail", "--json"))[0]["due_at"]
    cli("cancel", "mail", "welcome")
    assert cli("jobs") == "No one-off jobs.\n"
    cli("status")


@pytest.mark.parametrize("options", [["--loop"], []])
def test_a_running_task_is_not_started_again_and_sigterm_stops_it(cli, tmp_path, options):
    (tmp_path / "hold").touch()
    with running([*COMMAND, "--app", "./mysite.py", "run", *options], cwd=tmp_path) as worker:
        wait_for(lambda: lines(tmp_path / "runs"))
        assert "already running" in cli("run", "feed", code=3)
        worker.terminate()
        assert worker.wait(30) == 0
    assert "stopped" in cli("history") and len(lines(tmp_path / "runs")) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "fed"], "Did you mean 'feed'"),
        (["status", "--app", "mysite"], "before the command"),
        (["run", "mail"], "only when scheduled with arguments"),
        (["cancel", "mail", "nothing"], "no job 'nothing'"),
        (["--app", "nope:x", "status"], "No module named 'nope'"),
        (["--app", "mysite:HERE", "status"], "is not a Scheduler"),
        (["--config", "nope.toml", "status"], "nope.toml: No such file"),
        (["cleanup", ".", "--older-than", "1d", "--dry-run"], "app's code"),
        (["cleanup", "", "--older-than", "1d"], "is empty"),
        (["cleanup", "nope", "--older-than", "1d"], "No such file"),
        (["cleanup", "nope", "--older-than", "6m"], "minutes or months"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(cli, args, message):
    output = cli(*args, code=2)
    assert message in output and "Traceback" not in output


def test_cleanup_lists_on_a_dry_run_and_shows_progress_on_a_terminal(cli, tmp_path):
    (tmp_path / "up").mkdir()
    (tmp_path / "up/old").touch()
    os.utime(tmp_path / "up/old", (0, 0))
    assert "--age-from modified" in cli("cleanup", "up", "--older-than", "1d")
    args = ["cleanup", "up", "--older-than", "1d", "--age-from", "modified"]
    assert cli(*args, "--dry-run") == "old\nwould delete 1 file (0 bytes), 0 errors\n"
    screen, terminal = pty.openpty()
    subprocess.run([*COMMAND, *args], cwd=tmp_path, stderr=terminal, check=True)
    assert b"1 looked at, 1 deleted" in os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert os.listdir(tmp_path / "up") == []


def test_doctor_proves_the_lock_and_tells_when_the_site_checked(cli, store):
    assert "has never checked" in cli("doctor", STORE=store)
    cli("run", STORE=store)
    findings = {f["check"]: f for f in json.loads(cli("doctor", "--json", STORE=store))}
    assert findings["lock"]["level"] == findings["last check"]["level"] == "ok"
    assert "command line" in findings["last check"]["message"]


def test_doctor_gives_each_finding_its_fix(cli, tmp_path):
    cli("run")
    (tmp_path / "store/piggycron.sqlite3").chmod(0o644)
    assert "Fix: chmod -R go=" in cli("doctor")
    (tmp_path / "store/piggycron.sqlite3").write_text("garbage" * 100)
    assert "restored from a backup" in cli("doctor", code=1)
    assert "Traceback" not in cli("status", code=1)


def test_doctor_notices_locks_that_exclude_nobody(cli, tmp_path):
    cli("run")
    (tmp_path / "mysite.py").write_text(SITE + "import fcntl; fcntl.flock = lambda *args: None")
    assert "took a lock that was held" in cli("doctor", code=1)


def test_what_a_task_prints_stays_out_of_the_json(cli):
    cli("pause", "mail")
    assert cli("run", "--json", NOISY="1").endswith("]\nnoise\n")  # stdout, and then stderr


def test_a_site_that_exits_on_import_is_not_a_quiet_success(cli, tmp_path):
    (tmp_path / "mysite.py").write_text("raise SystemExit")
    assert "cannot load" in cli("run", code=2)


def test_with_no_site_named_cleanup_still_refuses_a_sites_folder(cli, tmp_path):
    (tmp_path / "wsgi.py").touch()
    output = cli("cleanup", ".", "--older-than", "1ms", code=2, PIGGYCRON_APP="")
    assert "looks like a site's code" in output and (tmp_path / "wsgi.py").exists()


def test_doctor_points_out_a_configured_task_with_no_schedule(cli, tmp_path):
    (tmp_path / "site.toml").write_text('store = "store"\n[tasks.idle]\ncall = "os:getpid"')
    cli("--config", "site.toml", "run")
    assert "task 'idle' has no schedule" in cli("--config", "site.toml", "doctor")
