"""`process=True`, on every system."""

import os
import time

import pytest
from anywhere import is_alive, kill, load_site
from support import outcomes, poke, running_python, wait_for

SITE = """
import asyncio, os, re, subprocess, sys, time
from pathlib import Path
from piggycron import Scheduler, current_run

HERE = Path(__file__).parent
scheduler = Scheduler(HERE / "store", import_name="heavy")

def note(name, text=""):
    (HERE / "notes" / f"{name} {text}").touch()

def notes(name):
    return [path.name.split()[1] for path in HERE.glob(f"notes/{name} *")]

def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

def python(code):
    return subprocess.Popen([sys.executable, "-c", code], cwd=HERE)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    schedulers = []

    def load(tasks):
        (tmp_path / "notes").mkdir()
        schedulers.append(load_site(tmp_path / "heavy.py", SITE + tasks, monkeypatch))
        return schedulers[-1]

    yield load
    for scheduler in schedulers:
        scheduler.stop()


@pytest.fixture
def notes(tmp_path):
    return lambda name: [path.name.split()[1] for path in tmp_path.glob(f"notes/{name} *")]


def test_every_kind_of_output_lands_in_order_in_its_own_runs_log(load):
    scheduler = load("""
print("at import")

@scheduler.task(process=True)
def talk(name):
    print(name, "печать")
    print(name, "error", file=sys.stderr)
    python(f"print('{name} program')").wait()
    current_run().log(f"{name} log")
    print(name, "unfinished", end="")
""")
    scheduler.tasks["talk"].schedule_many({"kwargs": {"name": name}} for name in "ab")
    expected = [f"{n} печать\n{n} error\n{n} program\n{n} log\n{n} unfinished" for n in "ab"]
    assert [run.log for run in scheduler.run_due()] == expected
    assert [run.log for run in reversed(scheduler.history())] == expected


def test_a_program_that_a_run_leaves_behind_does_not_write_in_the_next_runs_log(load):
    scheduler = load('''
LATE = """
import os, time
while not os.path.exists("go"):
    time.sleep(0.01)
print("late", flush=True)
open("done", "w").close()
"""

@scheduler.task(process=True)
def job(is_first):
    if is_first:
        python(LATE)
    else:
        (HERE / "go").touch()
        wait_until((HERE / "done").exists)
        print("second")
''')
    scheduler.tasks["job"].schedule(kwargs={"is_first": True}, priority=1)
    scheduler.tasks["job"].schedule(kwargs={"is_first": False})
    assert [run.log for run in scheduler.run_due()] == ["", "second\n"]


def test_a_flood_of_output_keeps_its_start_and_its_end(load):
    scheduler = load("""
@scheduler.task(every="1h", process=True)
def flood():
    print("first", "é" * 300_000, "last")
""")
    [run] = scheduler.run_due()
    assert run.log.startswith("first éé")
    assert run.log.endswith("éé last\n")
    assert len(run.log) <= 20_000
    assert "\ufffd" not in run.log


def test_a_timeout_kills_the_task_and_its_program_and_keeps_its_output(load, notes):
    scheduler = load("""
@scheduler.task(every="1h", process=True, timeout="200ms")
def hung():
    note("pid", os.getpid())
    note("pid", python("import time; time.sleep(300)").pid)
    for number in range(50):
        print(number)
    print("last words", end="")
    re.match("(a*)*b", "a" * 100)  # in C, holding the interpreter
""")
    [run] = scheduler.run_due()
    assert run.outcome == "timeout"
    assert run.log.endswith("48\n49\nlast words")
    assert len(notes("pid")) == 2
    wait_for(lambda: not any(map(is_alive, notes("pid"))))


def test_output_is_kept_after_a_kill(load, notes):
    scheduler = load("""
@scheduler.task(every="1h", process=True)
def long():
    print("so far")
    note("pid", os.getpid())
    time.sleep(60)
""")
    poke(scheduler)
    kill(wait_for(lambda: notes("pid"))[0])
    [run] = wait_for(scheduler.history)
    assert (run.outcome, run.log) == ("interrupted", "so far\n")


@pytest.mark.parametrize("status", [0, 3])
def test_run_due_goes_on_with_the_jobs_behind_one_that_ends_its_process(load, status):
    scheduler = load(f"""
@scheduler.task(process=True)
def job(dies):
    print(dies)
    if dies:
        os._exit({status})
""")
    scheduler.tasks["job"].schedule(kwargs={"dies": True}, priority=1)
    scheduler.tasks["job"].schedule(kwargs={"dies": False})
    runs = [(run.outcome, run.log) for run in scheduler.run_due()]
    assert runs == [("interrupted" if status else "ok", "True\n"), ("ok", "False\n")]


def test_run_due_returns_more_runs_than_the_history_keeps(load):
    scheduler = load("scheduler.add(lambda n: n, name='echo', process=True)")
    scheduler.tasks["echo"].schedule_many({"kwargs": {"n": n}} for n in range(130))
    assert sorted(int(run.detail) for run in scheduler.run_due()) == list(range(130))


SIDE_BY_SIDE = """
@scheduler.task(process=True, concurrency=3)
def wide():
    note("pid", os.getpid())
    wait_until(lambda: len(notes("pid")) >= 3)
    time.sleep(0.3)  # so that the jobs outlast a turn
"""


def test_run_due_starts_as_many_processes_as_concurrency_says(load, notes):
    scheduler = load(SIDE_BY_SIDE)
    scheduler.tasks["wide"].schedule_many([{}] * 15)
    assert [run.outcome for run in scheduler.run_due()] == ["ok"] * 15
    assert len(notes("pid")) == 3


def test_one_request_starts_them_all_and_more_requests_start_no_more(load, notes):
    scheduler = load(SIDE_BY_SIDE)
    scheduler.tasks["wide"].schedule_many([{}] * 15)
    poke(scheduler)
    wait_for(lambda: len(notes("pid")) == 3)
    wait_for(lambda: poke(scheduler) or outcomes(scheduler.tasks["wide"]) == ["ok"] * 15)
    assert len(notes("pid")) == 3


def test_a_rate_holds_jobs_back_and_starts_no_process_for_them(load, notes):
    scheduler = load("""
note("import", os.getpid())
scheduler.add(os.getpid, process=True, rate="2/hour")
""")
    scheduler.tasks["getpid"].schedule_many([{}] * 4)
    assert [run.outcome for run in scheduler.run_due()] == ["ok", "ok"]
    imports = notes("import")
    assert scheduler.run_due() == []
    assert notes("import") == imports
    assert scheduler.tasks["getpid"].status().waiting_for == "rate"


def test_an_async_task_defers_and_then_leaves_its_result(load):
    scheduler = load("""
@scheduler.task(process=True)
async def fetch(n):
    await asyncio.sleep(0)
    if not notes("tried"):
        note("tried", 1)
        current_run().defer("100ms")
    return {"double": 2 * n}
""")
    task = scheduler.tasks["fetch"]
    task.schedule(key="k", kwargs={"n": 21})
    assert [run.outcome for run in scheduler.run_due()] == ["deferred"]
    assert [run.outcome for run in wait_for(scheduler.run_due)] == ["ok"]
    assert task.job("k").result == {"double": 42}


def test_a_stored_schedule_runs_in_a_process_with_its_arguments(load):
    scheduler = load("""
@scheduler.task(process=True)
def report(to):
    return f"{to} {os.getpid()}"
""")
    scheduler.tasks["report"].schedule(key="ann", every="1s", kwargs={"to": "Ann"})
    [run] = wait_for(scheduler.run_due)
    name, pid = run.detail.split()
    assert (run.key, name) == ("ann", "Ann")
    assert int(pid) != os.getpid()


@pytest.mark.parametrize("edit", ['every="1 day"', 'cron="0 0 1 1 *"', "retries=0"])
def test_an_interval_that_is_edited_on_disk_holds_until_the_restart(load, tmp_path, edit):
    scheduler = load('scheduler.add(os.getpid, process=True, every="1s")')
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]
    (tmp_path / "heavy.py").write_text(f"{SITE}scheduler.add(os.getpid, process=True, {edit})")
    wait_for(lambda: scheduler.tasks["getpid"].status().next_due.timestamp() <= time.time())
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]


def test_the_process_declares_a_task_late_as_the_site_did(load):
    scheduler = load("""
def declare(name):
    scheduler.add(lambda: "found", name=name, process=True)

scheduler.dispatcher.site.declare_late = declare
""")
    scheduler.dispatcher.site.declare_late("late")
    scheduler.tasks["late"].schedule()
    assert [run.detail for run in scheduler.run_due()] == ["found"]


def test_a_site_that_no_longer_imports_gives_a_failed_run_with_the_cause(load, tmp_path):
    scheduler = load('scheduler.add(os.getpid, process=True, every="1h")')
    (tmp_path / "heavy.py").write_text("import no_such_module")
    [run] = scheduler.run_due()
    assert run.summary.endswith("No module named 'no_such_module'")


def test_a_process_outlives_the_worker_that_started_it(load, notes, tmp_path):
    scheduler = load("""
@scheduler.task(every="1h", process=True)
def long():
    note("started", 1)
    wait_until(lambda: notes("go"))
    print("still here")
""")
    code = "import heavy, os; heavy.note('worker', os.getpid()); heavy.scheduler.run_due()"
    with running_python(code, cwd=tmp_path):
        wait_for(lambda: notes("started"))
        kill(notes("worker")[0])
    (tmp_path / "notes/go 1").touch()
    [run] = wait_for(scheduler.history)
    assert (run.outcome, run.log) == ("ok", "still here\n")
