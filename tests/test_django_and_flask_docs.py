"""The examples of docs/django.md and docs/flask.md, each in an empty folder."""

from importlib.util import find_spec

import pytest
from django_sites import Site
from servers import gunicorn, serving
from support import blocks, get, wait_for

STORE = "home/piggycron/mysite"


pytestmark = pytest.mark.usefixtures("home")


def test_djangos_examples_work_in_a_new_project(folder):
    site = Site(folder, source=None)
    site.python("-m", "django", "startproject", "mysite", ".")
    site.manage("startapp", "shop")
    site.add("mysite/settings.py", "INSTALLED_APPS += ['shop']")
    for block in blocks("django.md"):
        name = block.split()[1]
        text = block if find_spec("django.tasks") else block.replace("django.tasks", "django_tasks")
        site.add(name if "/" in name else f"mysite/{name}", text)
    site.manage("check", "--fail-level=WARNING")
    site.manage("migrate")
    assert "Ran 1 test" in site.manage("test", status=None)
    site.manage("test")
    sign_up = "import shop.tasks as t, types; t.sign_up(types.SimpleNamespace(pk=1))"
    site.manage("shell", "-c", sign_up)
    for task in ("audit", "report"):
        site.manage("piggycron", "run", task)
    with serving(gunicorn(app="mysite.wsgi"), folder) as server:
        assert get(server.port, "/piggycron/health").status == 200
        wait_for(lambda: len(site.history(STORE)) == 3)
    runs = [(run.task, run.outcome) for run in site.history(STORE)]
    assert runs == [("audit", "ok"), ("report", "ok"), ("sessions", "ok")]


@pytest.fixture
def flask_site(folder):
    site = Site(folder, source=None)
    site.add("app.py", *blocks("flask.md"))
    return site


def test_flasks_example_is_healthy_in_an_empty_folder(flask_site):
    with serving(gunicorn(app="app:create_app()"), flask_site.folder) as server:
        assert get(server.port, "/piggycron/").status == 403
        wait_for(lambda: len(flask_site.history(STORE)) == 2)
        assert get(server.port, "/piggycron/health").status == 200
    assert {run.outcome for run in flask_site.history(STORE)} == {"ok"}


@pytest.mark.parametrize("arguments", [[], ["hello"], ["--loop"]])
def test_the_plain_command_refuses_a_flask_factory_and_uses_up_no_slot(flask_site, arguments):
    output = flask_site.python("-m", "piggycron", "--app=app", "run", *arguments, status=2)
    assert "flask --app MODULE piggycron" in output
    flask_site.python("-m", "flask", "piggycron", "run")
    assert [run.outcome for run in flask_site.history(STORE)] == ["ok", "ok"]


def test_the_plain_command_takes_the_module_that_calls_the_factory(flask_site):
    flask_site.add("wsgi.py", "from app import create_app\napplication = create_app()")
    flask_site.python("-m", "piggycron", "--app=wsgi", "run", "hello")
    assert [run.detail for run in flask_site.history(STORE)] == ["app"]
