"""One-off jobs and items a second, against bare commits and the peers."""

import itertools
import sqlite3
import statistics
import threading
from contextlib import closing
from datetime import UTC, datetime

from apscheduler.events import EVENT_JOB_EXECUTED
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from huey import SqliteHuey
from measure import seconds, show
from support import wait_for

from piggycron import Scheduler, current_run

COUNT = 2000


def nothing(n):
    pass


def rate(work, count=COUNT):
    return count / seconds(work)


def bare(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL;"
            "CREATE TABLE jobs (key TEXT PRIMARY KEY, kwargs TEXT)"
        )
        insert = "INSERT INTO jobs VALUES (?, '{}')"
        return {"commits": rate(lambda: [db.execute(insert, (n,)) for n in range(COUNT)])}


def piggycron(store, count=COUNT):
    scheduler = Scheduler(store)
    task = scheduler.add(nothing)
    each = scheduler.add(
        lambda how: current_run().each(range(count), nothing, in_doubt=how), name="e"
    )
    rates = {"in": rate(lambda: [task.schedule(kwargs={"n": n}) for n in range(count)], count)}
    rates["out"] = rate(scheduler.run_due, count)
    for how in ("skip", "repeat"):
        each.schedule(kwargs={"how": how})
        rates[f"each, {how}"] = rate(scheduler.run_due, count)
    scheduler.stop()
    assert all(s.last_outcome == "ok" and not s.waiting_jobs for s in scheduler.status())
    return rates


def apscheduler(path):
    store, done, count = (
        SQLAlchemyJobStore(f"sqlite:///{path}"),
        threading.Event(),
        itertools.count(1),
    )
    peer = BackgroundScheduler(
        jobstores={"default": store}, job_defaults={"misfire_grace_time": None}
    )
    peer.add_listener(lambda event: next(count) == COUNT and done.set(), EVENT_JOB_EXECUTED)
    peer.start(paused=True)
    now = datetime.now(UTC)
    add = lambda n: peer.add_job(nothing, "date", run_date=now, args=[n])  # noqa: E731
    rates = {"in": rate(lambda: [add(n) for n in range(COUNT)])}
    rates["out"] = rate(lambda: (peer.resume(), done.wait(300)))
    wait_for(lambda: not peer.get_jobs())
    peer.shutdown()
    return rates


def huey(path):
    peer = SqliteHuey(filename=str(path), fsync=True)
    task = peer.task()(nothing)
    rates = {"in": rate(lambda: [task(n) for n in range(COUNT)])}
    return {**rates, "out": rate(lambda: [peer.execute(peer.dequeue()) for _ in range(COUNT)])}


def throughput(folder):
    contenders = (bare, piggycron, apscheduler, huey)
    rounds = [[run(folder / f"{run.__name__}{n}") for run in contenders] for n in range(5)]
    floor, ours, peer, wal = (
        {key: statistics.median(result[key] for result in results) for key in results[0]}
        for results in zip(*rounds, strict=True)
    )
    show("bare SQLite commits, same settings", f"{floor['commits']:,.0f}/s")
    for key, speed in ours.items():
        ratios = [f"{floor['commits'] / speed:.2f}x the time of a bare commit"]
        if key in peer:
            ratios += [
                f"{speed / peer[key]:.1f}x APScheduler",
                f"{speed / wal[key]:.2f}x huey (WAL)",
            ]
        show({"in": "scheduling", "out": "draining"}.get(key, key), f"{speed:,.0f}/s", *ratios)
