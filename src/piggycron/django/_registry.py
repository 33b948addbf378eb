"""The functions that are declared as Django tasks. Each becomes a task named by its path."""

from __future__ import annotations

import _thread
import inspect
import pkgutil
import sys
from contextlib import suppress
from datetime import UTC
from types import CodeType
from typing import Any, NamedTuple

from django.conf import settings

from .._model.spec import declare, naming_task
from .._scheduler import Scheduler
from .._system.testruns import outwards
from ._apis import is_django_task
from ._runner import Runner, options_of


class _Origin(NamedTuple):
    """One execution of a module."""

    module: str | None
    code: CodeType | None

    def is_rerun_of(self, earlier: _Origin) -> bool:
        """As by a reload, a second try at an import, or a later statement in a shell."""
        return self.module == earlier.module and self.code is not earlier.code


def _running_module() -> _Origin:
    for frame in outwards(inspect.currentframe()):
        if frame.f_code.co_name == "<module>":
            return _Origin(frame.f_globals.get("__name__"), frame.f_code)
    return _Origin(None, None)


class _Registry:
    def __init__(self) -> None:
        self.unscheduled: set[str] = set()
        """Paths that the settings switch off, and that had no Django task when those were read."""
        self._tasks: dict[str, Any] = {}
        self._origins: dict[str, _Origin] = {}
        self._functions: set[tuple[str, object]] = set()
        """With those from before a reload, which other modules may still hold."""
        self._scheduler: Scheduler | None = None
        self._mutex = _thread.RLock()

    def get(self, path: str) -> Any:
        return self._tasks.get(path)

    def note(self, task: Any) -> None:
        """Copies made by `using` come here too. Raises TypeError or ValueError for a mistake."""
        path = task.module_path
        with self._mutex:
            if (path, task.func) in self._functions:
                return
            origin = _running_module()
            with naming_task(path):
                if path in self._origins and not origin.is_rerun_of(self._origins[path]):
                    raise ValueError(
                        "two different functions have this path, and a job knows its function by "
                        "nothing else; define each with def, under a name of its own"
                    )
                if options := options_of(task):
                    Runner(task).check_schedule(options)
            if options:
                declare(Runner(task), {**options, "name": path}, UTC)  # type: ignore[typeddict-item]
            self._functions.add((path, task.func))
            self._tasks[path], self._origins[path] = task, origin
            self._replace_reloaded(task)
            self._declare(task)

    def _replace_reloaded(self, task: Any) -> None:
        specs = self._scheduler.dispatcher.site.specs.values() if self._scheduler else ()
        for spec in specs:
            if isinstance(spec.func, Runner) and spec.func.task.module_path == task.module_path:
                spec.func.task = task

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
