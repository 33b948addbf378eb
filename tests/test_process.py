"""`process=True`. More is in portable/, and the tests on real servers are in test_hosts.py."""

import os
import runpy
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import click
import pytest
from support import is_alive, lines, outcomes, poke, python, wait_for
from werkzeug import Request, Response
from werkzeug.serving import make_server

from piggycron import Scheduler
from piggycron._worker.terms import Terms
from piggycron._worker.worker import Worker

TASKS = """
import os, re, signal, subprocess, time
from pathlib import Path
from piggycron import Scheduler, current_run

HERE = Path(__file__).parent

def report(problem):
    time.sleep(2.5 if problem.task == "polite" else 0)
    with open(HERE / "problems", "a") as file:
        print(problem.kind, file=file)

scheduler = Scheduler({store!r}, import_name="heavy", on_problem=report)

@scheduler.task(process=True)
def where(n):
    return f"{{n}} {{os.getpid()}}"

@scheduler.task(process=True, timeout="200ms")
def hung():
    (HERE / "pids").write_text(f"{{os.getpid()}}\\n{{subprocess.Popen(['sleep', '300']).pid}}\\n")
    re.match("(a*)*b", "a" * 100)  # in C, holding the interpreter

@scheduler.task(process=True, timeout="50ms")
def polite():
    while True:
        current_run().checkpoint()

@scheduler.task(process=True)
def dies():
    os.kill(os.getpid(), 9)

@scheduler.task(process=True)
def waits():
    (HERE / "pids").write_text(f"{{os.getppid()}}\\n")
    while not (HERE / "go").exists():
        current_run().checkpoint()
        time.sleep(0.01)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(store=str(tmp_path / "store"), more=""):
        monkeypatch.syspath_prepend(tmp_path)
        (tmp_path / "heavy.py").write_text(TASKS.format(store=store) + more)
        return runpy.run_path(tmp_path / "heavy.py")["scheduler"]

    return load


def test_one_other_process_drains_the_jobs_and_leaves_no_zombie(load, store):
    scheduler = load(store)
    for number in range(3):
        scheduler.tasks["where"].schedule(kwargs={"n": number})
    numbers, pids = zip(*(run.detail.split() for run in scheduler.run_due()), strict=True)
    assert numbers == ("0", "1", "2") and len(set(pids)) == 1 and int(pids[0]) != os.getpid()
    wait_for(lambda: not is_alive(pids[0]))
    children = subprocess.run(["ps", "-o", "stat=", "--ppid", str(os.getpid())], stdout=-1)
    assert b"Z" not in children.stdout


def test_a_timeout_kills_a_task_hung_in_c_along_with_what_it_started(load, store, tmp_path):
    scheduler = load(store)
    scheduler.tasks["hung"].schedule()
    poke(scheduler)
    assert wait_for(lambda: outcomes(scheduler.tasks["hung"])) == ["timeout"]
    wait_for(lambda: not any(map(is_alive, lines(tmp_path / "pids"))))
    wait_for(lambda: "failed" in lines(tmp_path / "problems"))


def test_a_process_that_dies_is_reported_with_no_further_look(load, tmp_path):
    scheduler = load()
    scheduler.tasks["dies"].schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["interrupted"]
    assert lines(tmp_path / "problems") == ["interrupted"]


def test_a_process_that_ends_abruptly_with_status_0_has_succeeded(load, store, tmp_path):
    more = "scheduler.add(lambda: os._exit(0), name='exits', process=True, retries=1)"
    scheduler = load(store, more)
    scheduler.tasks["exits"].schedule_many([{}, {}])
    assert [run.outcome for run in scheduler.run_due()] == ["ok", "ok"]
    assert scheduler.tasks["exits"].status().healthy


LATE_WATCHER = """
@scheduler.task(process=True, retries=1, retry_delay="1ms")
def exits(how):
    with open(HERE / "pids", "a") as file:
        print(os.getppid(), os.getpid(), sep="\\n", file=file)
    if current_run().attempt == 1:
        os.kill(os.getppid(), signal.SIGSTOP)
        os.execvp("true", ["true"]) if how == "exec" else os._exit(0)
"""


@contextmanager
def exited_before_its_watcher_knows(scheduler, folder, how):
    scheduler.tasks["exits"].schedule(key="k", kwargs={"how": how})
    poke(scheduler)
    watcher, worker = map(int, wait_for(lambda: lines(folder / "pids")))
    try:
        wait_for(lambda: not is_alive(worker))
        yield watcher
    finally:
        with suppress(ProcessLookupError):
            os.kill(watcher, signal.SIGCONT)


@pytest.mark.parametrize("how", ["exit", "exec"])
def test_no_other_worker_takes_an_exit_with_status_0_for_a_kill(load, store, tmp_path, how):
    scheduler = load(store, LATE_WATCHER)
    task, other_version = scheduler.tasks["exits"], Scheduler(store)
    other_version.add(lambda how: None, name="exits")
    with exited_before_its_watcher_knows(scheduler, tmp_path, how):
        for _ in range(5):
            assert scheduler.run_due() == other_version.run_due() == []
            site = other_version.dispatcher.site
            assert Worker(site).turn(site.spec("exits"), Terms("test", threading.Event())) is None
            assert task.status().running
            assert task.job("k").state == "running"
    assert wait_for(lambda: outcomes(task)) == ["ok"]
    assert lines(tmp_path / "problems") == []


def test_a_killed_watcher_does_not_keep_a_dead_run_from_being_retried(load, store, tmp_path):
    scheduler = load(store, LATE_WATCHER)
    task = scheduler.tasks["exits"]
    with exited_before_its_watcher_knows(scheduler, tmp_path, "exit") as watcher:
        os.kill(watcher, signal.SIGKILL)
    wait_for(lambda: scheduler.run_due() is None or outcomes(task) == ["interrupted", "ok"])


@pytest.mark.parametrize(("code", "outcome"), [(0, "ok"), (2, "failed")])
@pytest.mark.parametrize("module", ["click.exceptions", "typer._click.exceptions"])
def test_clicks_exit_counts_as_its_status(scheduler, module, code, outcome):
    copy = type("Exit", (RuntimeError,), {"__module__": module, "exit_code": code})

    @scheduler.task(every="1h")
    def command():
        if module == "click.exceptions":
            click.Context(click.Command("command")).exit(code)
        raise copy

    assert [run.outcome for run in scheduler.run_due()] == [outcome]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import os; os._exit(3)", "without a word"),
        (TASKS.format(store="/elsewhere"), "gave no task 'where' in the store"),
    ],
    ids=["import error", "silent exit", "other store"],
)
def test_a_child_that_cannot_start_is_a_reported_failure(load, tmp_path, source, cause):
    scheduler = load()
    (tmp_path / "heavy.py").write_text(source)
    scheduler.tasks["where"].schedule(kwargs={"n": 1})
    scheduler.tasks["where"].schedule(kwargs={"n": 2})
    [run] = scheduler.run_due()
    assert run.outcome == "failed" and cause in run.summary
    assert lines(tmp_path / "problems") == ["failed"]
    assert [job.failures for job in scheduler.tasks["where"].jobs()] == [0, 0]


def test_a_host_that_refuses_processes_gives_a_reported_failure(folder):
    folder.chmod(0o777)
    code = """
        import os, resource, sys
        import concurrent.futures.thread, hashlib, piggycron._dispatch.process
        import piggycron._store.sqlite
        scheduler = piggycron.Scheduler(sys.argv[1] + "/store", import_name="site")
        scheduler.add(print, every="1h", process=True)
        if os.geteuid() == 0:
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        print(scheduler.run_due()[0].summary)
    """
    assert "its process could not start: [Errno 11]" in python(code, folder).stdout


def test_the_child_finds_a_scheduler_by_its_config_file(tmp_path):
    (tmp_path / "site.toml").write_text(
        'store = "store"\n[tasks.pid]\ncall = "os:getpid"\nevery = "1h"\nprocess = true'
    )
    [run] = Scheduler.from_toml(tmp_path / "site.toml").run_due()
    assert run.outcome == "ok" and int(run.detail) != os.getpid()


def test_the_timeout_does_not_kill_a_slow_hook(load, tmp_path):
    scheduler = load()
    scheduler.tasks["polite"].schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["timeout"]
    assert lines(tmp_path / "problems") == ["failed"]


@pytest.mark.parametrize(
    ("import_name", "result"), [("wsgi", "factory"), ("factory", "WSGI module")]
)
def test_a_flask_factorys_context_reaches_the_process_or_the_fix_is_named(
    tmp_path, import_name, result
):
    (tmp_path / "wsgi.py").write_text("import factory\napp = factory.create_app()")
    (tmp_path / "factory.py").write_text(
        "import flask, piggycron.flask\n"
        f"scheduler = piggycron.Scheduler('{tmp_path}/store', import_name='{import_name}')\n"
        "scheduler.add(lambda: flask.current_app.name, name='t', every='1h', process=True)\n"
        "def create_app():\n"
        "    piggycron.flask.Piggycron(scheduler, app := flask.Flask(__name__))\n"
        "    return app\n"
    )
    code = "import wsgi; print(wsgi.factory.scheduler.run_due()[0].summary)"
    assert result in python(code, cwd=tmp_path).stdout


def test_a_worker_that_fails_before_its_first_run_is_a_reported_failure(load):
    more = f"""
if os.getpid() != {os.getpid()}:
    scheduler.dispatcher.site.store.try_locks = lambda *names: 1 / 0
"""
    scheduler = load(more=more)
    scheduler.tasks["where"].schedule(kwargs={"n": 1})
    [run] = scheduler.run_due()
    assert run.summary.endswith("could not start: ZeroDivisionError: division by zero")


def test_a_site_that_ignores_sigchld_still_has_a_death_recorded(load, request):
    request.addfinalizer(lambda: signal.signal(signal.SIGCHLD, signal.SIG_DFL))
    scheduler = load(more="import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    scheduler.tasks["dies"].schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["interrupted"]


def test_sigterm_stops_the_run_at_a_checkpoint(load, tmp_path):
    scheduler = load()
    scheduler.tasks["waits"].schedule()
    poke(scheduler)
    os.kill(int(wait_for(lambda: lines(tmp_path / "pids"))[0]), signal.SIGTERM)
    assert wait_for(lambda: outcomes(scheduler.tasks["waits"])) == ["stopped"]


def test_a_run_that_has_lost_its_watcher_is_still_recorded_truly(load, tmp_path):
    scheduler = load()
    scheduler.tasks["waits"].schedule()
    poke(scheduler)
    os.kill(int(wait_for(lambda: lines(tmp_path / "pids"))[0]), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert wait_for(lambda: outcomes(scheduler.tasks["waits"])) == ["ok"]


def test_processes_side_by_side_keep_their_logs_apart_on_every_store(load, store):
    more = """
@scheduler.task(process=True, concurrency=2)
def pair(me, other):
    print(me)
    (HERE / me).touch()
    while not (HERE / other).exists():
        time.sleep(0.01)
    current_run().log(me)
"""
    scheduler = load(store, more)
    jobs = ({"key": me, "kwargs": {"me": me, "other": other}} for me, other in ("ab", "ba"))
    scheduler.tasks["pair"].schedule_many(jobs)
    assert {run.key: run.log for run in scheduler.run_due()} == {"a": "a\na\n", "b": "b\nb\n"}


@pytest.mark.parametrize(
    ("body", "last"), [("pass", "/m"), ("1 / 0", "/m/fail"), ("time.sleep(60)", "/m/fail")]
)
def test_a_monitor_hears_of_the_start_and_of_the_end(load, request, body, last):
    paths = []
    monitor = Request.application(lambda request: paths.append(request.path) or Response())
    server = make_server("127.0.0.1", 0, monitor)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    more = f"""
@scheduler.task(process=True, every="1h", timeout="1s", monitor="http://127.0.0.1:{server.port}/m")
def watched():
    {body}
"""
    load(more=more).run_due()
    assert paths == ["/m/start", last]
