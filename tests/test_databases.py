"""What only a database server can do wrong."""

import socket
import time
from contextlib import closing

import pytest
from databases import PASSWORD, find
from support import (
    errors,
    free_port,
    hello,
    is_listening,
    outcomes,
    poke,
    python,
    running,
    visit,
    wait_for,
)

from piggycron import Scheduler, SchedulerMiddleware, StoreError, current_run
from piggycron._store.url import DatabaseURL


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("postgres://u:p%40ss@db:6543/site", ("postgresql", "u", "p@ss", "db", 6543, "site")),
        ("mysql+pymysql://u:a@/#?:b@db/u$site\n", ("mysql", "u", "a@/#?:b", "db", None, "u$site")),
        ("postgresql://[::1]/site?password=x", ("postgresql", None, "x", "::1", None, "site")),
        ("postgresql:///site", ("postgresql", None, "", None, None, "site")),
    ],
)
def test_urls_are_read_as_people_paste_them(url, parts):
    url = DatabaseURL(url)
    assert (url.engine, url.user, url.password, url.host, url.port, url.database) == parts


def test_a_prefix_cannot_carry_sql():
    with pytest.raises(ValueError, match="prefix"):
        Scheduler("mysql://u@db/site?prefix=x;drop")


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


def test_a_transaction_pooler_is_refused(postgresql):
    url, port, folder = postgresql.new_url(), free_port(), postgresql.folder
    (folder / "users").write_text(f'"site" "{PASSWORD}"\n')
    (folder / "pool.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgresql.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "pool_mode = transaction\nauth_type = plain\nauth_file = users\n"
    )
    scheduler = Scheduler(url.replace(f":{postgresql.port}/", f":{port}/"))
    scheduler.add(pytest.fail, name="task", every="1h")
    with running([find("pgbouncer"), "-q", "pool.ini"], **postgresql.as_user):
        wait_for(lambda: is_listening(port))
        with pytest.raises(StoreError, match="pooler"):
            scheduler.run_due()
