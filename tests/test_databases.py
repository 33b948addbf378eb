"""What only a database server can do wrong."""

import asyncio
import re
import socket
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from databases import PASSWORD, find
from support import (
    ROOT,
    START,
    Clock,
    errors,
    free_port,
    hello,
    is_listening,
    outcomes,
    poke,
    python,
    running,
    running_python,
    settle,
    visit,
    wait_for,
)

from piggycron import Scheduler, SchedulerMiddleware, StoreError, current_run


@pytest.mark.parametrize(("engine", "driver"), [("postgresql", "psycopg"), ("mysql", "pymysql")])
def test_a_missing_driver_gives_the_install_command(engine, driver):
    code = (
        f"import sys, piggycron; sys.modules[{driver!r}] = None; piggycron.Scheduler(sys.argv[1])"
    )
    assert f'pip install ".[{engine}]"' in python(code, f"{engine}://db/site").stderr


@pytest.mark.parametrize("share", ["database", "server"])
def test_two_sites_keep_their_rows_and_locks_apart(database, share):
    url = database.new_url()
    first = Scheduler(url)
    second = Scheduler(f"{url}?prefix=other_" if share == "database" else database.new_url())
    second.add(lambda: "second", name="task", every="1h", lock="db")
    first.add(lambda: len(second.run_due()), name="task", every="1h", lock="db")
    first.run_due()
    assert [[run.detail for run in site.history()] for site in (first, second)] == [
        ["1"],
        ["second"],
    ]


def test_no_connection_is_held_while_idle(database):
    scheduler = Scheduler(database.new_url())
    task = scheduler.add(lambda: len(database.sessions()), name="task", every="1h")
    poke(scheduler)
    assert int(task.history()[0].detail) >= 1
    wait_for(lambda: database.sessions() == [])


def test_a_run_that_lost_its_connection_takes_its_lock_again_and_goes_on(database):
    scheduler, done = Scheduler(database.new_url()), []

    def send(item):
        done.append(item)
        if item in (1, 3):
            database.drop_connections()

    task = scheduler.add(lambda: current_run().each(range(4), send, in_doubt="skip"), name="task")
    task.schedule()
    scheduler.run_due()
    assert done == [0, 1, 2, 3]
    assert outcomes(task) == ["ok"]


def test_a_run_that_another_process_took_over_stops_and_writes_nothing(database):
    url, done = database.new_url(), []
    first, second = Scheduler(url), Scheduler(url)

    def send(item):
        done.append(item)
        if item == 1:
            database.drop_connections()
            second.run_due()

    for scheduler in (first, second):
        task = scheduler.add(lambda: current_run().each(range(4), send, in_doubt="skip"), name="t")
    task.schedule()
    first.run_due()
    assert done == [0, 1, 2, 3]
    assert outcomes(task) == ["interrupted", "ok"]
    assert "in doubt: '1'" in task.history()[1].detail


def test_finished_work_that_was_taken_for_interrupted_is_put_right(database):
    url, calls = database.new_url(), []
    first, second = Scheduler(url), Scheduler(url)

    def invoice():
        calls.append(1)
        database.drop_connections()
        second.run_due()
        return outcomes(task)

    for scheduler in (first, second):
        task = scheduler.add(invoice, retries=2)
    task.schedule(key="k")
    first.run_due()
    assert (task.job("k").state, task.job("k").result) == ("done", ["interrupted"])
    assert outcomes(task) == ["ok"]
    assert task.status().healthy


def test_the_servers_idle_limit_does_not_end_a_long_task(database):
    scheduler = Scheduler(database.new_url())
    scheduler.add(lambda: time.sleep(2.5), name="task", every="1h")
    database.sql(database.idle_limit[0])
    try:
        assert [run.outcome for run in scheduler.run_due()] == ["ok"]
    finally:
        database.sql(database.idle_limit[1])


def test_a_host_with_a_wrong_clock_does_not_run_a_slot_again(database, monkeypatch):
    scheduler, real = Scheduler(database.new_url()), time.time
    task = scheduler.add(lambda: None, name="task", every="1h")
    for error in (0, 7200, -7200, 0):
        monkeypatch.setattr("time.time", lambda error=error: real() + error)
        scheduler.run_due()
    assert outcomes(task) == ["ok"]


def test_a_wrong_password_is_logged_once_and_never_shown(database, caplog):
    scheduler = Scheduler(database.new_url().replace(PASSWORD, "hunter2"))
    poke(scheduler)
    poke(scheduler)
    assert len(errors(caplog)) == 1 and "hunter2" not in caplog.text


@pytest.mark.parametrize("engine", ["postgresql", "mysql"])
def test_a_server_that_never_answers_holds_up_no_request_and_gets_one_connection(engine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        scheduler = Scheduler(f"{engine}://u:p@127.0.0.1:{silent.getsockname()[1]}/site")
        app = SchedulerMiddleware(hello, scheduler)
        visit(app)
        with closing(silent.accept()[0]):
            for _ in range(20):
                scheduler.dispatcher.gate.wake()
                assert visit(app) == [b"hello"]
            assert scheduler.dispatcher.pool._threads == 1
            silent.close()
    scheduler.stop()


@contextmanager
def pgbouncer(postgresql, mode, *settings):
    url, port, folder = postgresql.new_url(), free_port(), postgresql.folder
    (folder / "users").write_text(f'"site" "{PASSWORD}"\n')
    (folder / "pool.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgresql.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"pool_mode = {mode}\nauth_type = plain\nauth_file = users\n" + "\n".join(settings)
    )
    with running([find("pgbouncer"), "-q", "pool.ini"], **postgresql.as_user):
        wait_for(lambda: is_listening(port))
        yield url.replace(f":{postgresql.port}/", f":{port}/")


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("settings", [(), ("server_round_robin = 1", "min_pool_size = 2")])
def test_a_pooler_that_shares_sessions_is_refused(postgresql, mode, settings):
    with pgbouncer(postgresql, mode, *settings) as url:
        for _ in range(3):
            scheduler = Scheduler(url)
            scheduler.add(pytest.fail, name="task", every="1h")
            with pytest.raises(StoreError, match="session mode"):
                scheduler.run_due()


def test_a_pooler_that_keeps_sessions_works_and_its_locks_exclude(postgresql):
    with pgbouncer(postgresql, "session") as url:
        first, second = Scheduler(url), Scheduler(url)
        second.add(pytest.fail, name="task", every="1ms")
        first.add(lambda: time.sleep(0.01) or len(second.run_due()), name="task", every="1ms")
        assert [(run.outcome, run.detail) for run in first.run_due()] == [("ok", "0")]
        first.stop()
        second.stop()


def test_running_tasks_share_one_connection_and_leave_the_site_its_own(database):
    scheduler, together, counts = Scheduler(database.new_url()), threading.Barrier(4), []
    database.drop_connections()

    def work():
        together.wait(40)
        current_run().step("count", lambda: counts.append(len(database.sessions())))
        together.wait(40)

    for number in range(4):
        scheduler.add(work, name=f"task {number}", every="1h")
    poke(scheduler)
    assert counts == [1] * 4
    assert [run.outcome for run in scheduler.history()] == ["ok"] * 4


def test_four_busy_workers_with_nothing_due_keep_within_a_hosts_hourly_limits(mariadb, monkeypatch):
    def used():
        counts = dict(mariadb.sql("SHOW GLOBAL STATUS"))
        return int(counts["Connections"]), int(counts["Questions"])

    monkeypatch.setattr("piggycron._store.server._LINGER", 0)
    url, clock = mariadb.new_url(), Clock()
    elapsed = lambda: (clock.now - START).total_seconds()  # noqa: E731
    monkeypatch.setattr("piggycron._dispatch.gate.time", SimpleNamespace(monotonic=elapsed))
    monkeypatch.setattr("piggycron._wsgi.monotonic", elapsed)
    workers = [clock.drives(Scheduler(url, on_problem=print)) for _ in range(4)]
    for worker in workers:
        worker.add(pytest.fail, name="yearly", cron="@yearly")
        worker.run_due()
    apps = [SchedulerMiddleware(hello, worker) for worker in workers]
    before = used()
    for _ in range(3600):
        clock.move(seconds=1)
        for worker, app in zip(workers, apps, strict=True):
            visit(app)
            while not worker.dispatcher.pool.is_idle:
                time.sleep(0.001)
    connections, queries = (now - then for now, then in zip(used(), before, strict=True))
    assert 200 < connections < 250
    assert queries < 5000


@pytest.mark.parametrize("engine", ["mariadb", "mysql"])
@pytest.mark.parametrize(
    ("rule", "count"), [({"after": "9d"}, 100_000), ({"cron": "0 0 29 2 *"}, 10_000)]
)
def test_one_tasks_backlog_is_not_read_for_the_others(request, engine, rule, count):
    server = request.getfixturevalue(engine)
    scheduler = Scheduler(url := server.new_url(), enabled=False)
    backlog, *others = (scheduler.add(bool, name=f"task{n}") for n in range(30))
    backlog.schedule_many({"key": str(n), **rule} for n in range(count))
    for table in ("jobs", "schedules"):  # statistics that know of one task only
        server.sql(f"ANALYZE TABLE {url.rpartition('/')[2]}.piggycron_v2_{table}")
    for task in others:
        task.schedule(key="one", **rule)
    backlog.schedule()
    server.sql("SET GLOBAL innodb_monitor_enable = icp_attempts")

    def rows_read():
        returned = server.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%'")
        passed_over = server.sql(
            "SELECT name, count FROM information_schema.innodb_metrics WHERE name = 'icp_attempts'"
        )
        return sum(int(rows) for _, rows in returned + passed_over)

    before = rows_read()
    assert len(scheduler.run_due()) == 1
    assert len(scheduler.status()) == 30
    assert rows_read() - before < 5000


def test_a_known_due_time_and_a_job_of_our_own_do_not_wait_for_the_next_look(database):
    scheduler = Scheduler(database.new_url())
    task, app = scheduler.add(lambda: None, name="task"), SchedulerMiddleware(hello, scheduler)
    visit(app)
    settle(scheduler)
    task.schedule(key="now")
    wait_for(lambda: task.job("now").state == "done", 30)
    settle(scheduler)
    task.schedule(key="soon", after="1s")
    wait_for(lambda: visit(app) and task.job("soon").state == "done", 30)
    scheduler.stop()


FREEZER = """
    import os, signal, sys
    import piggycron._store.server
    piggycron._store.server.LONGEST_SILENCE = 2
    store = piggycron.Scheduler(sys.argv[1]).dispatcher.site.store
    with store.write():
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_worker_frozen_inside_a_transaction_is_cut_off(database):
    url = database.new_url()
    task = Scheduler(url).add(print)
    with running_python(FREEZER, url, stdout=-1) as frozen:
        try:
            frozen.stdout.readline()
            assert task.job(task.schedule()).state == "waiting"
        finally:
            frozen.kill()


def test_a_folder_store_names_the_frozen_process_that_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr("piggycron._store.store.PATIENCE", 0.1)
    with running_python(FREEZER, tmp_path, stdout=-1) as frozen:
        try:
            frozen.stdout.readline()
            with pytest.raises(StoreError, match=f"process {frozen.pid} has kept it locked"):
                Scheduler(tmp_path).add(print).schedule()
        finally:
            frozen.kill()


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII", "EUC_JP"])
def test_any_text_survives_a_database_that_is_not_utf_8(postgresql, encoding):
    text = "\xe4 \U0001f437 \x01000041 \\u00e4"
    url = postgresql.new_url(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    scheduler = Scheduler(url)
    task = scheduler.add(lambda: current_run().log(text) or text, name="t\xe2che \u6f22")
    task.schedule_many([{"key": text}, {"key": "other"}])
    assert [run.outcome for run in scheduler.run_due()] == ["ok", "ok"]
    run = task.history()[1]
    assert (run.key, run.detail, run.log) == (text, text, f"{text}\n")
    assert task.job(text).result == text


def test_mysqls_default_login_works_with_a_cold_cache_and_no_tls(mysql):
    url = mysql.new_url()
    mysql.sql("FLUSH PRIVILEGES")
    assert Scheduler(f"{url}?ssl=false").status() == []


def test_the_manuals_filter_keeps_alembic_from_dropping_the_store(postgresql):
    import sqlalchemy
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext

    url, names = postgresql.new_url(), {}
    Scheduler(url).pause()
    exec(
        re.search(r"^def include_name.*\n.*", (ROOT / "docs/stores.md").read_text(), re.M)[0], names
    )
    address = url.replace(PASSWORD, quote(PASSWORD, safe="")).replace("ql:", "ql+psycopg:")
    engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        plans = [
            compare_metadata(
                MigrationContext.configure(connection, opts=options), sqlalchemy.MetaData()
            )
            for options in ({}, {"include_name": names["include_name"]})
        ]
    assert "remove_table" in [step[0] for step in plans[0]]
    assert plans[1] == []


def test_no_job_starts_under_a_lock_that_another_process_has_taken_meanwhile(database):
    url, started, release = database.new_url(), [], threading.Event()
    first, second = Scheduler(url), Scheduler(url)

    def work(n):
        started.append(n)
        if n == 0:
            database.drop_connections()
            second.poke()
            wait_for(lambda: 1 in started)
        elif n == 1:
            release.wait(60)

    for scheduler in (first, second):
        task = scheduler.add(work)
    task.schedule_many({"kwargs": {"n": n}} for n in range(3))
    first.run_due()
    assert started == [0, 1]
    release.set()
    settle(second)
    assert started == [0, 1, 2]


def test_an_async_task_outlasts_a_restart_of_the_database(postgresql):
    scheduler = Scheduler(postgresql.new_url())

    async def task():
        await asyncio.to_thread(postgresql.stop)
        try:
            await asyncio.sleep(0.6)  # two of the run's polls
        finally:
            await asyncio.to_thread(postgresql.start)

    scheduler.add(task).schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]


def test_a_fork_while_another_thread_waits_for_the_server_leaves_a_working_child(database):
    code = """
        import os, signal, sys, threading
        from piggycron import Scheduler
        scheduler, asking = Scheduler(sys.argv[1]), threading.Event()
        sleep = "SELECT SLEEP(2)" if sys.argv[1].startswith("mysql") else "SELECT pg_sleep(2)"

        def ask():
            with scheduler.dispatcher.site.store.read() as db:
                asking.set()
                db.execute(sleep)
                print("parent")

        (thread := threading.Thread(target=ask)).start()
        asking.wait()
        threading.Event().wait(0.2)
        if (child := os.fork()) == 0:
            os._exit(len(scheduler.history()))
        threading.Timer(30, os.kill, (child, signal.SIGKILL)).start()
        status = os.waitpid(child, 0)[1]
        thread.join()
        print(status, flush=True)
        os._exit(0)
    """
    assert python(code, database.new_url()).stdout == "parent\n0\n"
