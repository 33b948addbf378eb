"""A job is stored if and only if its transaction commits, and then once."""

import ast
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
REPLICA = """
DATABASES["other"] = DATABASES["default"] | {"OPTIONS": {
    "sqlite3": {"init_command": "PRAGMA query_only = 1"},
    "postgresql": {"options": "-c default_transaction_read_only=on"},
    "mysql": {"init_command": "SET SESSION TRANSACTION READ ONLY"},
}[DATABASES["default"]["ENGINE"].rpartition(".")[2]]}
"""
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

    def after_a_while(self):
        """The marks and the doubts, once no row waits for another database any longer."""
        code = """
            from piggycron.django import _moving
            _moving._LONGEST_WAIT = 0
            scheduler.run_due()
            print([doubt.detail for doubt in scheduler.tasks[mark.module_path].doubts()])
        """
        doubts = ast.literal_eval(self.run(code))
        return lines(self.folder / "marks"), doubts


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


def test_a_second_database_without_autocommit_counts_once_it_has_written(any_shop):
    swap = "DATABASES = {'default': DATABASES['other'], 'other': DATABASES['default']}"
    any_shop.add("settings.py", f"{swap}\nDATABASES['other']['AUTOCOMMIT'] = False")
    code = """
        write("other"), mark.enqueue("rolled back"), transaction.rollback("other")
        rows("other"), mark.enqueue("after a rollback"), transaction.rollback("other")
        write("other"), mark.enqueue("committed"), transaction.commit("other")
        mark.enqueue("after a commit"), write("other"), transaction.rollback("other")
        with atomic("other"):
            write("other"), transaction.set_rollback(True, "other")
        mark.enqueue("after a savepoint"), transaction.rollback("other")
        for ending in ("rollback", "commit"):
            with atomic():
                write(), mark.enqueue(f"before a write and {ending}"), write("other")
            getattr(transaction, ending)("other")
        write("other"), mark.enqueue("never committed"), die()
    """
    any_shop.run(code, KILLED)
    kept = ["after a rollback", "committed", "after a commit", "after a savepoint"]
    assert sorted(any_shop.marks()) == sorted([*kept, "before a write and commit"])


def test_a_later_write_that_is_undone_or_follows_the_commit_holds_no_job_back(shop):
    shop.add("settings.py", "DATABASES['other']['AUTOCOMMIT'] = False")
    code = """
        with atomic():
            write(), mark.enqueue("undone")
            with atomic("other"):
                write("other"), transaction.set_rollback(True, "other")
        with atomic():
            write(), on_commit(lambda: write("other")), mark.enqueue("in a callback")
        print(jobs())
    """
    assert shop.run(code) == "['undone', 'in a callback']"


@pytest.mark.parametrize(
    "commit",
    [
        "connection.connection.commit()",
        "connection.cursor().execute('COMMIT')",
        "connection.set_autocommit(True)",
    ],
)
def test_a_commit_in_other_ways_keeps_the_job(commit, shop):
    code = f"""
        from django.db import connection
        transaction.set_autocommit(False)
        write(), mark.enqueue("kept"), {commit}, connection.close()
    """
    shop.run(code)
    assert shop.marks() == ["kept"]


def test_on_postgresql_a_function_that_writes_makes_a_second_database_count(shop, postgresql):
    use_server(shop, postgresql)
    shop.add("settings.py", "DATABASES['other'] = DATABASES['default'] | {'AUTOCOMMIT': False}")
    code = """
        from django.db import connections
        connections["other"].cursor().callproc("lo_create", [0])
        mark.enqueue("rolled back"), transaction.rollback("other")
        print(jobs())
    """
    assert shop.run(code) == "[]"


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
        with atomic():
            write()
            savepoint = transaction.savepoint()
            mark.enqueue("rolled back to a savepoint")
            transaction.savepoint_rollback(savepoint)
        try:
            with atomic():
                write(), on_commit(lambda: 1 / 0)
                mark.enqueue("after an error")
        except ZeroDivisionError:
            pass
        transaction.set_autocommit(False)
        mark.enqueue("rolled back by hand")
        transaction.rollback()
        mark.enqueue("by hand")
        write()
        transaction.commit()
        from django.contrib.auth.models import Group
        print(Group.objects.count(), jobs())
    """
    output = shop.run(code, status=None)
    assert "5 ['kept', 'after an error', 'by hand']" in output
    assert output.count("manage.py migrate piggycron --database=default") == 1
    assert "piggycron_outbox" not in shop.manage("piggycron", "run", status=None)


def test_before_migrate_the_admins_and_the_page_are_told_once(shop):
    settings = """
        ADMINS = ["admin@example.org"] if find_spec("django.tasks") else [("", "admin@example.org")]
        EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
    """
    shop.add("settings.py", settings)
    shop.manage("migrate", "piggycron", "0001")
    for word in "ab":
        shop.run(f"with atomic(): write(); mark.enqueue({word!r})")
    assert shop.manage("piggycron", "run", status=None).count("Subject:") == 1
    assert "1 in doubt" in shop.manage("piggycron", "status", status=1)
    marks, [doubt] = shop.after_a_while()
    assert marks == ["a", "b"]
    assert "manage.py migrate piggycron --database=default" in doubt


def test_a_job_from_a_migration_that_comes_before_the_table_is_no_problem(shop):
    shop.manage("migrate", "piggycron", "0001")
    code = """
        from django.core.management import call_command
        from django.db.models.signals import pre_migrate
        migration = atomic(lambda **_: (write(), mark.enqueue("kept")))
        pre_migrate.connect(migration, sender=apps.get_app_config("auth"))
        call_command("migrate")
    """
    shop.run(f"from django.apps import apps{textwrap.dedent(code)}")
    assert shop.after_a_while() == (["kept"], [])


@pytest.mark.parametrize("how", ["atomic", "by hand"])
def test_before_migrate_a_job_that_the_store_cannot_take_is_reported(how, shop):
    shop.manage("migrate", "piggycron", "0001")
    code = f"""
        scheduler.dispatcher.site.on_problem = print
        transaction.set_autocommit({how == "atomic"})
        with store_is_down():
            with atomic():
                write(), mark.enqueue("lost")
            transaction.commit()
    """
    assert "is lost" in shop.run(code)
    _, [doubt] = shop.after_a_while()
    assert '"lost"' in doubt


def test_on_postgresql_a_commit_after_an_error_is_a_rollback(shop, postgresql):
    use_server(shop, postgresql)
    code = """
        from contextlib import suppress
        with atomic(), suppress(Exception):
            mark.enqueue("rolled back"), rows()
        print(jobs())
    """
    assert shop.run(code) == "[]"


BOTH_ORDERS = pytest.mark.parametrize(
    "blocks", ["atomic('other'), atomic()", "atomic(), atomic('other')"], ids=["last", "first"]
)


@BOTH_ORDERS
def test_a_replica_has_no_say_in_a_job(blocks, any_shop):
    any_shop.add("settings.py", REPLICA)
    code = f"""
        with {blocks}:
            write()
            mark.enqueue("replica rolled back")
            transaction.set_rollback(True, "other")
        with {blocks}:
            mark.enqueue("primary rolled back")
            transaction.set_rollback(True)
        with atomic("other"):
            mark.enqueue("replica alone")
            transaction.set_rollback(True, "other")
        with {blocks}:
            write()
            mark.enqueue("killed")
            kill_at_commit()
    """
    assert "migrate" not in any_shop.run(code, KILLED)
    assert any_shop.marks() == ["replica rolled back", "replica alone", "killed"]


def test_an_sqlite_file_that_is_opened_read_only_has_no_say_in_a_job(shop):
    shop.add("settings.py", "DATABASES['other']['NAME'] = f'file:{BASE_DIR}/other-db?mode=ro'")
    shop.run("with atomic('other'), atomic(): write(); mark.enqueue(1); kill_at_commit()", KILLED)
    assert shop.marks() == ["1"]


def test_a_primary_that_has_turned_read_only_keeps_its_say(shop):
    shop.add("settings.py", f"{REPLICA}\nDATABASES['default'] = DATABASES['other']")
    shop.run("with atomic('other'), atomic(): mark.enqueue('rolled back'); write()", status=1)
    assert shop.marks() == []


@BOTH_ORDERS
def test_a_second_database_with_no_table_keeps_its_say_and_costs_no_job(blocks, any_shop):
    any_shop.manage("migrate", "piggycron", "0001", "--database=other")
    code = f"""
        for rolled_back in ("default", "other"):
            with {blocks}:
                write(), write("other")
                mark.enqueue(rolled_back)
                transaction.set_rollback(True, rolled_back)
        with {blocks}:
            write(), write("other")
            mark.enqueue("kept")
        print(jobs(), rows())
        with store_is_down(), {blocks}:
            write(), write("other")
            mark.enqueue("late")
    """
    assert any_shop.run(code) == "['kept'] 0"
    assert any_shop.after_a_while() == (["kept", "late"], [])


@pytest.mark.parametrize("killed_at", ["default", "other"])
@pytest.mark.parametrize("migration", ["0001", "0002"], ids=["no table", "table"])
def test_a_kill_loses_no_job_to_a_second_database_that_is_only_read(migration, killed_at, shop):
    shop.manage("migrate", "piggycron", migration, "--database=other")
    code = f"write(); mark.enqueue('kept'); kill_at_commit({killed_at!r})"
    shop.run(f"with atomic('other'), atomic(): {code}", KILLED)
    assert shop.after_a_while() == (["kept"], [])


@pytest.mark.parametrize("killed_at", ["default", "other"])
@pytest.mark.parametrize("early", [True, False], ids=["early write", "late write"])
def test_a_job_is_in_doubt_if_a_kill_hides_a_commit_with_no_table(early, killed_at, shop):
    shop.manage("migrate", "piggycron", "0001", "--database=other")
    code = f"""
        with atomic("other"):
            with atomic():
                write(), {early} and write("other")
                mark.enqueue("unsure")
            write("other")
            kill_at_commit("other") if {killed_at!r} == "other" else die()
    """
    shop.run(code, KILLED)
    marks, [doubt] = shop.after_a_while()
    assert marks == []
    assert '"unsure"' in doubt
    assert shop.run("print(rows())") == "0"


@pytest.mark.parametrize("migration", ["0001", "0002"], ids=["no table", "table"])
def test_no_sweep_takes_a_job_between_its_two_commits(migration, shop):
    shop.manage("migrate", "piggycron", migration, "--database=other")
    code = """
        for word in ("rolled back", "kept"):
            with atomic("other"):
                with atomic():
                    write()
                    mark.enqueue(word)
                remind.cancel("k")
                write("other")
                transaction.set_rollback(word == "rolled back", "other")
    """
    shop.run(code)
    assert shop.after_a_while() == (["kept"], [])


def test_a_transaction_with_no_table_has_its_row_in_the_default_database(shop):
    shop.manage("migrate", "piggycron", "0001", "--database=other")
    code = """
        with store_is_down(), atomic("other"):
            write("other"), mark.enqueue("kept")
        with atomic("other"):
            write("other"), mark.enqueue("unsure"), kill_at_commit("other")
    """
    shop.run(code, KILLED)
    marks, [doubt] = shop.after_a_while()
    assert marks == ["kept"]
    assert '"unsure"' in doubt


@pytest.mark.parametrize("rolls_back", [True, False])
def test_a_job_that_tires_of_a_reader_runs_once_and_a_rollback_is_reported(rolls_back, shop):
    code = f"""
        from piggycron.django import _moving
        from concurrent.futures import ThreadPoolExecutor
        with atomic("other"), ThreadPoolExecutor() as pool:
            with atomic():
                write(), mark.enqueue("once")
            _moving._LONGEST_WAIT = 0
            pool.submit(scheduler.run_due).result()
            write("other"), transaction.set_rollback({rolls_back}, "other")
    """
    shop.run(code)
    marks, doubts = shop.after_a_while()
    assert marks == ["once"]
    assert len(doubts) == rolls_back


def test_a_callback_that_raises_between_two_commits_loses_no_job(shop):
    code = """
        from contextlib import suppress
        with atomic("other"), suppress(ZeroDivisionError), atomic():
            write(), write("other"), on_commit(lambda: 1 / 0)
            mark.enqueue("kept")
    """
    shop.run(code)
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


def test_a_block_whose_connection_is_closed_leaves_no_job(any_shop):
    code = """
        from django.db import connection
        with atomic():
            write(), mark.enqueue("before"), connection.close(), mark.enqueue("after")
        with atomic():
            write(), mark.enqueue("kept")
    """
    any_shop.run(code)
    assert any_shop.marks() == ["kept"]


def test_a_job_in_one_block_costs_four_queries(any_shop):
    code = """
        from django.db import connection
        from django.test.utils import CaptureQueriesContext
        with CaptureQueriesContext(connection) as queries, atomic():
            write(), mark.enqueue("kept")
        print(*(query["sql"].split()[0] for query in queries))
    """
    framing = ("BEGIN", "COMMIT", "SAVEPOINT", "RELEASE")
    _, *verbs = [verb for verb in any_shop.run(code).split() if verb not in framing]
    assert verbs == ["INSERT", "SELECT", "SELECT", "DELETE"]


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


@pytest.mark.parametrize("aliases", [["default"], ["default", "other"]], ids=["one", "two"])
def test_random_programs_leave_the_jobs_and_the_rows_that_they_committed(aliases, any_shop):
    any_shop.run(f"from shop.programs import check; check({aliases}, range(60))")


def test_on_postgresql_a_second_database_that_awaits_its_rollback_is_not_queried(shop, postgresql):
    use_server(shop, postgresql)
    shop.add("settings.py", "DATABASES['other'] = DATABASES['default'] | {}")
    code = """
        with atomic("other"), atomic("other"):
            transaction.set_rollback(True, "other"), mark.enqueue("rolled back")
        print(jobs())
    """
    assert shop.run(code) == "[]"


@pytest.mark.parametrize("work", ["write()", "pass"], ids=["writing", "read-only"])
def test_the_jobs_of_one_commit_wait_only_once_for_a_store(work, shop):
    code = f"""
        from unittest.mock import patch
        from piggycron import StoreError
        with atomic():
            write(), mark.enqueue(0)
        store = type(scheduler.dispatcher.site.store)
        with patch.object(store, "write", side_effect=StoreError("locked")) as tries, atomic():
            {work}; [*map(mark.enqueue, range(1, 20))]
        print(tries.call_count)
    """
    assert shop.run(code) == "1"
    assert shop.marks() == list(map(str, range(20)))


def test_an_async_receiver_joins_the_transaction_of_its_sender(shop):
    code = """
        from django.db.models.signals import post_save
        async def receive(**details):
            await mark.aenqueue(f"awaited {word}")
            schedule_on_commit(remind, kwargs={"word": f"called {word}"})
        post_save.connect(receive)
        for word in ("rolled back", "kept"):
            with atomic():
                write(), transaction.set_rollback(word == "rolled back")
        word = "alone"
        write()
    """
    shop.run(code)
    assert sorted(shop.marks()) == ["awaited alone", "awaited kept", "called alone", "called kept"]


def test_async_code_does_not_wait_for_ever_for_a_thread_that_waits_for_it(shop):
    code = """
        import asyncio, threading
        from asgiref.sync import async_to_sync, sync_to_async
        from piggycron.django import _commit
        _commit._CALLER_PATIENCE = 0.1
        async def view(word):
            busy = asyncio.create_task(sync_to_async((done := threading.Event()).wait)(30))
            await asyncio.sleep(0)
            mark.enqueue(word), done.set()
            assert await busy
        async_to_sync(view)("alone")
        for word in ("rolled back", "kept"):
            with atomic():
                write(), async_to_sync(view)(word)
                transaction.set_rollback(word == "rolled back")
        with store_is_down():
            async_to_sync(view)("lost")
    """
    shop.run(code)
    marks, [doubt] = shop.after_a_while()
    assert marks == ["alone", "kept"]
    assert '["lost"]' in doubt


def test_savepoints_may_be_spelt_as_on_sql_server_and_have_comments(shop):
    code = """
        from django.db import connection
        connection.ops.savepoint_create_sql = "SAVE TRANSACTION {} /* a view */".format
        connection.ops.savepoint_rollback_sql = "ROLLBACK TRANSACTION {}; -- a view".format
        def for_sqlite(execute, sql, *details):
            sql = sql.replace("SAVE TRANSACTION", "SAVEPOINT")
            return execute(sql.replace("ROLLBACK TRANSACTION", "ROLLBACK TO"), *details)
        with connection.execute_wrapper(for_sqlite), atomic():
            write(), mark.enqueue("kept")
            with atomic():
                mark.enqueue("rolled back"), transaction.set_rollback(True)
    """
    shop.run(code)
    assert shop.marks() == ["kept"]


def test_a_callback_cancels_only_a_job_that_came_before_it(shop):
    code = """
        with atomic():
            write()
            schedule_on_commit(remind, key="a", kwargs={"word": "before"})
            on_commit(lambda: (remind.cancel("a"), remind.cancel("b")))
            schedule_on_commit(remind, key="b", kwargs={"word": "after"})
    """
    shop.run(code)
    assert shop.marks() == ["after"]


@pytest.mark.parametrize("when", ["after='1h'", "cron='0 7 1 1 *'"])
def test_a_callback_cancels_no_later_job_that_another_worker_has_moved(when, shop):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        def cancel():
            ThreadPoolExecutor(1).submit(scheduler.run_due).result()
            assert remind.cancel("k")
        with atomic():
            write(), on_commit(cancel)
            schedule_on_commit(remind, key="k", kwargs={{"word": "after"}}, {when})
        print([found.key for found in (*remind.jobs(), *remind.schedules())])
    """
    assert shop.run(code).strip() == "['k']"


def test_an_earlier_callback_finds_a_job_that_has_no_row(shop):
    code = "with atomic(): on_commit(lambda: result.refresh()); result = mark.enqueue('kept')"
    shop.run(code)
    assert shop.marks() == ["kept"]


def test_an_interrupt_while_the_rows_are_written_rolls_the_block_back(any_shop):
    code = """
        from contextlib import suppress
        from django.contrib.auth.models import Group
        from django.db import connection
        def interrupt(execute, sql, values, *details):
            if "second" in str(values):
                raise KeyboardInterrupt
            return execute(sql, values, *details)
        with suppress(KeyboardInterrupt), connection.execute_wrapper(interrupt), atomic():
            write(), mark.enqueue("first"), mark.enqueue("second")
        print(connection.get_autocommit(), Group.objects.count(), rows(), jobs())
    """
    assert any_shop.run(code) == "True 0 0 []"


@pytest.mark.parametrize("ending", ["pass", "die()"], ids=["commit", "kill"])
def test_on_sqlite_a_job_does_not_wait_for_its_own_threads_next_transaction(ending, shop):
    shop.add("settings.py", "DATABASES['default']['OPTIONS'] = {'timeout': 20}")
    code = f"""
        import time
        with atomic("other"):
            with atomic():
                write(), mark.enqueue("kept")
            with atomic():
                start = time.monotonic()
                write(), write("other")
                assert time.monotonic() - start < 15
            {ending}
    """
    shop.run(code, 0 if ending == "pass" else KILLED)
    assert shop.after_a_while() == (["kept"] * (ending == "pass"), [])


def test_a_constraint_that_fails_at_the_commit_leaves_no_job(any_shop):
    code = """
        from contextlib import suppress
        from django.contrib.auth.models import User
        from django.db import IntegrityError
        with suppress(IntegrityError), atomic():
            mark.enqueue("rolled back")
            User.groups.through.objects.create(user_id=7, group_id=7)
        with atomic():
            write(), mark.enqueue("kept")
    """
    any_shop.run(code)
    assert any_shop.marks() == ["kept"]
