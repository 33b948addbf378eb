"""The ASGI middleware, by itself and under real servers."""

import asyncio
import os
import signal
import sqlite3
from contextlib import closing

import fastapi
import flask
import pytest
from servers import BIN, HOSTS, serving
from support import get, hello, lines, outcomes, settle, wait_for
from websockets.sync.client import connect

from piggycron import Scheduler, SchedulerMiddleware, asgi, new_session

SITE = """
import asyncio, contextlib, os, time
from pathlib import Path
import httpx
from a2wsgi import ASGIMiddleware, WSGIMiddleware
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from piggycron import Scheduler, current_run
from piggycron.admin import AdminApp, HealthApp
from piggycron.asgi import SchedulerMiddleware

HERE = Path(__file__).parent
scheduler = Scheduler(HERE / "store")

def note(name, *words):
    with open(HERE / name, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

@contextlib.asynccontextmanager
async def lifespan(app):
    async with httpx.AsyncClient(trust_env=False) as app.state.client:
        yield
    note("events", "closed")

app = FastAPI(lifespan=lifespan)
app.add_middleware(SchedulerMiddleware, scheduler=scheduler, timer="TIMER" in os.environ)
app.mount("/tasks", WSGIMiddleware(AdminApp(scheduler, authorize=lambda request: True)))
app.add_route("/health", WSGIMiddleware(HealthApp(scheduler)))
app.get("/")(os.getpid)

@scheduler.task
async def fetch(url):
    return (await app.state.client.get(url)).status_code

@scheduler.task
async def nap(seconds):
    try:
        note("events", "began")
        await asyncio.sleep(seconds)
    finally:
        note("events", "ended")

if "TICK" in os.environ:
    @scheduler.task(every="200ms")
    async def tick():
        note("ticks", current_run().due_at.timestamp())

@app.get("/fetch")
async def ask_to_fetch(url: str):
    return await asyncio.to_thread(fetch.schedule, kwargs={"url": url})

@app.get("/nap")
def ask_to_nap(seconds: int):
    return nap.schedule(kwargs={"seconds": seconds})

@app.get("/stream")
def stream():
    return StreamingResponse(iter([b"one ", b"two"]))

@app.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())
    await socket.close()

application = ASGIMiddleware(app)
"""


def uvicorn(*options):
    return lambda folder, port: [BIN / "uvicorn", f"--port={port}", *options, "app:app"]


@pytest.fixture
def history(folder):
    (folder / "app.py").write_text(SITE)
    return lambda: [(run.outcome, run.detail) for run in Scheduler(folder / "store").history()]


def test_tasks_share_the_apps_client_under_several_workers(folder, history):
    with serving(uvicorn("--workers=3"), folder) as server:
        for count in range(1, 7):
            get(server.port, f"/fetch?url=http://127.0.0.1:{server.port}/")
            wait_for(lambda count=count: len(history()) == count)
    assert history() == [("ok", "200")] * 6


def test_streams_websockets_the_page_and_the_health_url_work(folder, history):
    with serving(uvicorn(), folder) as server:
        assert get(server.port, "/stream").body == b"one two"
        with connect(f"ws://127.0.0.1:{server.port}/echo", proxy=None) as socket:
            socket.send("hello")
            assert socket.recv() == "hello"
        assert b"fetch" in get(server.port, "/tasks/").body
        assert get(server.port, "/health").body == b"ok\n"


def test_a_timer_starts_with_the_lifespan_and_workers_take_each_slot_once(folder, history):
    with serving(uvicorn("--workers=3"), folder, TIMER="1", TICK="1"):
        wait_for(lambda: len(lines(folder / "ticks")) >= 15)
    assert len(set(lines(folder / "ticks"))) == len(lines(folder / "ticks"))


def test_shutdown_stops_a_run_before_the_app_closes_what_it_uses(folder, history):
    with serving(uvicorn(), folder) as server:
        get(server.port, "/nap?seconds=600")
        wait_for(lambda: lines(folder / "events"))
    assert lines(folder / "events") == ["began", "ended", "closed"]
    assert history()[0][0] == "stopped"


def test_a_locked_store_holds_up_no_request(folder, history):
    Scheduler(folder / "store").resume()
    with closing(sqlite3.connect(folder / "store/piggycron.sqlite3")) as db:
        db.execute("BEGIN EXCLUSIVE")
        with serving(uvicorn(), folder, TICK="1") as server:
            assert [get(server.port).status for _ in range(20)] == [200] * 20
            assert "locked" not in (folder / "log").read_text()
            db.rollback()
            wait_for(history)


@pytest.mark.parametrize("host", ["passenger", "litespeed", "gunicorn"])
def test_an_app_behind_a2wsgi_runs_its_tasks(folder, history, host):
    with serving(HOSTS[host], folder) as server:
        assert get(server.port, "/nap?seconds=1").status == 200
        assert wait_for(history) == [("ok", "")]


def test_django_which_has_no_lifespan_still_stops_its_runs_gracefully(folder):
    (folder / "app.py").write_text(
        "import asyncio, django.conf, django.core.asgi, piggycron.asgi\n"
        "django.conf.settings.configure(ROOT_URLCONF='app', SECRET_KEY='x')\n"
        f"urlpatterns, scheduler = [], piggycron.Scheduler('{folder}/store')\n"
        "scheduler.add(lambda: asyncio.sleep(600), name='nap', every='1h')\n"
        "app = django.core.asgi.get_asgi_application()\n"
        "app = piggycron.asgi.SchedulerMiddleware(app, scheduler)"
    )
    task = Scheduler(folder / "store").add(print, name="nap")
    with serving(uvicorn(), folder) as server:
        get(server.port)
        wait_for(lambda: task.status().running)
        os.kill(server.pid, signal.SIGTERM)
        server.wait(30)
    assert outcomes(task) == ["stopped"]


def call(app, **scope):
    asyncio.run(app({"type": "http", **scope}, "receive", "send"))


def test_the_apps_arguments_and_errors_pass_through(scheduler):
    task = scheduler.add(lambda: None, name="task", every="1h")

    async def app(*arguments):
        raise LookupError(arguments)

    with pytest.raises(LookupError, match=r"\(\{'type': 'http'\}, 'receive', 'send'\)"):
        call(asgi.SchedulerMiddleware(app, scheduler))
    wait_for(task.history)


def test_a_trigger_gets_the_same_request_as_under_wsgi(scheduler):
    task, seen = scheduler.add(lambda: None, name="task", every="1h"), []

    def trigger(request):
        seen.append((request.method, request.path, request.args["q"]))
        return new_session("sid")(request)

    app = asgi.SchedulerMiddleware(lambda *call: asyncio.sleep(0), scheduler, trigger=trigger)
    request = {"method": "POST", "root_path": "/a", "path": "/a/\xe9", "query_string": b"q=1"}
    call(app, **request, headers=[(b"cookie", b"theme=dark"), (b"cookie", b"sid=1")])
    settle(scheduler)
    assert task.history() == []
    call(app, **request, headers=[])
    wait_for(task.history)
    assert seen == [("POST", "/\xe9", "1")] * 2


@pytest.mark.parametrize(
    ("middleware", "app", "advice"),
    [
        (SchedulerMiddleware, fastapi.FastAPI(), "piggycron.asgi.SchedulerMiddleware"),
        (SchedulerMiddleware, lambda scope, receive, send: None, "is an ASGI app"),
        (asgi.SchedulerMiddleware, flask.Flask("site"), "piggycron.SchedulerMiddleware"),
        (asgi.SchedulerMiddleware, hello, "is a WSGI app"),
    ],
    ids=range(4),
)
def test_the_wrong_kind_of_app_is_refused(scheduler, middleware, app, advice):
    with pytest.raises(TypeError, match=advice):
        middleware(app, scheduler)


def test_a_poke_during_startup_runs_an_async_task_on_the_apps_loop(scheduler):
    loops = []

    @scheduler.task(every="1h")
    async def warm_up():
        loops.append(asyncio.get_running_loop())

    async def app(scope, receive, send):
        await receive()
        loops.append(asyncio.get_running_loop())
        scheduler.poke()
        await asyncio.to_thread(wait_for, warm_up.history)

    async def receive():
        return {"type": "lifespan.startup"}

    asyncio.run(asgi.SchedulerMiddleware(app, scheduler)({"type": "lifespan"}, receive, None))
    assert loops[0] is loops[1]


def test_an_app_that_breaks_as_it_starts_still_fails_its_startup(scheduler):
    async def app(*call):
        raise TypeError("a middleware got a wrong argument")

    with pytest.raises(TypeError, match="wrong argument"):
        call(asgi.SchedulerMiddleware(app, scheduler), type="lifespan")
