"""Work in volume: against huey and DBOS, in parallel, beside other workers, and by the million."""

import asyncio
import itertools
import statistics
import threading
import time
from contextlib import ExitStack
from functools import partial

from huey import SqliteHuey
from measure import medians, seconds, show
from support import Killed, kill, python, running_python, wait_for
from werkzeug.test import Client

from piggycron import Scheduler, current_run
from piggycron._model.rows import ItemRow
from piggycron._worker.progress import _digest
from piggycron.admin import AdminApp, HealthApp

JOBS = 20_000


def nothing(n):
    pass


def ours_in_bulk(store):
    scheduler = Scheduler(store)
    task = scheduler.add(nothing, concurrency=8)
    scheduler.run_due()
    stored = seconds(lambda: task.schedule_many({"kwargs": {"n": n}} for n in range(JOBS)))
    ran = seconds(scheduler.run_due)
    assert (task.status().waiting_jobs, task.status().healthy) == (0, True)
    scheduler.stop()
    return stored, stored + ran


def huey_in_bulk(path):
    peer, done = SqliteHuey(filename=str(path), fsync=True), itertools.count()
    task = peer.task(name="job")(lambda n: next(done) and None)

    def work():
        while job := peer.dequeue():
            peer.execute(job)

    def drain():
        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    stored = seconds(lambda: [task(n) for n in range(JOBS)])
    ran = seconds(drain)
    assert next(done) == JOBS
    return stored, stored + ran


def against_huey(folder):
    rounds = [(*ours_in_bulk(folder / f"o{n}"), *huey_in_bulk(folder / f"h{n}")) for n in range(3)]
    stored, whole, peer_stored, peer_whole = map(statistics.median, zip(*rounds, strict=True))
    show(f"store {JOBS:,} jobs", f"{stored:.2f} s", f"{peer_stored / stored:.1f}x huey")
    show("store and run them, concurrency=8", f"{whole:.2f} s", f"{peer_whole / whole:.2f}x huey")


DBOS = """
import sys, time
from dbos import DBOS
url = f"sqlite:///{sys.argv[1]}"
DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
step = DBOS.step(name="step")(lambda n: n)
job = DBOS.workflow(name="job")(lambda n: n)
long_job = DBOS.workflow(name="long")(lambda count: [step(n) for n in range(count)] and None)
DBOS.launch()
job(0)
for work in (lambda: [job(n) for n in range(500)], lambda: long_job(500)):
    began = time.perf_counter()
    work()
    print(time.perf_counter() - began)
DBOS.destroy()
"""


def ours_one_by_one(store):
    scheduler = Scheduler(store)
    job = scheduler.add(lambda n: n, name="job")
    steps = lambda: [current_run().step("step", nothing, n) for n in range(500)] and None  # noqa: E731
    long_job = scheduler.add(steps, name="long")
    scheduler.run_due()
    jobs = lambda: [job.schedule(kwargs={"n": n}) for n in range(500)]  # noqa: E731
    stored, ran = seconds(jobs), seconds(scheduler.run_due)
    return stored + ran, ran, seconds(lambda: (long_job.schedule(), scheduler.run_due()))


def against_dbos(folder):
    def peer(path):
        done = python(DBOS, path)
        assert done.returncode == 0, done.stderr
        return map(float, done.stdout.split()[-2:])

    rounds = [(*ours_one_by_one(folder / f"o{n}"), *peer(folder / f"d{n}")) for n in range(3)]
    jobs, ran, steps, peer_jobs, peer_steps = map(statistics.median, zip(*rounds, strict=True))
    for what, ours, peers in (
        ("jobs, stored and run one at a time", jobs, peer_jobs),
        ("  running them only", ran, peer_jobs),
        ("steps", steps, peer_steps),
    ):
        show(what, f"{500 / ours:,.0f}/s", f"{peers / ours:.1f}x DBOS")


def parallel(folder):
    scheduler = Scheduler(folder)
    task = scheduler.add(lambda: time.sleep(0.05), name="wait", concurrency=8)

    def from_a_request():
        scheduler.poke()
        while not scheduler.dispatcher.pool.is_idle:
            time.sleep(0.002)

    def timed(how):
        task.schedule_many([{}] * 200)
        took = seconds(how)
        assert not task.status().waiting_jobs
        return took

    took = medians(
        3,
        **{
            "run_due()": partial(timed, scheduler.run_due),
            "a request": partial(timed, from_a_request),
        },
    )
    for how, figure in took.items():
        show(
            f"200 jobs of 50 ms, 8 at once, from {how}",
            f"{figure:.2f} s",
            f"{figure / 1.25:.2f}x the ideal",
        )


DRAINER = """
    import sys, time
    from piggycron import Scheduler
    scheduler = Scheduler(sys.argv[1])
    scheduler.add(bool, name="backlog", concurrency=int(sys.argv[2]))
    scheduler.start()
    time.sleep(600)
"""


def contention(folder):
    for concurrency in (1, 4):
        scheduler = Scheduler(store := folder / str(concurrency))
        backlog, task = scheduler.add(bool, name="backlog"), scheduler.add(bool)
        backlog.schedule_many([{}] * 200_000)

        def times(task=task):
            schedule = partial(task.schedule, after="1d")
            taken = [time.sleep(0.005) or seconds(schedule) * 1000 for _ in range(500)]
            return statistics.median(taken), statistics.quantiles(taken, n=100)[98]

        idle, _ = times()
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(running_python(DRAINER, store, concurrency))
            wait_for(lambda task=backlog: task.status().waiting_jobs < 198_000)
            busy, p99 = times()
            assert backlog.status().waiting_jobs
        show(
            f"schedule() beside 4 workers, concurrency={concurrency}",
            f"{busy:.2f} ms",
            f"{busy / idle:.1f}x its idle time; p99 {p99:.1f} ms",
        )


def million(folder):
    pages = {}
    for count in (1000, 1_000_000):
        scheduler = Scheduler(folder / str(count), enabled=False)
        scheduler.add(nothing).schedule_many(
            {"kwargs": {"n": n}, "after": "1d"} for n in range(count)
        )
        pages["health URL", count] = HealthApp(scheduler)
        pages["overview", count] = AdminApp(scheduler, authorize=lambda request: True)
    for page in ("health URL", "overview"):
        few, many = (
            partial(seconds, partial(Client(pages[page, n]).get, "/")) for n in (1000, 10**6)
        )
        took = medians(51, few=few, many=many)
        ratio = f"{took['many'] / took['few']:.2f}x its time with a thousand"
        show(f"{page}, a million jobs waiting", f"{took['many'] * 1000:.1f} ms", ratio)
    resume(folder / "each")


def resume(store):
    scheduler, times = Scheduler(store), []
    action = lambda n: times.append(time.process_time()) if n else kill()  # noqa: E731
    task = scheduler.add(
        lambda: current_run().each(range(10**6), action, in_doubt="repeat"), name="t"
    )
    job = task.schedule()
    try:
        scheduler.run_due()
    except Killed:
        scope = _digest(" 1 each")  # all but the last are stored as done, to save ten minutes
        done = sorted((job, _digest(f"{scope} {n}"), "done", None) for n in range(10**6 - 1))
        with scheduler.dispatcher.site.store.write() as db:
            db.insert_many(ItemRow, done)
    began = time.process_time()
    scheduler.run_due()
    [reached] = times
    show("resuming a million-item each at its end", f"{reached - began:.1f} s", "of CPU")


def features(folder):
    """The newer features, small and large, in microseconds for each job, schedule or item."""

    async def later(n):
        await asyncio.sleep(0)

    def each(count, **options):
        return lambda n: current_run().each(range(count), nothing, in_doubt="skip", **options)

    def cost(count, func, options, job, run=True):
        scheduler = Scheduler(folder / str(time.time_ns()))
        task = scheduler.add(func, name="task", **options)
        scheduler.run_due()
        jobs = [
            {"kwargs": {"n": n}, **job(n)} for n in range(count if job(0) != {"key": "one"} else 1)
        ]
        took = seconds(lambda: (task.schedule_many(jobs), run and scheduler.run_due()))
        assert task.status().healthy
        return took / count * 1e6

    plain, one = (lambda n: {}), (lambda n: {"key": "one"})
    zones = ("Asia/Tokyo", "Europe/Berlin", "America/Lima")
    cron = lambda n: {"key": str(n), "cron": f"{n % 60} {n % 24} * * mon", "timezone": zones[n % 3]}  # noqa: E731
    cases = {
        "a plain job": lambda c: cost(c, nothing, {}, plain),
        "a job with a key and a priority": lambda c: cost(
            c, nothing, {}, lambda n: {"key": str(n), "priority": n}
        ),
        "a job under a rate": lambda c: cost(c, nothing, {"rate": "100000/hour"}, plain),
        "a job that logs a line": lambda c: cost(c, lambda n: current_run().log(n), {}, plain),
        "an async job": lambda c: cost(c, later, {}, plain),
        "a slot of a stored schedule": lambda c: cost(
            c, nothing, {}, lambda n: {"key": str(n), "every": "1d"}
        ),
        "storing a cron schedule": lambda c: cost(c, nothing, {}, cron, run=False),
        "an item": lambda c: cost(c, each(c), {}, one),
        "an item under a rate": lambda c: cost(c, each(c, rate="100000/hour"), {}, one),
    }
    for what, case in cases.items():
        show(what, f"{case(100):,.0f} us", f"of 100; {case(5000):,.0f} us of 5,000")
