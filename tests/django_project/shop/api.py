"""Whichever tasks API is under test, and ways for tasks to talk to a test."""

import time
from importlib import import_module

from django.conf import settings

api = import_module(settings.TASKS_API)
signals = import_module(f"{settings.TASKS_API}.signals")
exceptions = import_module(f"{settings.TASKS_API}.exceptions")
task = api.task


def note(name, *words):
    with open(settings.BASE_DIR / name, "a") as file:
        print(*words, file=file)


def until_released(between=lambda: None):
    for _ in range(3000):
        if (settings.BASE_DIR / "release").exists():
            return
        between()
        time.sleep(0.02)
