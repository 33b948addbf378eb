"""The object that a site declares its tasks on."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from datetime import tzinfo
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from . import _hosts
from ._dispatch import NO_TIMER, Dispatcher
from ._records import Problem, RunRecord, TaskStatus
from ._runner import Context, Runner
from ._schedules import parse_zone
from ._spec import Options, Spec, check_plain_function, declare
from ._status import read_status
from ._store import Store
from ._task import Task
from ._text import PathLike, check_count, check_name, suggest

P = ParamSpec("P")
R = TypeVar("R")


class Scheduler:
    """Making one and declaring tasks on it starts no thread and does not touch the store."""

    def __init__(
        self,
        store: PathLike,
        *,
        timezone: str | tzinfo = "UTC",
        context: Context | None = None,
        on_problem: Callable[[Problem], object] | None = None,
        max_threads: int = 4,
        import_name: str | None = None,
    ) -> None:
        self._zone = parse_zone(timezone)
        self._runner = Runner(Store(store), on_problem)
        self._dispatcher = Dispatcher(
            self._runner, check_count("max_threads", max_threads, least=1)
        )
        self._tasks: dict[str, Task[..., Any]] = {}
        if on_problem is not None:
            check_plain_function("on_problem", on_problem)
        if context is not None:
            if hasattr(context, "__enter__") and not isinstance(context, type):
                raise TypeError("context must make a context manager; pass it without calling it")
            check_plain_function("context", context)
            self._runner.contexts["user"] = context
        # Another process has a different __main__.
        if import_name and check_name("import_name", import_name).split(":")[0] != "__main__":
            self._dispatcher.origin["import_name"] = import_name

    @classmethod
    def from_toml(cls, path: PathLike) -> Scheduler:
        """Make a scheduler and its tasks from a config file."""
        from ._config import load_config

        return load_config(cls, path)

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        return MappingProxyType(self._tasks)

    def add(self, func: Callable[P, R], **options: Unpack[Options]) -> Task[P, R]:
        spec = declare(func, options, self._zone)
        if spec.name in self._tasks:
            raise ValueError(f"task {spec.name!r} is declared twice; give one another name=")
        if spec.process and not self._dispatcher.origin:
            raise ValueError(
                f"task {spec.name!r}: process=True needs Scheduler(..., import_name="
                "'wsgi'): the site's WSGI module, or another (not __main__) that sets the task up"
            )
        task: Task[P, R] = Task(spec, self._dispatcher)
        self._tasks[spec.name], self._runner.specs[spec.name] = task, spec
        self._dispatcher.wake()
        return task

    @overload
    def task(self, func: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[Options]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
    def task(self, func: Any = None, /, **options: Unpack[Options]) -> Any:
        """`add`, as a decorator."""
        if func is None:
            return lambda func: self.add(func, **options)
        if not callable(func):
            raise TypeError(f"task options need their names, as in task(every={func!r})")
        return self.add(func, **options)

    def poke(self) -> None:
        """Start whatever is due, in the background. Returns at once and never raises."""
        dispatcher = self._dispatcher
        if time.monotonic() >= dispatcher.gate and dispatcher.poke("poke") is not None:
            dispatcher.complain("poke", "poke() cannot start work here; use SchedulerMiddleware")

    def run_due(self) -> list[RunRecord]:
        """Run whatever is due, in this thread. A task's error is recorded, not raised."""
        return [RunRecord.of(run) for run in self._dispatcher.run_due("run_due", "run_due")]

    def start(self) -> None:
        """Run tasks on time while this process lives, with or without requests."""
        if _hosts.is_cgi() or _hosts.threads_freeze():
            raise RuntimeError(NO_TIMER)
        self._dispatcher.timer_wanted = True
        self._dispatcher.keep_timer()

    def stop(self) -> None:
        """End the timer, ask runs to stop at a checkpoint, and wait for them for up to 5 s."""
        self._dispatcher.stop()

    def pause(self) -> None:
        """Pause every task, in every process."""
        self._set_paused(True)

    def resume(self) -> None:
        """Undo `pause`. A task that was paused by itself stays paused."""
        self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        with self._runner.store.writing() as db:
            db.pause_site(paused)
        self._dispatcher.wake()

    def status(self) -> list[TaskStatus]:
        return read_status(self._runner)

    def history(self, limit: int = 100) -> list[RunRecord]:
        """The finished runs of all tasks, newest first."""
        check_count("limit", limit, least=0)
        with self._runner.store.reading() as db:
            return [RunRecord.of(row) for row in db.runs(None, limit)]

    def _find(self, name: str) -> Task[..., Any]:
        """A declared task, or a handle on an orphan's rows, for those who operate the site."""
        if name in self._tasks:
            return self._tasks[name]
        with self._runner.store.reading() as db:
            if name.isprintable() and db.find_task(name) is not None:
                return Task(
                    Spec(name, bool, None, 0, 0, None, None, None, False, None), self._dispatcher
                )
        raise LookupError(f"there is no task {name!r}.{suggest(name, self._tasks)}")

    def _why_not_runnable(self, name: str) -> str | None:
        """What rules out running the task by hand."""
        if name not in self._tasks:
            return f"task {name!r} is no longer declared"
        if misfit := self._runner.specs[name].misfit({}):
            return f"task {name!r} runs only when scheduled with arguments ({misfit})"
        return None
