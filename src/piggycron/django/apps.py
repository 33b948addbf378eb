"""Sets the site's scheduler up when Django starts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_finished
from django.db.backends.signals import connection_created
from django.utils.module_loading import module_has_submodule

from .._config import ConfigError
from .._model.records import Problem
from .._scheduler import Scheduler
from .._worker.errors import gist
from . import _checks
from ._context import like_a_command, run_finished
from ._losses import excuse_loss
from ._outbox import Outbox
from ._registry import registry
from ._settings import SettingsReader
from ._watch import watch_early


class PiggycronConfig(AppConfig):
    name = "piggycron.django"
    label = "piggycron"
    outbox: Outbox

    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self.mistakes: list[str] = []
        """In the settings. They wait for the system checks, or for the scheduler's first use."""
        self.failed_imports: dict[str, str] = {}
        self._scheduler: Scheduler | None = None
        self._has_tasks = False

    def ready(self) -> None:
        for check in _checks.ALL:
            checks.register(check, "piggycron")
        connection_created.connect(watch_early)
        self._load()

    @property
    def scheduler(self) -> Scheduler:
        self._load()
        if self.mistakes or self._scheduler is None:
            raise ImproperlyConfigured("\n".join(self.mistakes))
        return self._scheduler

    def _load(self) -> None:
        """Models, or an earlier app's `ready`, may ask for the scheduler before our turn."""
        if self._scheduler is None and not self.mistakes:
            with self._noting_mistakes():
                self._scheduler = self._adopt(SettingsReader().site_scheduler())
        if self._scheduler is not None and apps.models_ready and not self._has_tasks:
            self._has_tasks = True
            self._declare_tasks(self._scheduler)

    def _adopt(self, scheduler: Scheduler) -> Scheduler:
        site, origin = scheduler.dispatcher.site, scheduler.dispatcher.engine.origin
        scheduler.add_context(like_a_command, commits=False)
        scheduler.follow_timezone(settings.TIME_ZONE or "UTC")
        if site.on_problem is None and settings.ADMINS:
            site.on_problem = _mail_admins
        if not origin:
            origin["import_name"] = f"{__package__}._standalone"
        site.declare_late, site.excuse_loss = self._declare_late, partial(excuse_loss, site)
        site.outbox = self.outbox = Outbox(scheduler.dispatcher)
        for signal in (request_finished, run_finished):
            signal.connect(self.outbox.end_of_work)
        return scheduler

    def _declare_tasks(self, scheduler: Scheduler) -> None:
        self._import_tasks_modules()
        reader = SettingsReader()
        with self._noting_mistakes():
            for name, table in reader.task_tables().items():
                with self._noting_mistakes():
                    reader.add_task(scheduler, name, table)
        registry.declare_on(scheduler)

    @contextmanager
    def _noting_mistakes(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.mistakes.append(str(error))

    def _import_tasks_modules(self) -> None:
        for app in apps.get_app_configs():
            if app.module and module_has_submodule(app.module, "tasks"):
                try:
                    import_module(f"{app.name}.tasks")
                except Exception as error:  # it may be written for a queue that is not installed
                    self.failed_imports[f"{app.name}.tasks"] = gist(error)

    def import_urlconf(self) -> None:
        """A worker has the tasks that its views import, so every other process needs them too."""
        if name := getattr(settings, "ROOT_URLCONF", None):
            try:
                import_module(name)
            except Exception as error:
                if self._scheduler is not None:
                    message = f"tasks may be missing, since {name} cannot be imported"
                    self._scheduler.dispatcher.complaints.complain("urlconf", message, error)

    def _declare_late(self, name: str) -> None:
        self.import_urlconf()
        registry.import_task(name)


def site_config() -> PiggycronConfig:
    apps.check_apps_ready()
    config = apps.app_configs.get("piggycron")
    if not isinstance(config, PiggycronConfig):
        raise ImproperlyConfigured('add "piggycron.django" to INSTALLED_APPS')
    return config


def site_scheduler() -> Scheduler:
    """The scheduler that the site's settings describe or name."""
    return site_config().scheduler


def _mail_admins(problem: Problem) -> None:
    from django.core.mail import mail_admins

    mail_admins(str(problem)[:200], f"{problem}\n\n{problem.detail}\n")
