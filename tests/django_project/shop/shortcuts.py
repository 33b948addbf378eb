"""For the tests of transactions."""

import os
import signal
from contextlib import contextmanager

from django.contrib.auth.models import Group
from django.db import connections, transaction

from piggycron.django import schedule_on_commit, site_scheduler

from .api import note, task

__all__ = ["atomic", "die", "jobs", "kill_at_commit", "mark", "on_commit", "remind", "rows"]
__all__ += ["schedule_on_commit", "store_is_down", "transaction", "write"]

atomic, on_commit = transaction.atomic, transaction.on_commit


@task
def mark(word):
    note("marks", word)


@site_scheduler().task
def remind(word):
    note("marks", word)


def write(using="default"):
    Group.objects.using(using).create(name=os.urandom(8).hex())


def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at_commit(using="default"):
    """Just after the database's commit, and before any callback."""
    connections[using].run_and_clear_commit_hooks = die


def jobs():
    found = site_scheduler().tasks[mark.module_path].jobs(limit=1000)
    return [job.kwargs["args"][0] for job in found]


def rows(using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM piggycron_outbox")
        return cursor.fetchone()[0]


@contextmanager
def store_is_down():
    folder = site_scheduler().dispatcher.site.store.folder
    os.makedirs(folder, exist_ok=True)
    os.rename(folder, f"{folder}-away")
    open(folder, "w").close()
    yield
    os.remove(folder)
    os.rename(f"{folder}-away", folder)
