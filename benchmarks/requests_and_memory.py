"""What a site pays for having piggycron: per request, per start, and in memory."""

import asyncio
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from time import monotonic as time_now

import schedule
from measure import medians, seconds, show
from servers import gunicorn, serving
from support import get, poke, python, settle, wait_for

from piggycron import Scheduler, SchedulerMiddleware, asgi, new_session


def app(environ, start_response):
    return ()


class Empty:
    def __init__(self, app):
        self.app = app

    def __call__(self, environ, start_response):
        return self.app(environ, start_response)


class OnlyTheClock(Empty):
    def __call__(self, environ, start_response):
        app = self.app
        if time_now() > 0.0:
            return app(environ, start_response)
        return None


class RunPending(Empty):
    def __init__(self, app, jobs):
        self.app, self.jobs = app, jobs

    def __call__(self, environ, start_response):
        self.jobs.run_pending()
        return self.app(environ, start_response)


def per_call(wsgi, number=100_000, **environ):
    names = {"wsgi": wsgi, "environ": environ}
    return lambda: timeit.timeit("wsgi(environ, None)", globals=names, number=number) / number * 1e9


async def asgi_app(scope, receive, send):
    pass


class EmptyASGI(Empty):
    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


def per_await(app, number=50_000):
    async def requests():
        scope = {"type": "http"}
        for _ in range(number):
            await app(scope, None, None)

    return lambda: seconds(lambda: asyncio.run(requests())) / number * 1e9


def gate(folder):
    for count in (10, 1000):
        scheduler, jobs = Scheduler(folder / str(count)), schedule.Scheduler()
        for number in range(count):
            scheduler.add(bool, name=str(number), every="1h")
            jobs.every().hour.do(bool)
        poke(scheduler)
        ours = SchedulerMiddleware(app, scheduler)
        picky = SchedulerMiddleware(app, scheduler, trigger=new_session())
        ns = medians(
            21,
            bare=per_call(app),
            empty=per_call(Empty(app)),
            clock=per_call(OnlyTheClock(app)),
            ours=per_call(ours),
            peer=per_call(RunPending(app, jobs), 100_000 // count),
        )
        show(
            f"nothing due, {count:,} tasks",
            f"{ns['ours']:.0f} ns",
            f"{ns['ours'] / ns['empty']:.2f}x an empty middleware",
            f"{ns['ours'] / ns['clock']:.2f}x one that only reads the clock",
            f"adds {(ns['peer'] - ns['bare']) / (ns['ours'] - ns['bare']):.0f}x less than schedule",
        )

        ns = medians(
            21,
            empty=per_await(EmptyASGI(asgi_app)),
            ours=per_await(asgi.SchedulerMiddleware(asgi_app, scheduler)),
        )
        show(
            "  under ASGI",
            f"{ns['ours']:.0f} ns",
            f"{ns['ours'] / ns['empty']:.2f}x an empty middleware",
        )

        def gate_open(wsgi, scheduler=scheduler):
            settle(scheduler)
            scheduler.dispatcher.gate.wake()
            return seconds(lambda: wsgi({}, None)) * 1000

        ms = medians(100, quiet=partial(gate_open, ours), new=partial(gate_open, picky))
        show(f"gate open, {count:,} tasks", f"{ms['quiet']:.3f} ms")
        show("  with new_session, a new visitor", f"{ms['new']:.3f} ms")
        settle(scheduler)
        scheduler.dispatcher.gate.wake()
        returning = per_call(picky, 10_000, HTTP_COOKIE="theme=dark; session=abc")()
        show("  with new_session, a returning visitor", f"{returning / 1e6:.3f} ms")


OURS = """
from piggycron import Scheduler, SchedulerMiddleware
from piggycron.tasks import delete_old_files
scheduler = Scheduler(sys.argv[1] + "/store", import_name="app")
scheduler.add(delete_old_files(sys.argv[1] + "/uploads", older_than="1d"), every="1h")
application = SchedulerMiddleware(lambda *call: (), scheduler)
"""
PEER = """
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
"""


def figure(code, folder):
    done = python(f"import os, sys, time\n{code}", folder)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def startup(folder):
    def timed(code):
        clocked = f"began = time.perf_counter()\n{code}\nprint(time.perf_counter() - began)"
        return lambda: figure(clocked, folder) * 1000

    (folder / "uploads").mkdir()
    figure(f"{OURS}\nprint(len(scheduler.run_due()))", folder)
    request = OURS + "application({'wsgi.run_once': True}, None)"
    ms = medians(21, ours=timed(OURS), request=timed(request), peer=timed(PEER))
    for what, key in (
        ("import, declare and wrap", "ours"),
        ("  and an idle CGI request", "request"),
    ):
        faster = f"{ms['peer'] / ms[key]:.1f}x faster than importing APScheduler"
        show(what, f"{ms[key]:.1f} ms", f"{faster} ({ms['peer']:.0f} ms)")


RESIDENT = "int(open('/proc/self/statm').read().split()[1]) * os.sysconf('SC_PAGESIZE') / 1e6"


def memory(folder):
    def resident(code):
        flask = "import flask\nflask.Flask('site').test_client().get('/')"
        return lambda: figure(f"{flask}\n{code}\ntime.sleep(0.7)\nprint({RESIDENT})", folder)

    (folder / "uploads").mkdir()
    ours = OURS.replace('"/store"', 'f"/{os.getpid()}"') + "application({}, None)"
    peer = PEER + (
        "store = SQLAlchemyJobStore(f'sqlite:///{sys.argv[1]}/peer.db')\n"
        "peer = BackgroundScheduler(jobstores={'default': store})\n"
        "peer.start()\npeer.add_job('os:getpid')"
    )
    mb = medians(3, flask=resident(""), ours=resident(ours), peer=resident(peer))
    added, peers = mb["ours"] - mb["flask"], mb["peer"] - mb["flask"]
    show("added to a Flask worker", f"{added:.1f} MB", f"{added / peers:.2f}x APScheduler's")
    growth = f"""{OURS}
task = scheduler.add(lambda: None, name="job")
sizes = []
for batch in range(101):
    for _ in range(1000):
        task.schedule()
    application({{}}, None)
    while task.status().waiting_jobs:
        time.sleep(0.1)
    sizes.append({RESIDENT})
print(sizes[-1] - sizes[0])
"""
    command = [sys.executable, "-c", f"import os, sys, time\n{growth}", folder]
    show("growth over 100,000 runs", f"{float(subprocess.check_output(command)):.1f} MB")


SITE = """
import os, time, flask
from pathlib import Path
from piggycron import Scheduler, SchedulerMiddleware
HERE = Path(__file__).parent
application = site = flask.Flask(__name__)
site.route("/")(lambda: "hello")

def burn():
    (HERE / "burning").touch()
    end = time.monotonic() + 60
    while (HERE / "burning").exists() and time.monotonic() < end:
        sum(n * n for n in range(2_000_000))

if os.environ["HOW"] == "APScheduler's thread":
    from apscheduler.schedulers.background import BackgroundScheduler
    peer = BackgroundScheduler()
    peer.start()
    peer.add_job(burn)
elif os.environ["HOW"] != "no task":
    scheduler = Scheduler(HERE / os.environ["HOW"], import_name="app")
    scheduler.add(burn, every="1h", process=os.environ["HOW"] == "process=True")
    application = SchedulerMiddleware(site, scheduler)
"""


def latency(folder):
    (folder / "app.py").write_text(SITE)
    p99 = {}
    for how in ("APScheduler's thread", "no task", "our thread", "process=True"):
        with serving(gunicorn(), folder, HOW=how) as server:
            get(server.port)
            wait_for(lambda how=how: how == "no task" or (folder / "burning").exists())
            request = partial(get, server.port)
            times = [time.sleep(0.002) or seconds(request) * 1000 for _ in range(700)]
            (folder / "burning").unlink(missing_ok=True)
        p99[how] = statistics.quantiles(times, n=100)[98]
        better = p99["APScheduler's thread"] / p99[how]
        show(f"request p99, {how}", f"{p99[how]:.1f} ms", f"{better:.1f}x better than APScheduler")


BACKLOG = """
import time, flask
from pathlib import Path
from piggycron import Scheduler, SchedulerMiddleware
site = flask.Flask(__name__)
site.route("/")(lambda: "hello")
scheduler = Scheduler(Path(__file__).parent / "store")
scheduler.add(bool, name="backlog")
scheduler.add(bool, name="tick", every="1s")
application = SchedulerMiddleware(site, scheduler)
"""


def backlog(folder):
    (folder / "app.py").write_text(BACKLOG)
    scheduler = Scheduler(folder / "store")
    scheduler.add(bool, name="backlog")
    for count in (0, 100_000):
        scheduler.tasks["backlog"].schedule_many([{}] * count)
        with serving(gunicorn(), folder) as server:
            request = partial(get, server.port)
            times = [time.sleep(0.004) or seconds(request) * 1000 for _ in range(2000)]
        ticks = scheduler.find("tick").history(6)
        late = max((run.started - run.due_at).total_seconds() * 1000 for run in ticks)
        p99 = statistics.quantiles(times, n=100)[98]
        show(
            f"request p99, {count:,} jobs due", f"{p99:.1f} ms", f"another task {late:.0f} ms late"
        )
