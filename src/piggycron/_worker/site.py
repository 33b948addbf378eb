"""What every way of running tasks shares: the declarations, the store and the hooks."""

from __future__ import annotations

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._model.spec import TaskSpec
from .._model.states import ProblemKind
from .._model.text import summarise
from .._store import Store, StoreError, Tables
from .._system.log import log_with_detail, logger
from .._system.testruns import is_testing, test_run
from . import monitors
from .queue import TaskQueue

if TYPE_CHECKING:
    from .._model.records import Problem
    from .._model.requests import JobRequest
    from .._model.rows import JobRow, RunRow
    from .._model.transitions import Ending

T = TypeVar("T")

Context = Callable[[], AbstractContextManager[object]]

take_to_loop: ContextVar[Callable[[Awaitable[Any]], Awaitable[Any]] | None] = ContextVar(
    "piggycron_take_to_loop", default=None
)
"""A context may set this, to give an awaitable what the run's thread has and a loop's lacks."""

TIDY_LOCK = "tidy"

_MILD = (ProblemKind.OVERDUE, ProblemKind.EXPIRED)


class Listener(ABC):
    """A task's function that hears of each of its runs again, in the site's contexts."""

    @abstractmethod
    def after_record(self, claimed: JobRow, run: RunRow, ending: Ending) -> None:
        """The run's end is in the store, so nothing that happens here can change it."""


class Outbox(Protocol):
    """Where an adapter keeps jobs that are not in the store yet."""

    def is_due(self, db: Tables) -> bool: ...

    def sweep(self, *, is_due: bool) -> bool:
        """Called at each look. Says whether it may have stored any job."""


class Site:
    def __init__(
        self, store: Store, zone: tzinfo, on_problem: Callable[[Problem], object] | None
    ) -> None:
        self.zone = zone
        self.real_store = store
        self.sandbox_store: Store | None = None
        self.only: set[str] | None = None
        """The tasks that may run, if a sandbox names some."""
        self.specs: dict[str, TaskSpec] = {}
        self.contexts: list[Context] = []
        """Outermost first."""
        self.harmless_contexts: list[Context] = []
        """Those of them that are known to be no transaction."""
        self.on_problem = on_problem
        self.flask_apps: weakref.WeakSet[Any] = weakref.WeakSet()
        self.missing_setup: str | None = None
        """Why the command line must not run tasks, if an adapter is still waiting for its app."""
        self.declare_late: Callable[[str], object] | None = None
        """Gets the name of a task that has jobs and is not declared here, and may declare it."""
        self.excuse_loss: Callable[[str, list[JobRequest], StoreError], bool] | None = None
        """Hears of jobs that could not be stored, and may report that in place of the error."""
        self.outbox: Outbox | None = None
        self._unfindable: set[str] = set()
        self._test_store: Store | None = None

    @property
    def is_under_test(self) -> bool:
        """If so, nothing starts by itself, and the real store is left alone."""
        if self.sandbox_store is not None or test_run.is_active():
            return True
        return bool(self.flask_apps) and not test_run.live and any(map(is_testing, self.flask_apps))

    @property
    def may_roll_back(self) -> bool:
        return len(self.contexts) > len(self.harmless_contexts)

    @property
    def store(self) -> Store:
        if not self.is_under_test:
            return self.real_store
        if self.sandbox_store is not None:
            return self.sandbox_store
        folder = test_run.scratch_folder(str(self.real_store))
        if self._test_store is None or self._test_store.folder != folder:
            self._test_store = Store(folder, scratch=True)
        return self._test_store

    def spec(self, name: str) -> TaskSpec:
        return self.specs.get(name) or TaskSpec(name)

    def look_for(self, names: list[str]) -> bool:
        """A task that has merely not been imported yet is no orphan. Says if any was found."""
        for name in names:
            try:
                if self.declare_late is not None and name not in self._unfindable:
                    self.declare_late(name)
            except Exception:
                self._unfindable.add(name)
                logger().exception("task %r cannot be declared", name)
        return any(name in self.specs for name in names)

    @contextmanager
    def in_context(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            yield


def edit_task(
    store: Store, spec: TaskSpec, change: Callable[[TaskQueue], T], *, background: bool = True
) -> T:
    """Change one task's rows, also on a full disk, and then log what was recorded."""

    def apply(db: Tables) -> tuple[T, TaskQueue]:
        with TaskQueue(db, spec) as queue:
            return change(queue), queue

    result, queue = store.update(apply, background=background)
    # The next job is claimed by now, so nothing, not even a log handler, may get in its way.
    with suppress(Exception):
        for run in queue.finished if spec.monitor else ():
            monitors.announce(store, spec, run.outcome)
        if queue.finished and logger().isEnabledFor(logging.INFO):
            for run in queue.finished:
                logger().info("task %r %s: %s", run.task, run.outcome, summarise(run.detail))
        for problem, error in queue.problems:
            level = logging.WARNING if problem.kind in _MILD else logging.ERROR
            log_with_detail(level, str(problem), problem.detail, error)
    return result


def task_lock(name: str, number: int) -> str:
    """Lock 0 has the name that format 1 gave it, so that old workers are kept out too."""
    return f"task{number or ''}-{name}"


def run_locks(spec: TaskSpec, number: int) -> list[str]:
    # Shared lock first: who fails to get it never touches the task's own.
    return [*([f"shared-{spec.lock}"] if spec.lock else []), task_lock(spec.name, number)]


def launch_lock(name: str) -> str:
    return f"launch-{name}"


def process_lock(name: str, number: int) -> str:
    """Held by a task's process for as long as it takes jobs, also between its turns."""
    return f"process{number}-{name}"


def report_lock(name: str) -> str:
    return f"report-{name}"
