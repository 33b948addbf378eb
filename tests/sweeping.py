"""Helpers that the cleanup's tests share."""

import os
import time

from piggycron import Scheduler
from piggycron.tasks import delete_old_files

DAY = 86400
NEVER = "36000 days"


def plant(root, *names, size=10):
    """Each is dated a minute after the last, long ago."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with open(root / name, "wb") as file:
            file.truncate(size)
        os.utime(root / name, (1e9 + 60 * number,) * 2)


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def by_date(root, older_than="1 day", **rules):
    return delete_old_files(root, older_than=older_than, **{"age_from": "modified", **rules})


def deploy(store, cleanup, name="cleanup"):
    """The task as a new version of the site declares it, and that site."""
    scheduler = Scheduler(store)
    return scheduler, scheduler.add(cleanup, name=name)


def run_once(store, cleanup, name="cleanup"):
    scheduler, task = deploy(store, cleanup, name)
    task.schedule()
    scheduler.run_due()
    return task.history()[0]


def moment():
    """A time that parts what came before from what follows, on the kernel's coarse clock too."""
    time.sleep(0.03)
    now = time.time()
    time.sleep(0.03)
    return now


class Clock:
    monotonic = time.monotonic

    def __init__(self, now):
        self.time = lambda: now


class Notes:
    """A cleanup's memory, which counts its writes."""

    task = ""

    def __init__(self):
        self.texts, self.writes = {}, 0

    def recall(self, name):
        return self.texts.get(name)

    def remember(self, name, text):
        self.writes += 1
        self.texts = {key: value for key, value in (self.texts | {name: text}).items() if value}
        return True


def set_clock(monkeypatch, now):
    monkeypatch.setattr("time.time", lambda: now)


def stop_after_each_file(monkeypatch):
    monkeypatch.setattr("piggycron.tasks._cleanup._LEG_SECONDS", 0)
