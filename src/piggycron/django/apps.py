from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from django.apps import AppConfig, apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, reset_queries

from .._loader import load_scheduler
from .._scheduler import Scheduler


class PiggycronConfig(AppConfig):
    name = "piggycron.django"
    label = "piggycron"

    scheduler: Scheduler

    def ready(self) -> None:
        import_name = getattr(settings, "PIGGYCRON_SCHEDULER", None)
        if not isinstance(import_name, str):
            raise ImproperlyConfigured('set PIGGYCRON_SCHEDULER = "mysite.tasks:scheduler"')
        self.scheduler = load_scheduler(import_name)
        self.scheduler.add_context(_clean_connections)


def site_scheduler() -> Scheduler:
    config = apps.get_app_config("piggycron")
    assert isinstance(config, PiggycronConfig)
    return config.scheduler


@contextmanager
def _clean_connections() -> Iterator[None]:
    # close_old_connections() would spare those that CONN_MAX_AGE keeps, in a thread about to end.
    # One that is inside a transaction already belongs to our caller, such as a TestCase.
    callers = {c.alias for c in connections.all(initialized_only=True) if c.in_atomic_block}

    def close() -> None:
        for connection in connections.all(initialized_only=True):
            if connection.alias not in callers:
                connection.close()

    close()
    try:
        yield
    finally:
        close()
        if not callers:
            reset_queries()
