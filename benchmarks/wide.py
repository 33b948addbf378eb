"""Each interface on each store, for a small site and for a very large one."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import jobs
import pytest
from databases import MariaDB, MySQL, PostgreSQL
from measure import medians, seconds, show
from werkzeug.test import Client

from piggycron import Scheduler
from piggycron._model.rows import RunRow
from piggycron.admin import AdminApp, HealthApp


def build(folder, store, tasks, waiting):
    schedules = ('cron = "{} 3 * * *"', 'every = "1h {}s"')
    config = folder / "site.toml"
    config.write_text(
        # Switched off, so that no background look falls among the timings.
        f'enabled = false\nstore = "{store}"\ntimezone = "Europe/Berlin"\n'
        + "".join(
            f'[tasks.t{n}]\ncall = "os:getpid"\n{schedules[n % 2].format(n % 59 + 1)}\n'
            for n in range(tasks)
        )
    )
    scheduler = Scheduler.from_toml(config)
    scheduler.run_due()
    scheduler.tasks["t0"].schedule_many({"after": f"{10 + n % 100}d"} for n in range(waiting))
    with scheduler.dispatcher.site.store.write() as db:  # a full history, without the wait
        run = RunRow(
            "", 0, "", None, "", 0, db.now, 1, "request", db.now, "ok", None, None, 1, "done"
        )
        runs = [
            run._replace(task=f"t{n % tasks}", number=-(n // tasks), started_at=db.now - n)
            for n in range(tasks * 100)
        ]
        db.insert_many(RunRow, runs)
    return scheduler, config


def time_interfaces(scheduler, config):
    admin = Client(AdminApp(scheduler, authorize=lambda request: True))
    command = [sys.executable, "-m", "piggycron", "--config", config]
    work = {
        "one look": scheduler.run_due,
        "schedule()": partial(scheduler.tasks["t0"].schedule, after="1d"),
        "schedule_many(1,000)": partial(
            scheduler.tasks["t0"].schedule_many, [{"after": "1d"}] * 1000
        ),
        "job(key)": partial(scheduler.tasks["t0"].job, scheduler.tasks["t0"].schedule(after="1d")),
        "status()": scheduler.status,
        "history()": scheduler.history,
        "health URL": partial(Client(HealthApp(scheduler)).get, "/"),
        "admin overview": partial(admin.get, "/"),
        "admin task page": partial(admin.get, "/?task=t0"),
        "piggycron status": partial(subprocess.check_output, [*command, "status"]),
    }
    return medians(5, **{name: partial(seconds, action) for name, action in work.items()})


def measure_store(name, folder, new_store):
    small = time_interfaces(*build(folder, new_store("small"), 5, 10))
    large = time_interfaces(*build(folder, new_store("large"), 1000, 100_000))
    for what in small:
        show(
            f"{name}: {what}", f"{small[what] * 1000:.1f} ms", f"large: {large[what] * 1000:.1f} ms"
        )
    rates = jobs.piggycron(new_store("jobs"), 300)
    show(f"{name}: jobs a second", "", *(f"{key} {rate:,.0f}" for key, rate in rates.items()))


def wide(folder):
    measure_store("SQLite", folder, lambda name: folder / name)
    for engine in (PostgreSQL, MariaDB, MySQL):
        try:
            server = engine()
        except pytest.skip.Exception as missing:
            print(f"  {engine.__name__}: {missing}")
            continue
        with closing(server):
            measure_store(engine.__name__, folder, lambda name, server=server: server.new_url())
