"""A site that uses piggycron through settings alone. Tests copy it, and add to this file."""

import os
from importlib.util import find_spec
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent
TASKS_API = os.environ.get("TASKS_API") or (
    "django.tasks" if find_spec("django.tasks") else "django_tasks"
)

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "urls"
USE_TZ = True
TIME_ZONE = "Asia/Tokyo"
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db"},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "other-db"},
}

INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "shop", "piggycron.django"]
INSTALLED_APPS += [] if find_spec("django.tasks") else ["django_tasks"]
MIDDLEWARE = ["piggycron.django.SchedulerMiddleware"]
PIGGYCRON = {"store": BASE_DIR / "store", "tasks": {}}
TASKS = {"default": {"BACKEND": "piggycron.django.TaskBackend", "QUEUES": ["default", "mail"]}}
