"""The PIGGYCRON setting: the config file's shape, with Python values and two more kinds of task."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.conf import settings

from .._config import ConfigError, ConfigReader, import_object, within
from .._loader import load_scheduler
from .._model.text import absolute_path
from .._scheduler import Scheduler
from .._store import is_url
from ..tasks._cleanup import holds
from ._apis import is_django_task
from ._commands import ManagementCommand
from ._registry import registry
from ._runner import Runner, options_of


class SettingsReader(ConfigReader):
    function_keys = ("command", "builtin", "call")
    function_hint = (
        'give one of "command", "call" and "builtin", or name the entry after a Django task, '
        'as in "shop.tasks.send_invoice"'
    )
    options_hint = 'Task options go in "tasks": {"NAME": {...}}.'
    store_hint = 'add "store": "~/piggycron/mysite"'

    def __init__(self) -> None:
        super().__init__(str(getattr(settings, "BASE_DIR", "")))

    def _setting(self) -> dict[str, Any]:
        return self.table("the setting", getattr(settings, "PIGGYCRON", {}))

    def site_scheduler(self) -> Scheduler:
        _hide_secrets(getattr(settings, "PIGGYCRON", None))
        import_name = getattr(settings, "PIGGYCRON_SCHEDULER", None)
        with within("PIGGYCRON"):
            site = self._setting()
            if import_name is None:
                return self.make_scheduler(Scheduler, site)
            for key in site.keys() - {"tasks"}:
                raise ValueError(f"give {key} to the Scheduler that PIGGYCRON_SCHEDULER names")
        return _named_scheduler(import_name)

    def task_tables(self) -> dict[str, Any]:
        with within("PIGGYCRON"):
            return self.table("tasks", self._setting().get("tasks", {}))

    def add_task(self, scheduler: Any, name: str, given: object) -> None:
        if self._switches_off_django_task(name, given):  # its jobs can still be enqueued
            given = {**self.table(name, given), "enabled": True, "every": None, "cron": None}
        try:
            super().add_task(scheduler, name, given)
            if name not in scheduler.tasks:  # "enabled": False
                registry.unscheduled.add(name)
        except ConfigError as error:
            raise ConfigError(f"PIGGYCRON: {error}") from None

    def _switches_off_django_task(self, name: str, given: object) -> bool:
        if not isinstance(given, dict) or given.get("enabled") is not False:
            return False
        path = given.get("name", name)
        with suppress(TypeError, ValueError):  # what is switched off may have left the code
            named: Any = self._named_by(path, {})
            return is_django_task(named) and named.module_path == path
        return False

    def take_function(self, name: str, table: dict[str, Any]) -> Callable[..., Any]:
        if "command" in table:
            return ManagementCommand(table.pop("command"), table.pop("args", ()))
        if is_django_task(named := self._named_by(name, table)):
            table.pop("call", None)
            return self._django_task(name, named, table)
        return super().take_function(name, table)

    def _named_by(self, name: str, table: dict[str, Any]) -> object:
        if isinstance(table.get("call"), str):
            return self.resolve("call", table["call"])
        if table.keys().isdisjoint(self.function_keys) and "." in str(name):
            found = self.resolve("its name", name)
            return registry.get(name) or found  # `task(func)` leaves the plain function in place
        return None

    def _django_task(self, name: str, task: Any, table: dict[str, Any]) -> Runner:
        """Under the task's own path the entry is that task. Under another, it is one schedule."""
        has_schedule = bool(table.get("every") or table.get("cron"))
        if table.get("name", name) != task.module_path and not has_schedule:
            raise ValueError(
                f'give "every" or "cron"; or, for the options of the jobs that are enqueued, '
                f"name the entry {task.module_path!r}"
            )
        for option, value in options_of(task).items():
            if not (has_schedule and option in ("every", "cron")):
                table.setdefault(option, value)
        runner = Runner(task, self.table("args", table.pop("args", {})))
        runner.check_schedule(table)
        return runner

    def table(self, key: str, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise TypeError(f"{key} must be a dict, not {type(value).__name__}")
        return dict(value)

    def path(self, key: str, path: object) -> str:
        if isinstance(path, str | os.PathLike) and str(path).strip():
            path = os.path.join(self.folder, os.path.expanduser(path))
        return absolute_path(key, path)

    def check_spares_site(self, directory: str) -> None:
        if self.folder and holds(directory, self.folder):
            raise ValueError("directory holds the whole site; name the uploads folder itself")

    def resolve(self, key: str, name: object) -> Any:
        return import_object(key, name, self.folder)


def _named_scheduler(import_name: object) -> Scheduler:
    if not isinstance(import_name, str):
        raise ConfigError('PIGGYCRON_SCHEDULER must be text, such as "mysite.tasks:scheduler"')
    try:
        return load_scheduler(import_name)
    except (AttributeError, ImportError, ValueError) as error:
        if any(frame.name == "<module>" for frame in traceback.extract_tb(error.__traceback__)):
            raise  # the fault is in that module, and the traceback shows where
        raise ConfigError(f"PIGGYCRON_SCHEDULER: {error}") from None


class _Secret(str):
    def __repr__(self) -> str:
        return repr("*" * 20)


def _hide_secrets(table: object) -> None:
    """Django's error pages and mails list the settings, and know a secret only by its key."""
    if isinstance(table, dict):
        for key, value in table.items():
            if isinstance(value, str) and is_url(value):
                table[key] = _Secret(value)
            _hide_secrets(value)
