"""A copy of django_project/ to change and to run. Django is never set up in the tests' process."""

import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest
from support import ROOT

from piggycron import Scheduler

APIS = [
    pytest.param(api, marks=pytest.mark.skipif(not find_spec(api), reason="needs Django 6"))
    for api in ("django.tasks", "django_tasks")
]


class Site:
    def __init__(self, folder, settings="", source=ROOT / "tests/django_project"):
        self.folder = folder
        if source:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, folder, dirs_exist_ok=True, ignore=ignore)
            self.add("settings.py", settings)

    def add(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.folder / name, "a") as file:
            file.write(f"\n{textwrap.dedent(text)}\n")

    def python(self, *arguments, status=0):
        """What it printed, or for a failure its errors too. With `status=None`, always both."""
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=400)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done.stdout if status == 0 else done.stdout + done.stderr

    def manage(self, *arguments, status=0):
        return self.python("manage.py", *arguments, status=status)

    def run(self, code, status=0):
        start = "import app\nfrom piggycron.django import site_scheduler\n"
        start += "scheduler = site_scheduler()\n"
        return self.python("-c", start + textwrap.dedent(code), status=status).strip()

    def history(self, store="store"):
        return Scheduler(self.folder / store).history()[::-1]
