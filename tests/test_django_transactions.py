"""A job is stored if and only if its transaction commits, and then once."""

import shutil
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from databases import PASSWORD
from django_sites import Site
from servers import HOSTS, gunicorn, serving, uwsgi_without_threads
from support import get, lines, wait_for

KILLED = -signal.SIGKILL
NO_AUTOCOMMIT = "DATABASES['default']['AUTOCOMMIT'] = False"
KILLED_AT_COMMIT = """
    with atomic():
        write()
        print(mark.enqueue("kept").id, flush=True)
        kill_at_commit()
"""


class Shop(Site):
    def __init__(self, folder, settings=""):
        super().__init__(folder, settings)
        self.add("urls.py", "from shop.shortcuts import *")

    def run(self, code, status=0):
        return super().run(f"from shop.shortcuts import *\n{textwrap.dedent(code)}", status)

    def marks(self):
        self.manage("piggycron", "run")
        return lines(self.folder / "marks")


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    site = Shop(tmp_path_factory.mktemp("migrated"))
    site.manage("migrate")
    return site.folder / "db"


@pytest.fixture
def shop(folder, migrated):
    for name in ("db", "other-db"):
        shutil.copy(migrated, folder / name)
    return Shop(folder)


def use_server(site, server):
    site.add("settings.py", "import pymysql; pymysql.install_as_MySQLdb()")
    settings = {
        "ENGINE": f"django.db.backends.{server.scheme}",
        "NAME": server.new_url().rpartition("/")[2],
        "USER": "site",
        "PASSWORD": PASSWORD,
        "HOST": "127.0.0.1",
        "PORT": server.port,
    }
    site.add("settings.py", f"DATABASES['default'] = {settings}")


@pytest.fixture(params=["sqlite", "postgresql", "mariadb", "mysql"])
def any_shop(request, shop):
    if request.param != "sqlite":
        use_server(shop, request.getfixturevalue(request.param))
        shop.manage("migrate")
    return shop


def test_a_kill_just_after_the_commit_loses_no_job(any_shop):
    result_id = any_shop.run(KILLED_AT_COMMIT, KILLED).split()[0]
    assert any_shop.run(f"print(jobs(), mark.get_result({result_id!r}).status)") == "[] READY"
    assert any_shop.marks() == ["kept"]
    assert any_shop.run(f"print(rows(), mark.get_result({result_id!r}).status)") == "0 SUCCESSFUL"


def test_a_leftover_has_a_result_in_a_process_that_never_imported_its_task(shop):
    code = KILLED_AT_COMMIT.replace('mark.enqueue("kept")', "seldom.rare.enqueue()")
    result_id = shop.run(f"from shop import seldom{textwrap.dedent(code)}", KILLED).split()[0]
    assert shop.run(f"print(mark.get_backend().get_result({result_id!r}).status)") == "READY"


def test_a_leftover_is_found_from_async_code(shop):
    result_id = shop.run(KILLED_AT_COMMIT, KILLED).split()[0]
    code = f"""
        import asyncio
        async def use():
            print(mark.get_result({result_id!r}).status)
            scheduler.tasks[mark.module_path].pause()
            scheduler.run_due()
        asyncio.run(use())
        print(jobs())
    """
    assert shop.run(code).split() == ["READY", "['kept']"]


@pytest.mark.parametrize("setting", ["PRAGMA journal_mode = WAL", "IMMEDIATE"])
def test_a_kill_loses_no_job_with_sqlites_other_settings(setting, shop):
    option = "init_command" if "PRAGMA" in setting else "transaction_mode"
    shop.add("settings.py", f"DATABASES['default']['OPTIONS'] = {{{option!r}: {setting!r}}}")
    shop.run("with atomic(): mark.enqueue('read-only')")
    shop.run(KILLED_AT_COMMIT, KILLED)
    assert shop.marks() == ["read-only", "kept"]


def test_a_kill_before_the_commit_leaves_no_job(shop):
    shop.run("with atomic(): write(); mark.enqueue('lost'); die()", KILLED)
    assert shop.marks() == []


@pytest.mark.parametrize("meanwhile", ["scheduler.run_due()", "remind.cancel('k')"])
def test_a_kill_between_storing_and_deleting_brings_no_job_back(meanwhile, shop):
    code = """
        from piggycron.django import _outbox_table
        _outbox_table.delete = die
        with atomic():
            write()
            schedule_on_commit(remind, key="k", kwargs={"word": "once"})
    """
    shop.run(code, KILLED)
    assert shop.run("print(rows(), len(remind.jobs()))") == "1 1"
    shop.run(
        f"from piggycron.django import _outbox_table as t; t.delete = lambda *_: 0; {meanwhile}"
    )
    assert shop.marks() == ["once"] * ("run_due" in meanwhile)
    assert shop.run("print(rows())") == "0"


def test_writers_and_sweepers_side_by_side_store_each_job_once(any_shop):
    writer = """
        import os
        for n in range(40):
            with atomic():
                write()
                mark.enqueue(f"{os.getpid()} {n}")
    """
    sweeper = "for _ in range(60): scheduler.run_due()"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(any_shop.run, [writer, writer, sweeper, sweeper]))
    marks = any_shop.marks()
    assert len(marks) == len(set(marks)) == 80
    assert any_shop.run("print(rows())") == "0"


def test_more_leftovers_than_one_commit_takes_are_stored_in_order(shop):
    shop.run("with atomic(): write(); [*map(mark.enqueue, range(250))]; kill_at_commit()", KILLED)
    assert shop.marks() == list(map(str, range(250)))


@pytest.mark.parametrize("work", ["write()", "pass"], ids=["writing", "read-only"])
@pytest.mark.parametrize("before", ["with atomic(): write(); mark.enqueue(1)", ""], ids=bool)
def test_a_store_that_is_down_only_delays_the_job(before, work, shop):
    shop.run(f"{before}\nwith store_is_down(), atomic(): {work}; mark.enqueue(2)\ndie()", KILLED)
    assert shop.marks() == ["1", "2"][not before :]


@pytest.mark.parametrize("work", ["write()", "pass"], ids=["writing", "read-only"])
def test_an_earlier_callback_that_raises_loses_no_job(work, shop):
    shop.run(f"with atomic(): {work}; on_commit(lambda: 1 / 0); mark.enqueue('kept')", status=1)
    assert shop.marks() == ["kept"]


def test_by_hand_a_commit_keeps_the_job_and_a_rollback_takes_it_back(any_shop):
    code = """
        transaction.set_autocommit(False)
        mark.enqueue("rolled back")
        transaction.rollback()
        result = mark.enqueue("plain")
        result.refresh()
        with atomic():
            mark.enqueue("in a block")
        with atomic():
            mark.enqueue("in a block that is rolled back")
            transaction.set_rollback(True)
        transaction.commit()
        mark.enqueue("never committed")
        scheduler.run_due()
    """
    any_shop.run(code)
    assert any_shop.marks() == ["plain", "in a block"]


def test_a_database_without_autocommit_is_always_in_a_transaction(any_shop):
    any_shop.add("settings.py", NO_AUTOCOMMIT)
    code = """
        mark.enqueue("before any query")
        with atomic():
            mark.enqueue("in a block")
        transaction.rollback()
        mark.enqueue("kept")
        transaction.commit()
        die()
    """
    any_shop.run(code, KILLED)
    assert any_shop.marks() == ["kept"]


def test_a_second_database_without_autocommit_that_is_only_read_holds_no_job_back(shop):
    shop.add("settings.py", "DATABASES['other']['AUTOCOMMIT'] = False")
    assert shop.run("rows('other'); mark.enqueue('kept'); print(jobs())") == "['kept']"


@pytest.mark.parametrize("outer", ["default", "other"])
def test_two_databases_must_both_commit_also_with_a_kill(outer, shop):
    inner = "other" if outer == "default" else "default"
    code = f"""
        with atomic({outer!r}):
            write({outer!r})
            with atomic({inner!r}):
                write({inner!r})
                mark.enqueue("%s")
                %s
    """
    shop.run(code % ("only the inner", f"kill_at_commit({inner!r})"), KILLED)
    shop.run(code % ("both", f"kill_at_commit({outer!r})"), KILLED)
    assert shop.marks() == ["both"]


def test_a_commit_by_hand_and_a_block_on_another_database_must_both_commit(shop):
    code = """
        transaction.set_autocommit(False)
        for by_hand in ("commit", "rollback"):
            for block in ("commit", "rollback"):
                with atomic("other"):
                    mark.enqueue(f"{by_hand} {block}")
                    getattr(transaction, by_hand)()
                    transaction.set_rollback(block == "rollback", "other")
    """
    shop.run(code)
    assert shop.marks() == ["commit commit"]


def test_a_leftover_yields_to_a_later_job_with_its_key_and_not_to_an_earlier(shop):
    code = """
        remind.schedule(key="a", kwargs={"word": "a first"})
        with atomic():
            write()
            schedule_on_commit(remind, key="b", kwargs={"word": "b first"})
            on_commit(die)
            for key in "abc":
                schedule_on_commit(remind, key=key, kwargs={"word": f"{key} left"})
            schedule_on_commit(remind, key="d", every="1h", kwargs={"word": "d left"})
            schedule_on_commit(remind, key="e", after="1h", kwargs={"word": "e left"})
    """
    shop.run(code, KILLED)
    shop.run("remind.schedule(key='c', kwargs={'word': 'c later'})")
    assert sorted(shop.marks()) == ["a left", "b left", "c later", "d left"]


def test_a_leftover_can_be_cancelled_and_yields_to_a_later_change_of_its_schedule(shop):
    code = """
        remind.schedule(key="b", every="1h", kwargs={"word": "b first"})
        with atomic():
            write()
            schedule_on_commit(remind, key="a", kwargs={"word": "a left"})
            schedule_on_commit(remind, key="b", every="1h", kwargs={"word": "b left"})
            kill_at_commit()
    """
    shop.run(code, KILLED)
    shop.run("remind.schedule(key='b', every='1h', kwargs={'word': 'b later'})")
    assert shop.run("print(remind.cancel('a'))") == "True"
    assert shop.marks() == ["b later"]


def test_a_copy_of_the_database_takes_no_job_to_another_site(shop):
    shop.run(KILLED_AT_COMMIT, KILLED)
    assert "outbox" not in shop.manage("dumpdata", "--all", "piggycron")
    (shop.folder / "store").rename(shop.folder / "live-store")  # the copy has the same paths
    shop.run("with atomic(): write(); mark.enqueue('its own')")
    assert shop.marks() == ["its own"]


@pytest.mark.parametrize("server", [None, "postgresql", "mariadb"])
def test_before_migrate_jobs_are_stored_at_the_commit_and_the_site_is_told(server, shop, request):
    if server:
        use_server(shop, request.getfixturevalue(server))
        shop.manage("migrate")
    shop.manage("migrate", "piggycron", "0001")
    code = """
        with atomic():
            write()
            mark.enqueue("kept").refresh()
            write()
        with atomic():
            write()
            mark.enqueue("rolled back")
            transaction.set_rollback(True)
        transaction.set_autocommit(False)
        mark.enqueue("by hand")
        write()
        transaction.commit()
        from django.contrib.auth.models import Group
        print(Group.objects.count(), jobs())
    """
    output = shop.run(code, status=None)
    assert "3 ['kept', 'by hand']" in output
    assert output.count("manage.py migrate piggycron --database=default") == 1
    assert "piggycron_outbox" not in shop.manage("piggycron", "run", status=None)


@pytest.mark.parametrize("server", [None, "postgresql", "mariadb"])
def test_a_transaction_on_a_replica_is_not_told_to_migrate(server, shop, request):
    if server:
        use_server(shop, request.getfixturevalue(server))
        shop.manage("migrate")
    options = {
        None: {"init_command": "PRAGMA query_only = 1"},
        "postgresql": {"options": "-c default_transaction_read_only=on"},
        "mariadb": {"init_command": "SET SESSION TRANSACTION READ ONLY"},
    }[server]
    shop.add("settings.py", f"DATABASES['other'] = DATABASES['default'] | {{'OPTIONS': {options}}}")
    code = "with atomic('other'), atomic(): on_commit(int, 'other'); write(); mark.enqueue('kept')"
    assert "migrate" not in shop.run(code, status=None)
    assert shop.marks() == ["kept"]


def test_a_router_that_works_only_in_requests_stops_nothing(shop):
    result_id = shop.run(KILLED_AT_COMMIT, KILLED).split()[0]
    router = """
        class Tenants:
            def db_for_write(self, model, **hints):
                raise LookupError("no tenant")
        DATABASE_ROUTERS = [Tenants()]
    """
    shop.add("settings.py", router)
    code = f"print(mark.get_result({result_id!r}).status, remind.cancel('k'))"
    assert shop.run(code) == "READY False"
    assert shop.marks() == ["kept"]


def test_a_leftover_is_found_while_the_sites_pool_has_no_connection_to_give(shop, postgresql):
    use_server(shop, postgresql)
    shop.manage("migrate")
    result_id = shop.run(KILLED_AT_COMMIT, KILLED).split()[0]
    shop.add("settings.py", "DATABASES['default']['OPTIONS'] = {'pool': True}")
    code = f"""
        from unittest.mock import Mock
        from django.db import connections
        pool = Mock(**{{"getconn.side_effect": die}})
        connections["default"]._connection_pools["default"] = pool
        print(mark.get_result({result_id!r}).status, remind.cancel("k"), jobs())
    """
    assert shop.run(code) == "READY False ['kept']"


def test_a_site_that_reads_uncommitted_rows_gets_no_job_from_a_rollback(shop, mariadb):
    use_server(shop, mariadb)
    options = {"isolation_level": "read uncommitted"}
    shop.add("settings.py", f"DATABASES['default']['OPTIONS'] = {options}")
    shop.manage("migrate")
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with atomic(), ThreadPoolExecutor() as pool:
            mark.enqueue("rolled back")
            pool.submit(atomic(mark.enqueue), "kept").result()
            remind.cancel("k")
            transaction.set_rollback(True)
    """
    shop.run(code)
    assert shop.marks() == ["kept"]


def test_a_read_only_transaction_on_postgresql_goes_on(shop, postgresql):
    use_server(shop, postgresql)
    shop.manage("migrate")
    code = """
        from django.db import connection
        with atomic():
            connection.cursor().execute("SET TRANSACTION READ ONLY")
            mark.enqueue("kept")
            print(rows())
        scheduler.run_due()
    """
    assert shop.run(code) == "0"
    assert shop.marks() == ["kept"]


def test_with_no_transaction_nothing_is_queried(shop):
    code = """
        from django.db.backends.signals import connection_created
        connection_created.connect(die)
        mark.enqueue("kept").refresh()
        print(jobs())
    """
    assert shop.run(code) == "['kept']"


BESIDE = """
    import sqlite3
    other = sqlite3.connect("db", timeout=0, isolation_level=None)
    def begin_by_reading():
        other.execute("BEGIN")
        other.execute("SELECT * FROM auth_group").fetchall()
    def then_write():
        other.execute("DELETE FROM auth_group")
"""


def test_on_sqlite_a_job_takes_no_lock_for_a_transaction_that_only_reads(shop):
    code = """
        with atomic():
            mark.enqueue("before any query")
            other.execute("BEGIN EXCLUSIVE"), other.commit()
            rows()
            mark.enqueue("beside a reader")
            begin_by_reading(), then_write()
            mark.enqueue("beside a writer")
        other.commit()
        print(len(jobs()))
    """
    assert shop.run(textwrap.dedent(BESIDE) + textwrap.dedent(code)) == "3"


def test_on_sqlite_a_job_from_before_the_first_write_follows_savepoints_and_outlives_a_kill(shop):
    code = """
        with atomic():
            savepoint = transaction.savepoint()
            mark.enqueue("rolled back")
            transaction.savepoint_rollback(savepoint)
            mark.enqueue("kept")
            with atomic():
                write()
                mark.enqueue("rolled back too")
                transaction.set_rollback(True)
            write()
    """
    shop.run(code)
    shop.run(f"{code}        kill_at_commit()", KILLED)
    assert shop.marks() == ["kept", "kept"]


def test_on_sqlite_a_sweep_does_not_write_beside_an_open_transaction(shop):
    shop.run(KILLED_AT_COMMIT, KILLED)
    code = """
        import threading
        begin_by_reading()
        (sweep := threading.Thread(target=scheduler.run_due)).start()
        sweep.join(3)
        then_write(), other.commit()
    """
    shop.run(textwrap.dedent(BESIDE) + textwrap.dedent(code))
    assert shop.marks() == ["kept"]


VIEWS = """
def by_hand(request):
    transaction.set_autocommit(False)
    mark.enqueue("kept")
    transaction.commit()
    return HttpResponse()

urlpatterns += [path("by-hand", by_hand)]
"""


def uvicorn(folder, port):
    options = [f"--port={port}", "--host=127.0.0.1"]
    return [sys.executable, "-m", "uvicorn", *options, "asgi_app:application"]


SERVERS = {
    "threads": gunicorn(),
    "no threads": uwsgi_without_threads(),
    "cgi": HOSTS["cgi"],
    "asgi": uvicorn,
}


def wait_until_swept(shop, port):
    """So that the job which follows is not found by a process's first look."""
    wait_for(lambda: get(port, "/enqueue/echo") and shop.history())


@pytest.mark.parametrize("host", SERVERS)
def test_a_views_commit_by_hand_starts_the_job_with_no_more_traffic(host, shop):
    shop.add("urls.py", VIEWS)
    with serving(SERVERS[host], shop.folder) as server:
        wait_until_swept(shop, server.port)
        assert get(server.port, "/by-hand").status == 200
        assert wait_for(lambda: lines(shop.folder / "marks"), 20) == ["kept"]


def test_a_commands_commit_by_hand_starts_the_job_at_the_next_requests(shop):
    with serving(gunicorn(), shop.folder) as server:
        wait_until_swept(shop, server.port)
        shop.run("transaction.set_autocommit(False); mark.enqueue('kept'); transaction.commit()")
        assert wait_for(lambda: get(server.port) and lines(shop.folder / "marks"), 20) == ["kept"]


def test_a_tasks_commit_by_hand_starts_the_job(shop):
    shop.add("urls.py", VIEWS)
    shop.add("urls.py", "tasks.first = tasks.task(lambda: by_hand(None) and None)")
    with serving(gunicorn(), shop.folder) as server:
        wait_until_swept(shop, server.port)
        get(server.port, "/enqueue/first")
        assert wait_for(lambda: lines(shop.folder / "marks"), 20) == ["kept"]


@pytest.mark.parametrize("host", SERVERS)
def test_traffic_finds_the_job_of_a_process_that_was_killed(host, shop):
    shop.add("urls.py", "from piggycron.django import _outbox; _outbox._SWEEP_EVERY = 3")
    with serving(SERVERS[host], shop.folder) as server:
        wait_until_swept(shop, server.port)
        shop.run(KILLED_AT_COMMIT, KILLED)
        assert wait_for(lambda: get(server.port) and lines(shop.folder / "marks")) == ["kept"]


def test_idle_requests_ask_the_sites_database_once_and_keep_no_connection(shop, postgresql):
    use_server(shop, postgresql)
    shop.manage("migrate")
    code = """
        import time
        from django.db.backends.signals import connection_created
        from django.test import Client
        from piggycron.testing import go_live
        go_live()
        opened = []
        connection_created.connect(lambda connection, **_: opened.append(connection), weak=False)
        for _ in range(30):
            Client().get("/")
            time.sleep(0.1)
        scheduler.stop()
        print([each.connection for each in opened])
    """
    assert shop.run(code) == "[None]"
