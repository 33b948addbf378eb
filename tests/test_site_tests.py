"""A site's own tests, laptop and staging copy do no harm. Django's runner is in its own file."""

import os
import subprocess
import sys
import textwrap
import time

import pytest
from support import START, hello, outcomes, poke, python, settle, visit

from piggycron import Scheduler, SchedulerMiddleware
from piggycron._doctor import examine
from piggycron.tasks import backup_sqlite, delete_old_files, ping, run_command
from piggycron.testing import sandbox

SITE = """
from pathlib import Path
import flask
from werkzeug.middleware.proxy_fix import ProxyFix
from piggycron import Scheduler, SchedulerMiddleware
from piggycron.flask import Piggycron
from piggycron.tasks import delete_old_files

HERE = Path(__file__).parent
scheduler = Scheduler(HERE / "store", import_name="mysite")
scheduler.add(delete_old_files(HERE / "uploads", older_than="1ms"), every="daily", name="sweep")
welcome = scheduler.add(lambda: "sent", name="welcome", process=True)
app = flask.Flask(__name__)
app.get("/")(lambda: welcome.schedule())
{wrap}
"""
WRAPS = {
    "extension": "Piggycron(scheduler, app, timer=True)",
    "inside": "app.wsgi_app = SchedulerMiddleware(app.wsgi_app, scheduler)",
    "proxied": "app.wsgi_app = SchedulerMiddleware(ProxyFix(app.wsgi_app), scheduler)",
}


@pytest.fixture
def mysite(tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "uploads/photo").touch()
    (tmp_path / "mysite.py").write_text(SITE.format(wrap=WRAPS["extension"]))
    return tmp_path


def run_pytest(folder, tests):
    (folder / "test_it.py").write_text(textwrap.dedent(tests))
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_untouched(folder):
    assert os.listdir(folder / "uploads") == ["photo"]
    assert not (folder / "store").exists()


@pytest.mark.parametrize("wrap", WRAPS)
def test_with_flasks_testing_requests_start_nothing_and_jobs_can_be_inspected(mysite, wrap):
    source = (mysite / "mysite.py").read_text()
    (mysite / "mysite.py").write_text(source.replace(WRAPS["extension"], WRAPS[wrap]))
    code = """
        import time
        from mysite import app, scheduler, welcome
        app.config["TESTING"] = True
        key = app.test_client().get("/").text
        time.sleep(0.3)
        print([job.key == key for job in welcome.jobs()], scheduler.history())
    """
    assert python(code, cwd=mysite).stdout == "[True] []\n"
    assert_untouched(mysite)


def test_under_pytest_each_test_has_a_scratch_store_and_run_due_still_works(mysite):
    (mysite / "conftest.py").write_text("import mysite\nmysite.welcome.schedule()")
    run_pytest(
        mysite,
        """
        import time, pytest
        from mysite import app, scheduler, welcome

        @pytest.mark.parametrize("again", range(2))
        def test_signing_up(again):
            app.test_client().get("/")
            scheduler.poke()
            scheduler.start()
            time.sleep(0.2)
            assert len(welcome.jobs()) == 1
            scheduler.tasks["sweep"].pause()
            assert [run.detail for run in scheduler.run_due()] == ["sent"]
        """,
    )
    assert_untouched(mysite)


def test_one_line_gives_a_suite_the_real_thing(mysite):
    (mysite / "conftest.py").write_text("import piggycron.testing\npiggycron.testing.go_live()")
    run_pytest(
        mysite,
        """
        import time
        from mysite import app, scheduler

        def test_it():
            app.testing = True
            app.test_client().get("/")
            for _ in range(2000):
                len(scheduler.history()) == 2 or time.sleep(0.02)
            scheduler.stop()
        """,
    )
    assert os.listdir(mysite / "uploads") == []
    assert len(Scheduler(mysite / "store").history()) == 2


@pytest.fixture
def built_ins(scheduler, tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "uploads/photo").touch()
    time.sleep(0.01)
    cleanup = delete_old_files(tmp_path / "uploads", older_than="1ms")
    scheduler.add(cleanup, every="1h")
    scheduler.add(lambda: cleanup(), name="wrapped", every="1h")
    scheduler.add(backup_sqlite(tmp_path / "no.db", to=tmp_path / "copies", keep=1), every="1h")
    scheduler.add(run_command(["touch", tmp_path / "touched"], timeout="1m"), every="1h")
    scheduler.add(ping("http://127.0.0.1:1/"), every="1h")
    return tmp_path


def test_in_the_sandbox_built_ins_touch_nothing(scheduler, built_ins):
    with sandbox(scheduler, now=START) as box:
        runs = box.advance("1h")
    assert [run.outcome for run in runs] == ["ok"] * 10
    assert all("only=" in run.detail for run in runs)
    assert [path.name for path in built_ins.rglob("*")] == ["uploads", "photo"]


def test_only_names_what_runs_in_the_sandbox_and_those_built_ins_work(scheduler, built_ins):
    with sandbox(scheduler, only=["delete_old_files", scheduler.tasks["run_command"]]) as box:
        assert {run.task for run in box.advance("1h")} == {"delete_old_files", "run_command"}
    assert sorted(path.name for path in built_ins.rglob("*")) == ["touched", "uploads"]


def test_only_refuses_a_name_that_is_no_task(scheduler):
    scheduler.add(print)
    with (
        pytest.raises(ValueError, match="Did you mean 'print'"),
        sandbox(scheduler, only=["pront"]),
    ):
        pass


@pytest.mark.parametrize(("option", "variable"), [(False, "1"), (True, "0"), (True, " False ")])
def test_a_site_that_is_off_stores_jobs_and_starts_nothing(tmp_path, monkeypatch, option, variable):
    monkeypatch.setenv("PIGGYCRON_ENABLED", variable)
    scheduler = Scheduler(tmp_path, enabled=option)
    task = scheduler.add(lambda: None, name="task")
    visit(SchedulerMiddleware(hello, scheduler, timer=True))
    task.schedule()
    scheduler.start()
    poke(scheduler)
    settle(scheduler)
    assert task.history() == []
    assert any("switched off" in finding.message for finding in examine(scheduler))
    scheduler.run_due()
    assert outcomes(task) == ["ok"]


def test_a_switch_that_is_neither_on_nor_off_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PIGGYCRON_ENABLED", "staging")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        Scheduler(tmp_path)


def test_a_tests_run_due_cleans_temporary_folders_and_never_the_sites_own(mysite, monkeypatch):
    (mysite / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(mysite / "temporary"))
    run_pytest(
        mysite,
        """
        import time
        from mysite import delete_old_files, scheduler

        def test_it(tmp_path):
            (tmp_path / "old").touch()
            time.sleep(0.02)
            scheduler.add(delete_old_files(tmp_path, older_than="1ms"), every="1h")
            real, temporary = sorted(scheduler.run_due(), key=lambda run: run.task != "sweep")
            assert "left out under test" in real.detail
            assert temporary.detail.startswith("deleted 1 file")
        """,
    )
    assert_untouched(mysite)


DJANGO_SITE = {
    "settings.py": 'SECRET_KEY, INSTALLED_APPS = "x", ["shop"]',
    "shop/__init__.py": """
        import os, piggycron
        task = piggycron.Scheduler(os.path.abspath("store")).add(print)
        task.schedule()
    """,
    "test_shop.py": """
        import django.test, shop
        class One(django.test.SimpleTestCase):
            def test_it(self):
                shop.task.schedule()
        class Two(One): ...
    """,
}


def run_django_script(folder, name, code, *arguments):
    (folder / "shop").mkdir()
    for path, text in {**DJANGO_SITE, name: code}.items():
        (folder / path).write_text(textwrap.dedent(text))
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    command = [sys.executable, name, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("call", ["django.setup()", "execute_from_command_line(['', 'check'])"])
def test_a_django_script_whose_argument_is_test_uses_the_real_store(tmp_path, call):
    code = f"import django\nfrom django.core.management import execute_from_command_line\n{call}"
    run_django_script(tmp_path, "mailing.py", code, "test")
    assert (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("manage.py", "django.setup()"),
        ("shopctl.py", "multiprocessing.set_start_method('fork')"),
        ("shopctl.py", "multiprocessing.set_start_method('spawn')"),
    ],
)
def test_djangos_test_command_spares_the_store_while_apps_load_and_in_workers(
    tmp_path, name, first
):
    code = f"""
        import django, multiprocessing
        from django.core.management import execute_from_command_line
        if __name__ == "__main__":
            {first}
            execute_from_command_line()
    """
    run_django_script(tmp_path, name, code, "test", "--parallel=2")
    assert not (tmp_path / "store").exists()
