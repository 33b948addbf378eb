"""Jobs and stored schedules from the command line, on a site that is a config file."""

import json
import subprocess
import sys

import pytest

from piggycron import Scheduler

CONFIG = """
store = "store"

[tasks.report]
call = "work:report"
concurrency = 2
rate = "2/hour"
retries = 3
retry_on = ["OSError", "smtplib:SMTPException"]

[tasks.mailing]
call = "work:mailing"
"""
WORK = """
import datetime, os
from piggycron import current_run

def report(customer):
    current_run().log(f"for {customer}")
    return {"share": 1 / customer, "day": datetime.date(2030, 1, 1)}

def mailing():
    current_run().each(["ann"], lambda to: os.kill(os.getpid(), 9), in_doubt="skip")
"""


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "site.toml").write_text(CONFIG)
    (tmp_path / "work.py").write_text(WORK)

    def cli(*args, code=0, input=None):
        command = [sys.executable, "-m", "piggycron", "--config", "site.toml", *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input=input)
        assert done.returncode == code, done.stderr
        return done.stderr if code == 2 else done.stdout

    return cli


def test_a_job_can_be_stored_run_and_read(cli):
    key = cli("schedule", "report", "--kwargs", '{"customer": 4}').strip()
    assert "state: waiting" in cli("job", "report", key)
    cli("run")
    job = json.loads(cli("job", "report", key, "--json"))
    assert (job["state"], job["result"]) == ("done", {"share": 0.25, "day": "2030-01-01"})
    assert "| for 4" in cli("history", "-v")


def test_a_batch_keeps_to_its_priorities_and_the_rate_and_retry_on_of_the_file(cli):
    jobs = [{"key": str(n), "kwargs": {"customer": n}, "priority": -n} for n in (2, 1, 0)]
    batch = "\ufeff" + "\r\n\r\n".join(map(json.dumps, jobs))
    assert cli("schedule", "report", "--batch", "-", input=batch).split() == ["2", "1", "0"]
    cli("run", code=1)
    assert "state: failed" in cli("job", "report", "0", code=1)
    assert "state: waiting" in cli("job", "report", "2")
    assert "waiting for its rate" in cli("status", "report", code=1)


def test_a_schedule_can_be_stored_listed_and_cancelled(cli):
    when = ["--cron", "0 8 * * mon", "--timezone", "Asia/Tokyo"]
    cli("schedule", "report", "--key", "c7", "--kwargs", '{"customer": 7}', *when)
    assert "at 08:00 on Monday (Asia/Tokyo)" in cli("schedules")
    cli("cancel", "report", "c7")
    assert cli("schedules") == "No stored schedules.\n"


def test_work_in_doubt_is_shown_as_it_is_dismissed(cli):
    cli("schedule", "mailing")
    cli("run", code=-9)
    cli("run")
    assert "1 in doubt" in cli("status", code=1)
    assert "'ann' may or may not have been done" in cli("dismiss", "mailing")
    cli("status")


@pytest.mark.parametrize(
    ("arguments", "batch", "cause"),
    [
        (["--kwargs", "{customer: 1}"], None, "--kwargs is not JSON"),
        (["--kwargs", '{"custmer": 1}'], None, "do not fit the function"),
        (["--kwargs", '{"customer": 1}', "--at", "2030-01-01 08:00"], None, "give it a time zone"),
        (["--batch", "-"], '{"kwargs": {"customer": 1}}\n{', "line 2 is not JSON"),
        (["--batch", "-"], '{"kwargs": {"customer": 1}}\n\n{"cart": 1}', "line 3: unknown"),
    ],
)
def test_a_mistake_is_named_and_stores_nothing(cli, arguments, batch, cause):
    assert cause in cli("schedule", "report", *arguments, input=batch, code=2)
    assert json.loads(cli("jobs", "--json")) == []


@pytest.mark.parametrize("shape", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_an_endless_dotted_key_is_refused_before_it_is_parsed(tmp_path, shape, part):
    (tmp_path / "site.toml").write_text(shape.format(".".join([part] * 20_000)))
    with pytest.raises(ValueError, match="more than 50 dotted parts"):
        Scheduler.from_toml(tmp_path / "site.toml")
