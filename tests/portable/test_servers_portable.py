"""A site like the README's, on the servers that people develop with."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from anywhere import kill
from support import EXAMPLES, ROOT, free_port, get, is_listening, running, wait_for

from piggycron import Scheduler

README_SITE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
MORE = """
import os, time
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from piggycron import current_run
from piggycron.admin import AdminApp, HealthApp

def note(name, text):
    (BASE / "notes" / f"{name} {text} {time.perf_counter_ns()}").touch()

note("server", os.getpid())

@scheduler.task(concurrency=2)
def mail(n):
    note("mail", n)

@scheduler.task
def long():
    def send(n):
        note("item", n)
        while n == 2 and (BASE / "hold").exists():
            time.sleep(0.01)
    current_run().each(range(5), send, in_doubt="skip")

pages = {"/admin": AdminApp(scheduler, authorize=bool), "/health": HealthApp(scheduler)}
application = DispatcherMiddleware(application, pages)
"""
FLASK_APP = """
from flask import Flask
app = Flask(__name__)
app.add_url_rule("/", "home", lambda: "hello")
"""
DJANGO_APP = """
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
app = get_wsgi_application()
urlpatterns = [path("", lambda request: HttpResponse("hello"))]
"""
DJANGO_SETTINGS = """
import os, pathlib
pathlib.Path(f"notes/server {os.getpid()}").touch()
WSGI_APPLICATION = "mysite.app"
INSTALLED_APPS = ["piggycron.django"]
MIDDLEWARE = ["piggycron.django.SchedulerMiddleware"]
PIGGYCRON = {"store": "~/piggycron/mysite", "tasks": {"check": {"command": "check", "every": "1h"}}}
"""
FILES = {
    "wsgi.py": README_SITE + MORE,
    "mysite.py": FLASK_APP,
    "settings.py": "DEBUG, SECRET_KEY = True, 'x'\n"
    "ROOT_URLCONF, WSGI_APPLICATION = 'mysite', 'wsgi.application'",
    # `flask run` serves only a Flask app.
    "develop.py": "import flask, wsgi\n"
    "app = flask.Flask(__name__)\napp.wsgi_app = wsgi.application",
}
SERVERS = {
    "flask": "flask --app develop run --debug --port {port}",
    "django": "django runserver --settings settings 127.0.0.1:{port}",
    "waitress": "waitress --listen=127.0.0.1:{port} wsgi:application",
}


@pytest.fixture
def notes(tmp_path):
    return lambda name: sorted(
        int(path.name.split()[1]) for path in tmp_path.glob(f"notes/{name} *")
    )


@pytest.fixture
def serve(tmp_path, notes, monkeypatch):
    for name in ("HOME", "USERPROFILE"):  # the README keeps its store in the home folder
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("uploads", "notes"):
        (tmp_path / name).mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")

    @contextmanager
    def serve(server):
        if server == "django":
            (tmp_path / "mysite.py").write_text(DJANGO_APP)
        port, earlier = free_port(), notes("server")
        command = [sys.executable, "-m", *SERVERS[server].format(port=port).split()]
        with running(command, cwd=tmp_path, stdin=subprocess.DEVNULL) as process:
            wait_for(lambda: process.poll() is not None or is_listening(port), 90)
            get(port, "/health")
            pids = set(notes("server")) - set(earlier)
            try:
                yield port
            finally:
                for pid in pids:  # a reloader serves from a child
                    kill(pid)

    return serve


@pytest.fixture
def outside(tmp_path):
    """Another process's view of the site's store."""
    scheduler = Scheduler(tmp_path / "piggycron/mysite")
    scheduler.add(lambda n: None, name="mail")
    scheduler.add(lambda: None, name="long")
    yield scheduler
    scheduler.stop()


@pytest.mark.parametrize("server", SERVERS)
def test_a_request_runs_the_tasks_and_the_page_and_the_command_line_show_it(
    serve, outside, server, tmp_path
):
    with serve(server) as port:
        assert get(port).body == b"hello"
        wait_for(lambda: len(outside.history()) >= 2)
        assert b"refresh_feed" in get(port, "/admin/").body
        assert get(port, "/health").status == 200
    command = [sys.executable, "-m", "piggycron", "--app", "wsgi", "history", "--json"]
    environ = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    runs = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environ))
    assert sorted((run["task"], run["outcome"]) for run in runs) == [
        ("delete_old_files", "ok"),
        ("refresh_feed", "ok"),
    ]


def test_three_servers_run_each_task_and_job_once(serve, outside, notes):
    with ExitStack() as stack:
        outside.pause()
        outside.tasks["mail"].schedule_many({"kwargs": {"n": n}} for n in range(60))
        ports = [stack.enter_context(serve("waitress")) for _ in range(3)]
        outside.resume()
        wait_for(lambda: [get(port) for port in ports] and len(outside.history()) >= 62)
    assert notes("mail") == list(range(60))
    assert len(outside.find("refresh_feed").history()) == 1


def test_work_goes_on_in_another_server_after_a_kill(serve, outside, notes, tmp_path):
    (tmp_path / "hold").touch()
    task = outside.tasks["long"]
    task.schedule()
    with serve("waitress") as port:
        wait_for(lambda: get(port) and 2 in notes("item"))
    (tmp_path / "hold").unlink()
    with serve("waitress") as port:
        wait_for(lambda: get(port) and len(task.history()) == 2)
    assert [run.outcome for run in task.history()] == ["ok", "interrupted"]
    assert notes("item") == [0, 1, 2, 3, 4]


def test_the_demo_runs_as_the_manual_says(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMO_VAR", str(tmp_path))
    port = free_port()
    with running([sys.executable, EXAMPLES / "uploads/app.py", port], stdin=subprocess.DEVNULL):
        wait_for(lambda: is_listening(port), 90)
        statuses = [get(port, path).status for path in ("/", "/admin/", "/health")]
    assert statuses == [200, 200, 200]


def test_a_django_site_runs_a_management_command_from_its_settings_alone(serve, outside, tmp_path):
    with open(tmp_path / "settings.py", "a") as settings:
        settings.write(DJANGO_SETTINGS)
    with serve("django") as port:
        wait_for(lambda: get(port) and outside.history())
    assert [(run.task, run.outcome) for run in outside.history()] == [("check", "ok")]
