"""The same two lines of user code, on each real server."""

import os
import signal
import subprocess
import time
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest
from servers import HOSTS, cgi, gunicorn, litespeed, mod_wsgi, serving, uwsgi, uwsgi_without_threads
from support import get, is_alive, lines, python, wait_for

from piggycron import Scheduler
from piggycron._doctor import examine

APP = """
import _thread, ctypes, os, time
from pathlib import Path
from piggycron import Scheduler, SchedulerMiddleware, current_run
from piggycron.tasks import delete_old_files, run_command

HERE = Path(__file__).resolve().parent
scheduler = Scheduler({store}, import_name="app:scheduler")

def note(name, *words):
    with open(HERE / name, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def until_released():
    for _ in range(3000):
        if (HERE / "release").exists():
            return
        ctypes.CDLL(None).usleep(20_000)  # in C, where gevent cannot switch

def site(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    if environ["PATH_INFO"] == "/file":
        return environ["wsgi.file_wrapper"](open(HERE / "app.py", "rb"))
    return iter([b"pid ", str(os.getpid()).encode()])

{tasks}

application = SchedulerMiddleware(site, scheduler, timer={timer})
"""

SLOW = """
@scheduler.task(every="1h", process={process})
def slow():
    note("started", os.getpid(), os.nice(0))
    began = time.monotonic()
    until_released()
    time.sleep(max(0, began + {seconds} - time.monotonic()))
    note("finished", run_command(["echo", "by a command"], timeout="20s")())
"""

TICK = """
@scheduler.task(every="{every}")
def tick():
    began = time.time()
    time.sleep(0.05)
    note("ticks", current_run().due_at.timestamp(), began, time.time(), os.getpid())
"""

ITEMS = """
def send(item):
    note("sent", item)
    time.sleep({pause})

@scheduler.task(every="1h")
def mailing():
    note("workers", os.getpid())
    current_run().each(range({count}), send, in_doubt="skip")
"""


def write_app(folder, tasks, timer=False, store='HERE / "store"'):
    (folder / "app.py").write_text(APP.format(tasks=tasks, timer=timer, store=store))


def outcomes(folder):
    return [run.outcome for run in reversed(Scheduler(folder / "store").history())]


def ticks(folder):
    return sorted(tuple(map(float, line.split())) for line in lines(folder / "ticks"))


def assert_once_per_interval(runs, every):
    for (slot, _, ended, _), (next_slot, next_began, _, _) in pairwise(runs):
        assert next_slot - slot > every - 0.001
        assert next_began >= max(ended, next_slot - 0.001)


@pytest.mark.parametrize("process", [False, True], ids=["in-worker", "in-process"])
@pytest.mark.parametrize("host", HOSTS)
def test_visitor_is_answered_first_and_the_task_finishes_once_with_no_more_traffic(
    host, process, folder
):
    write_app(folder, SLOW.format(process=process, seconds=0 if process else 3))
    with serving(HOSTS[host], folder) as server:
        # The task cannot end until it is released, so a visitor who waited for it would hang.
        worker = get(server.port).body.split()[1].decode()
        pid, niceness = wait_for(lambda: lines(folder / "started"))[0].split()
        if host.startswith("gunicorn"):
            assert get(server.port).status == 200
        (folder / "release").touch()
        wait_for(lambda: outcomes(folder))
        assert get(server.port).status == 200
    assert outcomes(folder) == ["ok"]
    assert len(lines(folder / "started")) == 1
    assert lines(folder / "finished") == ["by a command"]
    assert (niceness == "19" and pid != worker) == process


@pytest.mark.parametrize("host", ["gunicorn", "uwsgi", "uwsgi-no-threads", "waitress", "cgi"])
def test_a_file_response_arrives_whole_and_triggers_tasks(host, folder):
    write_app(folder, TICK.format(every="1h"))
    with serving(HOSTS[host], folder) as server:
        assert get(server.port, "/file").body == (folder / "app.py").read_bytes()
        wait_for(lambda: outcomes(folder) == ["ok"])


@pytest.mark.parametrize("options", [(), ("--preload",)])
def test_four_workers_run_a_task_once_per_interval_and_never_overlap(options, folder):
    write_app(folder, TICK.format(every="300ms"))
    with serving(gunicorn("--workers=4", *options), folder) as server:
        workers = set()
        wait_for(
            lambda: (
                workers.add(get(server.port).body)
                or (len(ticks(folder)) >= 10 and len(workers) == 4)
            )
        )
    assert_once_per_interval(ticks(folder), 0.3)


@pytest.mark.parametrize("options", [(), ("--preload",)])
def test_an_interval_longer_than_any_workers_life_is_kept(options, folder):
    write_app(folder, TICK.format(every="2s"))
    with serving(gunicorn("--workers=4", "--max-requests=1", *options), folder) as server:
        wait_for(lambda: get(server.port) and len(ticks(folder)) >= 3)
    assert_once_per_interval(ticks(folder), 2)
    assert len({pid for *_, pid in ticks(folder)}) == len(ticks(folder))


@pytest.mark.parametrize(
    "host", ["gunicorn-preload", "gunicorn-gevent", "uwsgi", "mod_wsgi-sub", "passenger"]
)
def test_a_timer_runs_tasks_after_a_single_request(host, folder):
    write_app(folder, TICK.format(every="300ms"), timer=True)
    with serving(HOSTS[host], folder) as server:
        worker = int(get(server.port).body.split()[1])
        wait_for(lambda: len(ticks(folder)) >= 4)
    assert_once_per_interval(ticks(folder), 0.3)
    assert {pid for *_, pid in ticks(folder)} == {worker}


@pytest.mark.parametrize("host", ["uwsgi-no-threads", "cgi", "litespeed"])
def test_asking_for_a_timer_without_threads_says_so_once(host, folder):
    write_app(folder, TICK.format(every="100ms"), timer=True)
    with serving(HOSTS[host], folder) as server:
        wait_for(lambda: get(server.port) and len(ticks(folder)) >= 3)
    assert (folder / "log").read_text().count("a timer needs threads") == 1


def test_without_threads_work_stops_at_the_budget_and_later_requests_finish_it(folder):
    write_app(folder, ITEMS.format(count=60, pause=0.1))
    with serving(uwsgi_without_threads("--harakiri=4"), folder) as server:
        get(server.port)
        assert wait_for(lambda: outcomes(folder)) == ["stopped"]
        assert 0 < len(lines(folder / "sent")) < 60
        wait_for(lambda: get(server.port) and "ok" in outcomes(folder))
    assert lines(folder / "sent") == list(map(str, range(60)))


def test_without_threads_the_cleanup_goes_on_where_the_budget_stopped_it(folder):
    (folder / "uploads").mkdir()
    for number in range(60):
        (folder / f"uploads/{number}").touch()
    write_app(
        folder,
        "keep = lambda path: note('asked', path.name) or time.sleep(0.1) or int(path.name) % 2\n"
        "sweep = delete_old_files(HERE / 'uploads', older_than='1ms', keep=keep)\n"
        "scheduler.add(sweep, every='1h')",
    )
    with serving(uwsgi_without_threads("--harakiri=4"), folder) as server:
        wait_for(lambda: get(server.port) and "ok" in outcomes(folder))
    assert outcomes(folder)[0] == "stopped"
    assert sorted(map(int, lines(folder / "asked"))) == list(range(60))
    assert sorted(map(int, os.listdir(folder / "uploads"))) == list(range(1, 60, 2))
    assert "deleted 30 files" in Scheduler(folder / "store").history()[0].detail


def test_cgi_forks_only_when_something_is_due(folder):
    hook = "os.register_at_fork(before=lambda: note('forks', 'fork'))\n"
    write_app(folder, hook + TICK.format(every="1h"))
    with serving(cgi, folder) as server:
        get(server.port)
        wait_for(lambda: outcomes(folder))
        for _ in range(3):
            get(server.port)
    assert lines(folder / "forks") == ["fork"]


def test_cgi_logs_a_broken_store_once_although_each_request_is_a_new_process(folder):
    write_app(folder, TICK.format(every="1h"))
    (folder / "store").mkdir()
    (folder / "store/piggycron.sqlite3").write_bytes(b"not a database" * 100)
    with serving(cgi, folder) as server:
        assert [get(server.port).status for _ in range(3)] == [200] * 3
    assert (folder / "log").read_text().count("cannot use the store") == 1


@pytest.mark.parametrize(
    "host",
    [
        gunicorn(),
        gunicorn("--worker-class=gevent"),
        uwsgi(),
        mod_wsgi,
        partial(mod_wsgi, group="%{GLOBAL}"),
    ],
    ids=["gunicorn", "gevent", "uwsgi", "mod_wsgi-sub", "mod_wsgi-main"],
)
def test_a_graceful_stop_reaches_the_run_at_a_checkpoint(host, folder, request):
    write_app(folder, ITEMS.format(count=10_000, pause=0.02))
    with serving(host, folder) as server:
        worker = int(get(server.port).body.split()[1])
        wait_for(lambda: len(lines(folder / "sent")) > 3)
        os.kill(worker, signal.SIGHUP if "[uwsgi]" in request.node.name else signal.SIGTERM)
        assert wait_for(lambda: outcomes(folder)) == ["stopped"]


def test_a_hung_task_does_not_keep_a_recycled_worker_from_being_replaced(folder):
    write_app(folder, SLOW.format(process=False, seconds=0))
    with serving(gunicorn("--max-requests=1", "--timeout=300"), folder) as server:
        assert get(server.port).body != get(server.port).body
        assert wait_for(lambda: outcomes(folder)) == ["interrupted"]


def test_a_process_outlives_its_worker_and_traffic_starts_no_second_one(folder):
    write_app(folder, "note('imports', 1)\n" + SLOW.format(process=True, seconds=0))
    with serving(gunicorn("--workers=4", "--preload"), folder) as server:
        wait_for(lambda: get(server.port) and lines(folder / "started"))
        for _ in range(200):
            get(server.port)
    assert not is_alive(server.pid)
    (folder / "release").touch()
    assert wait_for(lambda: outcomes(folder)) == ["ok"]
    assert len(lines(folder / "imports")) == 2  # gunicorn's master, and one child


def test_5000_recipients_get_exactly_one_mail_through_graceful_recycling(folder):
    write_app(folder, ITEMS.format(count=5000, pause=0.001))
    with serving(gunicorn("--workers=2", "--max-requests=10"), folder) as server:
        wait_for(lambda: get(server.port) and "ok" in outcomes(folder), 180)
    assert Counter(lines(folder / "sent")) == Counter(map(str, range(5000)))
    assert set(outcomes(folder)) == {"stopped", "ok"}
    assert len(set(lines(folder / "workers"))) > 1


def test_two_sites_sharing_only_a_database_keep_one_schedule_through_its_restart(database, folder):
    url, sites = database.new_url(), [folder / "a", folder / "b"]
    for site in sites:
        site.mkdir()
        write_app(site, TICK.format(every="300ms"), store=repr(url))

    def runs():
        return sorted(ticks(sites[0]) + ticks(sites[1]))

    def browse(port, site):
        before = len(ticks(site))
        wait_for(lambda: get(port) and len(ticks(site)) >= before + 2)

    host = gunicorn("--workers=2")
    with serving(host, sites[0]) as a, serving(host, sites[1]) as b:
        browse(a.port, sites[0])
        browse(b.port, sites[1])
        wait_for(lambda: get(a.port) and get(b.port) and len(runs()) >= 8)
        database.stop()
        try:
            wait_for(
                lambda: (
                    (get(a.port).status, get(b.port).status) == (200, 200)
                    and all("cannot use the store" in (site / "log").read_text() for site in sites)
                )
            )
        finally:
            database.start()
        before = len(runs())
        wait_for(lambda: get(a.port) and get(b.port) and len(runs()) >= before + 5)
    assert_once_per_interval(runs(), 0.3)
    assert "s3cr3t" not in (sites[0] / "log").read_text()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_gevent_workers_leak_no_descriptors(folder):
    for number in range(30):
        (folder / f"uploads/{number}").mkdir(parents=True)
    write_app(
        folder,
        "sweep = delete_old_files(HERE / 'uploads', older_than='1d')\n"
        "job = lambda: sweep() and note('open', len(os.listdir('/proc/self/fd')))\n"
        "scheduler.add(job, name='job', every='50ms')",
    )
    with serving(HOSTS["gunicorn-gevent"], folder) as server:
        wait_for(lambda: get(server.port) and len(lines(folder / "open")) >= 40)
    assert max(map(int, lines(folder / "open"))) < 40


def test_under_cgi_a_task_inherits_nothing_that_the_view_opened(folder):
    write_app(
        folder,
        "opened = []\n"
        "scheduler.add(lambda: note('seen', opened), name='task', every='1h')\n"
        "site = lambda *call, site=site: opened.append('connection') or site(*call)",
    )
    with serving(cgi, folder) as server:
        get(server.port)
        assert wait_for(lambda: lines(folder / "seen")) == ["[]"]


def test_after_passenger_stops_the_app_the_next_request_carries_on(folder):
    write_app(folder, ITEMS.format(count=200, pause=0.02))
    with serving(HOSTS["passenger"], folder) as server:
        get(server.port)
        wait_for(lambda: lines(folder / "sent"))
        os.kill(int(lines(folder / "workers")[0]), signal.SIGKILL)
        wait_for(lambda: get(server.port) and "ok" in outcomes(folder))
    assert outcomes(folder) == ["interrupted", "ok"]
    assert len(set(lines(folder / "sent"))) == len(lines(folder / "sent")) >= 199


def test_cgi_works_with_a_database_server(database, folder):
    url = database.new_url()
    write_app(folder, TICK.format(every="1h"), store=repr(url))
    with serving(cgi, folder) as server:
        for _ in range(3):
            assert get(server.port).status == 200
        assert [run.outcome for run in wait_for(Scheduler(url).history)] == ["ok"]


def test_under_litespeed_work_leaves_no_zombie_and_no_worker_holds_the_store(store, folder):
    write_app(folder, ITEMS.format(count=30, pause=0.02), store=repr(store))
    with serving(litespeed, folder) as server:
        worker = get(server.port).body.split()[1].decode()
        assert [run.outcome for run in wait_for(Scheduler(store).history)] == ["ok"]
        Scheduler(store).pause()
        wait_for(lambda: not is_alive(lines(folder / "workers")[0]))
        assert subprocess.run(["ps", "--ppid", worker], stdout=-3).returncode == 1
    assert "under LiteSpeed" in str(list(examine(Scheduler(store))))


def test_under_litespeed_a_task_and_the_site_do_not_share_a_connection(postgresql, folder):
    url = postgresql.new_url().replace("@/#:", "%40%2F%23%3A").replace("ql:", "ql+psycopg:")
    write_app(
        folder,
        f"import sqlalchemy\nengine = sqlalchemy.create_engine({url!r})\n"
        "def session(name):\n"
        "    with engine.connect() as db:\n"
        "        note(name, db.scalar(sqlalchemy.text('SELECT pg_backend_pid()')))\n"
        "scheduler.add(lambda: session('task'), name='task', every='1h')\n"
        "site = lambda *call, site=site: session('view') or site(*call)",
    )
    with serving(litespeed, folder) as server:
        get(server.port)
        assert wait_for(lambda: outcomes(folder)) == ["ok"]
        get(server.port)
    [views] = set(lines(folder / "view"))
    assert lines(folder / "task") != [views]


@pytest.mark.parametrize("host", ["litespeed", "cgi"])
def test_hosts_that_fork_do_not_ask_a_database_server_at_each_request(mariadb, folder, host):
    url = mariadb.new_url()
    hook = "os.register_at_fork(after_in_parent=lambda: note('forks', os.getpid()))\n"
    write_app(folder, hook + TICK.format(every="1h"), store=repr(url))
    with serving(HOSTS[host], folder) as server:
        get(server.port)
        wait_for(Scheduler(url).history)
        settled = time.monotonic() + 7  # past the second look that follows work
        wait_for(lambda: get(server.port) and time.monotonic() > settled)
    assert len(lines(folder / "forks")) <= 4


def test_gevent_workers_share_one_connection_between_views_and_tasks(database, folder):
    url = database.new_url()
    write_app(
        folder,
        "job = scheduler.add(lambda: current_run().step('s', time.sleep, 0.01), name='job')\n"
        "import gevent\n"
        "spawn = lambda: [gevent.spawn(job.schedule) for _ in range(5)]\n"
        "many = lambda: gevent.joinall(spawn(), raise_error=True)\n"
        "site = lambda *call, site=site: many() and site(*call)",
        store=repr(url),
    )
    with serving(HOSTS["gunicorn-gevent-preload"], folder) as server:
        assert [get(server.port).status for _ in range(6)] == [200] * 6
        wait_for(lambda: [run.outcome for run in Scheduler(url).history()] == ["ok"] * 30)
    assert "Traceback" not in (folder / "log").read_text()


def test_doctor_says_when_the_host_has_frozen_background_work(folder):
    def warnings():
        return [f.check for f in examine(Scheduler(folder / "store")) if f.check == "CPU"]

    write_app(folder, SLOW.format(process=False, seconds=0))
    with serving(gunicorn(), folder) as server:
        worker = int(get(server.port).body.split()[1])
        wait_for(lambda: lines(folder / "started"))
        os.kill(worker, signal.SIGSTOP)
        time.sleep(3)  # the length of the freeze
        os.kill(worker, signal.SIGCONT)
        wait_for(lambda: get(server.port) and warnings())
        (folder / "release").touch()
    assert "got no CPU" in (folder / "log").read_text()


FEATURES = """
@scheduler.task(rate="3/second", concurrency=3, retries=1, retry_delay="1ms", retry_on=(OSError,))
def report(n):
    run = current_run()
    if run.step("first run", time.time) > time.time() - 0.1 and n == 1:
        run.defer("200ms")
    if n == 2 and run.attempt == 1:
        raise OSError
    run.each([1, 2], lambda item: note("items", n, item), in_doubt="skip", rate="4/second")
    return n * n

def site(environ, start_response, site=site):
    if environ["PATH_INFO"] == "/begin":
        report.schedule_many({"key": str(n), "kwargs": {"n": n}, "priority": n} for n in (1, 2))
        report.schedule(key="3", every="1h", kwargs={"n": 3})
    return site(environ, start_response)
"""


@pytest.mark.parametrize("host", ["uwsgi-no-threads", "cgi", "litespeed"])
def test_schedules_rates_deferrals_and_results_work_without_threads(host, folder):
    def results():
        return [task.job(key) and task.job(key).result for key in "123"]

    write_app(folder, FEATURES)
    task = Scheduler(folder / "store").add(print, name="report")
    with serving(HOSTS[host], folder) as server:
        get(server.port, "/begin")
        wait_for(lambda: get(server.port) and results() == [1, 4, 9])
    assert sorted(lines(folder / "items")) == [f"{n} {item}" for n in "123" for item in "12"]


@pytest.mark.parametrize("callers", [1, 2])
def test_a_gevent_script_runs_parallel_jobs_and_ends(tmp_path, callers):
    code = f"""
        from gevent import monkey; monkey.patch_all()
        import gevent, sys, time
        from piggycron import Scheduler
        scheduler = Scheduler(sys.argv[1])
        task = scheduler.add(lambda: time.sleep(0.005), name="task", concurrency=4)
        task.schedule_many([{{}}] * 200)
        calls = [gevent.spawn(scheduler.run_due) for _ in range({callers})]
        print(sum(len(call.get()) for call in calls))
    """
    done = python(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "200\n")
