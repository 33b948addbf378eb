"""The object that a site declares its tasks on."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from datetime import tzinfo
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from ._dispatch.dispatcher import NO_TIMER, Dispatcher
from ._model.spec import Options, TaskSpec, check_function, declare, declared_rule
from ._model.text import PathLike, check_count, check_flag, check_name, suggest
from ._model.zones import parse_zone
from ._store import Room, Store
from ._system import hosts
from ._task import Task
from ._worker.site import Context, Site

if TYPE_CHECKING:
    from ._model.records import Problem, RunRecord, TaskStatus

P = ParamSpec("P")
R = TypeVar("R")

_SWITCH = "PIGGYCRON_ENABLED"
_ON, _OFF = ("", "1", "true", "yes", "on"), ("0", "false", "no", "off")


def _switch() -> str:
    return os.environ.get(_SWITCH, "").strip().strip("'\"").lower()


class Scheduler:
    """Making one and declaring tasks on it starts no thread and does not touch the store."""

    def __init__(
        self,
        store: PathLike,
        *,
        timezone: str | tzinfo | None = None,
        context: Context | None = None,
        on_problem: Callable[[Problem], object] | None = None,
        max_threads: int | None = None,
        import_name: str | None = None,
        enabled: bool = True,
    ) -> None:
        zone = parse_zone("UTC" if timezone is None else timezone)
        self._has_own_zone = timezone is not None
        self._enabled = check_flag("enabled", enabled)
        if _switch() not in _ON + _OFF:
            raise ValueError(f"{_SWITCH}={os.environ[_SWITCH]!r:.40} must be 0 or 1")
        if on_problem is not None:
            check_function("on_problem", on_problem)
        if max_threads is not None:
            check_count("max_threads", max_threads, least=1)
        self._site = Site(Store(store), zone, on_problem)
        self.dispatcher = Dispatcher(self._site, max_threads, lambda: self.enabled)
        """For piggycron's own adapters, page and command line. It may change in any release."""
        self._tasks: dict[str, Task[..., Any]] = {}
        self._options: dict[str, Options] = {}
        if context is not None:
            self.add_context(context)
        # Another process has a different __main__.
        if import_name and check_name("import_name", import_name).split(":")[0] != "__main__":
            self.dispatcher.engine.origin["import_name"] = import_name

    @classmethod
    def from_toml(cls, path: PathLike) -> Scheduler:
        """Make a scheduler and its tasks from a config file."""
        from ._config import load_toml

        return load_toml(cls, path)

    @property
    def enabled(self) -> bool:
        """When false, jobs are stored, but requests, pokes and timers start nothing."""
        return self._enabled and _switch() in _ON

    @property
    def timezone(self) -> tzinfo:
        return self._site.zone

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        return MappingProxyType(self._tasks)

    def add_context(self, factory: Context, *, commits: bool = True) -> None:
        """Have each run and each `on_problem` call happen inside `factory()`.

        It goes around the contexts that were added before it. Adding one again leaves it in place.
        `commits=False` says that it is no transaction, so that a kill in it undoes no work.
        """
        if hasattr(factory, "__enter__") and not isinstance(factory, type):
            raise TypeError("context must make a context manager; pass it without calling it")
        check_function("context", factory)
        if not check_flag("commits", commits) and factory not in self._site.harmless_contexts:
            self._site.harmless_contexts.append(factory)
        if factory not in self._site.contexts:
            self._site.contexts.insert(0, factory)

    def follow_timezone(self, zone: str | tzinfo) -> None:
        """For adapters: use the framework's zone wherever none was given, in earlier tasks too."""
        if not self._has_own_zone:
            site = self._site
            site.zone = parse_zone(zone)
            site.specs = {
                name: spec._replace(rule=declared_rule(self._options[name], site.zone))
                for name, spec in site.specs.items()
            }

    def add(self, func: Callable[P, R], **options: Unpack[Options]) -> Task[P, R]:
        spec = declare(func, options, self.timezone)
        if spec.name in self._tasks:
            raise ValueError(f"task {spec.name!r} is declared twice; give one another name=")
        if spec.process and not self.dispatcher.engine.origin:
            raise ValueError(
                f"task {spec.name!r}: process=True needs Scheduler(..., import_name="
                "'wsgi'): the site's WSGI module, or another (not __main__) that sets the task up"
            )
        task: Task[P, R] = Task(spec, self.dispatcher)
        # A new dict, since a background thread may be going through the old one.
        self._site.specs = {**self._site.specs, spec.name: spec}
        self._tasks[spec.name], self._options[spec.name] = task, options
        self.dispatcher.gate.open_within(0)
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

    def find(self, name: str) -> Task[..., Any]:
        """A declared task, or a handle on an orphan's rows. Raises LookupError if there is none."""
        if name in self._tasks:
            return self._tasks[name]
        with self._site.store.read() as db:
            if not name.isprintable() or db.task(name) is None:
                raise LookupError(f"there is no task {name!r}.{suggest(name, [*self._tasks])}")
        self._site.look_for([name])
        return self._tasks.get(name) or Task(TaskSpec(name), self.dispatcher)

    def poke(self) -> None:
        """Start whatever is due, in the background. Returns at once and never raises."""
        dispatcher = self.dispatcher
        if time.monotonic() >= dispatcher.gate.opens_at and dispatcher.poke("poke") is not None:
            message = "poke() cannot start work here; use SchedulerMiddleware"
            dispatcher.complaints.complain("poke", message)

    def run_due(self) -> list[RunRecord]:
        """Run whatever is due, and wait for it. A task's error is recorded, not raised."""
        from ._model.records import RunRecord

        terms = self.dispatcher.terms("run_due")
        runs = self.dispatcher.engine.run_due(terms, "run_due", is_awaited=True)
        return [RunRecord.of(run) for run in runs]

    def start(self) -> None:
        """Run tasks on time while this process lives, with or without requests."""
        if not hosts.threads_run():
            raise RuntimeError(NO_TIMER)
        self.dispatcher.timer.is_wanted = True
        self.dispatcher.note_serving(None, is_request=False)

    def stop(self) -> None:
        """End the timer, ask runs to stop at a checkpoint, and wait for them for up to 5 s."""
        self.dispatcher.stop()

    def pause(self) -> None:
        """Pause every task, in every process."""
        self._set_paused(True)

    def resume(self) -> None:
        """Undo `pause`. A task that was paused by itself stays paused."""
        self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        store = self._site.store
        with store.write(room=Room.NONE) as db:
            db.pause_site(paused)
        store.orders += 1
        self.dispatcher.gate.wake()

    def status(self) -> list[TaskStatus]:
        from ._worker.status import read_status

        return read_status(self._site)

    def history(self, limit: int = 100) -> list[RunRecord]:
        """The finished runs of all tasks, newest first."""
        from ._model.records import RunRecord

        check_count("limit", limit, least=0)
        with self._site.store.read() as db:
            return [RunRecord.of(row) for row in db.finished_runs(None, limit)]
