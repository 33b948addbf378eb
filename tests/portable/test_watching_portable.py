"""What is learnt of another process from outside, on every system: its status and its text."""

import pytest
from anywhere import is_alive, load_site, script
from support import lines, outcomes, poke, wait_for

from piggycron.tasks import run_command

LATE_WATCHER = """
import os
from pathlib import Path
from piggycron import Scheduler
from piggycron._system.children import Twin

HERE = Path(__file__).parent
scheduler = Scheduler(HERE / "store", import_name="late")

@scheduler.task(process=True, retries=1)
def exits():
    (HERE / "pid").write_text(f"{os.getpid()}\\n")
    os._exit(0)
"""
HOLD_BACK = """
poll = Twin.poll
Twin.poll = lambda twin: poll(twin) if (HERE / "go").exists() else None
"""


def test_an_exit_with_status_0_waits_for_its_watcher(tmp_path, monkeypatch, request):
    scheduler = load_site(tmp_path / "late.py", LATE_WATCHER, monkeypatch)
    request.addfinalizer((tmp_path / "go").touch)
    (tmp_path / "late.py").write_text(LATE_WATCHER + HOLD_BACK)
    task = scheduler.tasks["exits"]
    task.schedule()
    poke(scheduler)
    [pid] = wait_for(lambda: lines(tmp_path / "pid"))
    wait_for(lambda: not is_alive(int(pid)))
    assert scheduler.run_due() == []
    assert task.status().running
    (tmp_path / "go").touch()
    assert wait_for(lambda: outcomes(task)) == ["ok"]


@pytest.mark.parametrize(
    ("code", "log"),
    [("print('\\xe9n')", "én\n"), ("import os; os.write(1, b'\\x82n\\n')", "\\x82n\n")],
)
def test_no_letter_is_lost_on_its_way_to_the_log(scheduler, code, log):
    scheduler.add(run_command(script(code), timeout="60s"), every="1h")
    assert [run.log for run in scheduler.run_due()] == [log]
