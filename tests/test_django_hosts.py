"""The middleware line, on each real server."""

import sys

import pytest
from django_sites import Site
from servers import BIN, HOSTS, gunicorn, serving
from support import get, lines, wait_for


def uvicorn(folder, port):
    return [BIN / "uvicorn", f"--port={port}", "--host=127.0.0.1", "asgi_app:application"]


@pytest.fixture
def site(folder):
    site = Site(folder)
    site.manage("migrate")
    return site


@pytest.mark.parametrize("host", [*HOSTS, "uvicorn"])
def test_the_visitor_is_answered_first_and_the_job_finishes_with_no_more_traffic(host, site):
    if host == "passenger" and sys.version_info >= (3, 12):
        pytest.skip("Debian 12's Passenger imports imp")
    if host == "gunicorn-gevent-preload":  # Django's connections need the patch to come first
        app = site.folder / "app.py"
        app.write_text(f"from gevent import monkey\nmonkey.patch_all()\n{app.read_text()}")
    with serving({**HOSTS, "uvicorn": uvicorn}[host], site.folder) as server:
        # The task cannot end until it is released, so a visitor who waited for it would hang.
        assert get(server.port, "/enqueue/slow").status == 200
        wait_for(lambda: lines(site.folder / "started"))
        (site.folder / "release").touch()
        wait_for(site.history)
    assert [run.outcome for run in site.history()] == ["ok"]
    assert lines(site.folder / "finished") == ["1"]


@pytest.mark.parametrize("host", [gunicorn(), uvicorn], ids=["wsgi", "asgi"])
def test_a_request_that_an_earlier_middleware_answers_still_starts_tasks(host, site):
    site.add("settings.py", "MIDDLEWARE.insert(0, 'django.middleware.security.SecurityMiddleware')")
    site.add("settings.py", "SECURE_SSL_REDIRECT = True")
    site.add("urls.py", "from piggycron.django import site_scheduler")
    site.add("urls.py", "site_scheduler().add(os.getpid, every='1h')")
    with serving(host, site.folder) as server:
        assert get(server.port).status == 301
        assert wait_for(site.history)[0].task == "getpid"


@pytest.mark.parametrize("host", [gunicorn(), uvicorn], ids=["wsgi", "asgi"])
def test_a_streaming_response_can_wait_for_its_own_job(host, site):
    with serving(host, site.folder) as server:
        assert get(server.port, "/stream").body == b"SUCCESSFUL"


@pytest.mark.parametrize("host", [gunicorn(), uvicorn], ids=["wsgi", "asgi"])
def test_a_server_that_is_stopped_lets_a_run_reach_its_checkpoint(host, site):
    with serving(host, site.folder) as server:
        get(server.port, "/enqueue/patient")
        wait_for(lambda: lines(site.folder / "started"))
        server.terminate()
        server.wait(30)
    assert [run.outcome for run in site.history()] == ["stopped"]


LOOP_VIEW = """
import asyncio
from django.urls import reverse
from shop.api import task

loops = []

@task
async def compare():
    return [asyncio.get_running_loop() in loops, reverse("home"), await User.objects.acount()]

async def ask(request):
    loops.append(asyncio.get_running_loop())
    return HttpResponse((await compare.aenqueue()).id)

urlpatterns += [path("ask", ask)]
"""


@pytest.mark.parametrize(
    ("host", "is_shared"), [(gunicorn(), False), (uvicorn, True)], ids=["wsgi", "asgi"]
)
def test_an_async_task_runs_on_the_views_loop_only_under_asgi(host, is_shared, site):
    site.add("urls.py", LOOP_VIEW)
    site.add("settings.py", "FORCE_SCRIPT_NAME = '/shop'")
    with serving(host, site.folder) as server:
        get(server.port, "/ask")
        assert wait_for(site.history)[0].detail == str([is_shared, "/shop/", 0])


OWN_ASYNC_TASKS = """
from django.urls import get_urlconf, reverse
from django.utils import timezone, translation
from piggycron import current_run
from piggycron.django import site_scheduler

async def state():
    zone = timezone.get_current_timezone_name()
    return f"{reverse('home')} {translation.get_language()} {zone} {get_urlconf()}"

def in_a_step():
    return current_run().step("state", state)

def in_another_language():
    with translation.override("es"), timezone.override("Europe/Madrid"):
        return in_a_step()

declared = [site_scheduler().add(f) for f in (state, in_a_step, in_another_language)]

async def ask(request):
    translation.activate("de"), timezone.activate("Europe/Berlin")
    return HttpResponse([task.schedule() for task in declared])

urlpatterns += [path("ask", ask)]
"""


@pytest.mark.parametrize("host", [gunicorn(), uvicorn], ids=["wsgi", "asgi"])
def test_async_tasks_and_steps_have_the_state_of_their_run(host, site):
    site.add("urls.py", OWN_ASYNC_TASKS)
    site.add("settings.py", "FORCE_SCRIPT_NAME = '/shop'")
    with serving(host, site.folder) as server:
        get(server.port, "/ask")
        wait_for(lambda: len(site.history()) == 3)
    assert {run.task: run.detail for run in site.history()} == {
        "state": "/shop/ en-us Asia/Tokyo None",
        "in_a_step": "/shop/ en-us Asia/Tokyo None",
        "in_another_language": "/shop/ es Europe/Madrid None",
    }
