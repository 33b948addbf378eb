"""The Django app. Add "piggycron.django" to INSTALLED_APPS, and set PIGGYCRON."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._backend import TaskBackend
    from ._commit import schedule_on_commit
    from ._middleware import SchedulerMiddleware
    from .apps import site_scheduler

__all__ = ["SchedulerMiddleware", "TaskBackend", "schedule_on_commit", "site_scheduler"]

# Imported on demand: the backend needs a tasks API, which a site on Django 5 may not have.
_HOMES = {
    "SchedulerMiddleware": "._middleware",
    "TaskBackend": "._backend",
    "schedule_on_commit": "._commit",
    "site_scheduler": ".apps",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
