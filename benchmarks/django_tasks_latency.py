"""From `enqueue()` in a Django view to the job's start, against django-tasks-db's worker."""

import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from measure import show
from servers import gunicorn, serving
from support import get, lines, running, wait_for

ROUNDS = 30

SETTINGS = """
from pathlib import Path

BASE_DIR = Path(__file__).parent
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF, USE_TZ = "benchmark", ["*"], "views", True
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db"}}
"""

BACKENDS = {
    "piggycron": """
INSTALLED_APPS = ["piggycron.django"]
MIDDLEWARE = ["piggycron.django.SchedulerMiddleware"]
PIGGYCRON = {"store": "store"}
TASKS = {"default": {"BACKEND": "piggycron.django.TaskBackend"}}
""",
    "django-tasks-db": """
INSTALLED_APPS = ["django_tasks_db"]
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
""",
}

VIEWS = """
import time
import django
from django.conf import settings
from django.http import HttpResponse
from django.urls import path

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task

@task
def note(enqueued):
    delay = time.time() - enqueued
    with open(settings.BASE_DIR / "delays", "a") as file:
        print(delay, file=file)

urlpatterns = [path("", lambda request: HttpResponse(note.enqueue(time.time()).id))]
"""


def start(stack, folder, name):
    folder.mkdir()
    (folder / "settings.py").write_text(SETTINGS + BACKENDS[name])
    (folder / "views.py").write_text(VIEWS)
    settings = {"DJANGO_SETTINGS_MODULE": "settings"}
    manage = [sys.executable, "-m", "django"]
    options = {"cwd": folder, "env": {**os.environ, **settings}, "stdout": subprocess.DEVNULL}
    subprocess.run([*manage, "migrate"], check=True, **options)
    if name != "piggycron":
        stack.enter_context(running([*manage, "db_worker"], **options))
    host = gunicorn(app="django.core.wsgi:get_wsgi_application()")
    return stack.enter_context(serving(host, folder, **settings)).port


def enqueue_and_wait(port, delays):
    before = len(lines(delays))
    get(port)
    wait_for(lambda: len(lines(delays)) > before)
    return float(lines(delays)[-1])


def latency(folder):
    delays, pauses = {name: [] for name in BACKENDS}, random.Random(1)
    with ExitStack() as stack:
        ports = {name: start(stack, folder / name, name) for name in BACKENDS}
        for _ in range(ROUNDS + 1):
            for name, port in ports.items():
                time.sleep(pauses.random())  # so as not to keep step with the worker's polling
                delays[name].append(enqueue_and_wait(port, folder / name / "delays"))
    # The first round warms up.
    ours, peer = (statistics.median(delays[name][1:]) for name in BACKENDS)
    show("enqueue to start, django-tasks-db's worker", f"{peer * 1000:.1f} ms")
    show("enqueue to start, piggycron", f"{ours * 1000:.1f} ms", f"{peer / ours:.0f}x sooner")
