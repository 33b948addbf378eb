import os
import re
import subprocess
import sys
import time

import bottle
import flask
import pytest
from flask_wtf import CSRFProtect
from pages import Owner
from servers import gunicorn, serving
from support import EXAMPLES, get, outcomes, python, wait_for
from werkzeug.test import Client

from piggycron import Scheduler, SchedulerMiddleware
from piggycron.flask import Piggycron

DJANGO = EXAMPLES / "django_site"


def test_flask_tasks_get_the_latest_apps_context_and_the_command_is_ours(scheduler):
    extension = Piggycron(scheduler)
    task = scheduler.add(lambda: flask.current_app.name, name="task", every="1h")
    for name in ("first", "second"):
        extension.init_app(app := flask.Flask(name))
    assert app.test_client().get("/piggycron/").status_code == 404
    assert app.test_client().get("/piggycron/health").text == "ok\n"
    assert wait_for(task.history)[0].detail == "second"
    command = app.test_cli_runner().invoke
    assert '"detail": "second"' in command(args=["piggycron", "history", "--json"]).output
    assert command(args=["piggycron", "run", "nope"]).exit_code == 2
    assert "doctor" in command(args=["piggycron", "--help"]).output


def test_bottle_needs_no_adapter(scheduler):
    task, app = scheduler.add(lambda: None, name="task", every="1h"), bottle.Bottle()
    app.route("/")(lambda: "hello")
    assert Client(SchedulerMiddleware(app, scheduler)).get("/").text == "hello"
    assert wait_for(lambda: outcomes(task)) == ["ok"]


@pytest.fixture
def django(tmp_path):
    environ = {**os.environ, "DEMO_VAR": str(tmp_path), "DJANGO_SETTINGS_MODULE": "mysite.settings"}
    subprocess.run([sys.executable, "manage.py", "migrate", "-v0"], cwd=DJANGO, env=environ)

    def run(code):
        done = python(f"import mysite.wsgi\nif True:{code}", cwd=DJANGO, env=environ)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_django_tasks_leave_no_connection_open_but_spare_a_callers_transaction(django):
    code = """
        from django.db import connection, transaction
        from mysite.tasks import scheduler, count_users
        print([run.outcome for run in scheduler.run_due()], connection.connection)
        with transaction.atomic():
            count_users.schedule()
            print(scheduler.run_due()[0].detail, count_users())
    """
    assert django(code) == "['ok', 'ok'] None\n0 users 0 users\n"


def test_the_django_example_schedules_a_job_and_is_healthy(django):
    code = """
        from django.test import Client
        from mysite.tasks import welcome
        Client().post("/")
        print(welcome.jobs()[0].kwargs, Client().get("/piggycron/health").content)
    """
    assert django(code) == "{'user_id': 1} b'ok\\n'\n"


def test_manage_py_has_the_command_line(django):
    code = """
        import io
        from django.core.management import call_command, execute_from_command_line
        execute_from_command_line(["manage.py", "piggycron", "run", "count_users", "--json",
                                   "--settings=mysite.settings"])
        execute_from_command_line(["manage.py", "piggycron", "--help"])
        call_command("piggycron", "status", stdout=(output := io.StringIO()))
        print("captured", "every 30 seconds" in output.getvalue())
    """
    output = django(code)
    assert "Show the latest runs" in output
    assert '"detail": "0 users"' in output and output.endswith("captured True\n")


def test_in_a_browser_log_in_pause_a_task_on_four_workers_and_run_it_by_hand(browser, folder):
    def click(label):
        browser.find_element("xpath", f"//button[text()='{label}']").click()

    def browse_every_worker():
        workers = set()
        wait_for(lambda: workers.add(get(site.port, "/a/b/").body) or len(workers) == 4)

    host = gunicorn("--workers=4", app="app:create_app()")
    settings = {"DEMO_VAR": str(folder), "DEMO_EVERY": "100ms", "SCRIPT_NAME": "/a/b"}
    scheduler = Scheduler(folder / "piggycron")
    task = scheduler.add(print, name="heartbeat", every="100ms")
    with serving(host, folder, cwd=EXAMPLES / "flask_site", **settings) as site:
        browser.get(f"http://127.0.0.1:{site.port}/a/b/piggycron/")
        browser.find_element("name", "password").send_keys("demo")
        click("Log in")
        wait_for(lambda: browse_every_worker() or len(task.history()) >= 3)
        click("Pause")
        browser.find_element("xpath", "//button[text()='Resume']")
        wait_for(lambda: not task.status().running)
        before = task.history()

        # A worker looks at least once a second, so by now each would have run it many times.
        due = task.status().next_due.timestamp()
        wait_for(lambda: browse_every_worker() or time.time() > due + 3)
        assert task.history() == before

        click("Run now")
        click("Run it again")
        wait_for(lambda: task.history() != before)
        assert task.history()[1] == before[0] and task.history()[0].trigger == "manual"
        browser.get(f"http://127.0.0.1:{site.port}/a/b/piggycron/")
        browser.find_element("partial link text", "heartbeat").click()
        assert "Flask example is alive" in browser.find_element("id", "history").text
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_run_now_works_beside_flask_wtf_and_a_trigger_that_passes_admins_over(scheduler):
    app = flask.Flask("site")
    app.secret_key = "test"
    CSRFProtect(app)
    Piggycron(scheduler, app, authorize=lambda request: True, trigger=lambda request: False)
    task, client = scheduler.add(lambda: None, name="task"), app.test_client()
    token = re.search('"token" value="(.+?)"', client.get("/piggycron/").text)[1]
    client.post("/piggycron/", data={"token": token, "action": "run", "task": "task"})
    assert wait_for(lambda: outcomes(task)) == ["ok"]


def flask_site(scheduler, **options):
    app = flask.Flask("site")
    app.secret_key = "test"
    Piggycron(scheduler, app, authorize=lambda request: True, **options)
    return app, Owner(app.test_client(), "/piggycron/")


def test_flask_wtf_may_be_set_up_after_the_page(scheduler):
    app, owner = flask_site(scheduler)
    CSRFProtect(app)
    assert owner.open().press("Pause all").notice.startswith("Paused all tasks")


@pytest.mark.parametrize(
    "log_in_anew",
    [
        lambda session: session.update(_user_id="8"),
        lambda session: session.update(admin="bob"),
        lambda session: session.clear() or session.update(admin="ann"),
    ],
)
def test_a_flask_form_from_an_earlier_login_is_refused(scheduler, log_in_anew):
    _, owner = flask_site(scheduler)
    with owner.client.session_transaction() as session:
        session["admin"] = "ann"
    page = owner.open()
    with owner.client.session_transaction() as session:
        log_in_anew(session)
    assert page.press("Pause all").status == 403


def test_a_flask_session_that_is_signed_anew_at_each_request_keeps_its_forms(
    scheduler, monkeypatch
):
    ticks = iter(range(int(time.time()), 2**40))
    monkeypatch.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda self: next(ticks))
    _, owner = flask_site(scheduler)
    with owner.client.session_transaction() as session:
        session.permanent = True
    assert owner.open().press("Pause all").notice.startswith("Paused all tasks")


def test_a_flask_app_with_no_secret_key_has_working_forms(scheduler, caplog):
    app, owner = flask_site(scheduler, user=lambda request: "ann")
    app.secret_key = None
    owner.open().press("Pause all")
    assert "ann, on the admin page: Paused all tasks" in caplog.text
