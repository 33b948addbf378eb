"""The functions that are declared as Django tasks. Each becomes a task named by its path."""

from __future__ import annotations

import _thread
import pkgutil
import sys
from contextlib import suppress
from datetime import UTC
from typing import Any

from django.conf import settings

from .._model.spec import declare, naming_task
from .._scheduler import Scheduler
from ._apis import is_django_task
from ._runner import Runner, options_of


class _Registry:
    def __init__(self) -> None:
        self.unscheduled: set[str] = set()
        """Paths whose schedule is switched off in the settings. They can still be enqueued."""
        self._tasks: dict[str, Any] = {}
        self._scheduler: Scheduler | None = None
        self._mutex = _thread.RLock()

    def get(self, path: str) -> Any:
        return self._tasks.get(path)

    def note(self, task: Any) -> None:
        """Copies made by `using` come here too. Raises TypeError or ValueError for its options."""
        path = task.module_path
        with self._mutex:
            if path in self._tasks:
                return
            if options := options_of(task):
                with naming_task(path):
                    Runner(task).check_schedule(options)
                declare(Runner(task), {**options, "name": path}, UTC)  # type: ignore[typeddict-item]
            self._tasks[path] = task
            self._declare(task)

    def declare_on(self, scheduler: Scheduler) -> None:
        """Until now tasks have waited, so that those with an entry in the settings get that."""
        with self._mutex:
            self._scheduler = scheduler
            for task in list(self._tasks.values()):
                self._declare(task)

    def _declare(self, task: Any) -> None:
        path, options = task.module_path, options_of(task)
        if path in self.unscheduled:
            options |= {"every": None, "cron": None}
        if self._scheduler is not None and path not in self._scheduler.tasks:
            self._scheduler.add(Runner(task), name=path, **options)

    def import_task(self, path: str) -> None:
        """Declare the Django task that has this path, if there is one. Nothing else is taken."""
        parts = path.split(".")
        is_path = len(parts) > 1 and all(map(str.isidentifier, parts))
        is_ours = parts[0] not in sys.stdlib_module_names and "__main__" not in parts
        if is_path and is_ours and getattr(settings, "TASKS", None):
            with suppress(ImportError, AttributeError):  # it has left the code
                if is_django_task(found := pkgutil.resolve_name(path)):
                    self.note(found)


registry = _Registry()
