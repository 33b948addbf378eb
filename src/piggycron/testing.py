"""Test a site's tasks against a scratch store and a clock that you set."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from ._model.durations import Duration, parse_duration
from ._model.records import RunRecord
from ._model.spec import TaskSpec
from ._model.text import suggest
from ._model.zones import moment
from ._scheduler import Scheduler
from ._store import Store
from ._system.testruns import test_run
from ._task import Task
from ._worker.scopes import Stop
from ._worker.terms import Terms

__all__ = ["Sandbox", "go_live", "sandbox"]

_MOST_RUNS_AT_ONE_INSTANT = 20_000


def go_live() -> None:
    """For the rest of this process, act as in production although tests are running."""
    test_run.live = True


class Sandbox:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._engine = scheduler.dispatcher.engine
        self._now = now

    @property
    def now(self) -> datetime:
        """Setting this moves the clock and runs nothing, as when the site is down."""
        return moment(self._now)

    @now.setter
    def now(self, now: datetime) -> None:
        self._now = _timestamp(now)

    def timestamp(self) -> float:
        return self._now

    def advance(self, duration: Duration | None = None) -> list[RunRecord]:
        """Move the clock, running each job here at its own time. A task's error is raised."""
        end = self._now + (0 if duration is None else parse_duration("duration", duration))
        runs: list[RunRecord] = []
        turns = 0  # at this instant
        while True:
            found = self._engine.look("sandbox")
            self._engine.finish(found, Terms("sandbox", threading.Event()))
            if not found.due:
                if found.next_due > end:
                    self._now = end
                    return runs
                self._now, turns = found.next_due, 0
                continue
            spec = found.due[0].spec
            if turns > _MOST_RUNS_AT_ONE_INSTANT:
                raise RuntimeError(f"task {spec.name!r} keeps scheduling work with no delay")
            taken = self._take_turn(spec)
            turns += max(1, len(taken))
            runs += taken

    def _take_turn(self, spec: TaskSpec) -> list[RunRecord]:
        errors: list[BaseException] = []
        stop = threading.Event()

        def on_error(error: BaseException) -> None:
            errors.append(error)
            stop.set()

        turn = self._engine.turn_here(spec, Terms("sandbox", stop, on_error=on_error), wait=True)
        for error in errors:
            self._engine.finish(self._engine.look("sandbox"), Terms("sandbox", stop))
            raise TimeoutError(str(error)) if isinstance(error, Stop) else error
        return [RunRecord.of(run) for run in (turn.runs if turn else ())]


@contextmanager
def sandbox(
    scheduler: Scheduler,
    *,
    now: datetime | None = None,
    only: Iterable[Task[..., Any] | str] | None = None,
) -> Iterator[Sandbox]:
    """Inside, the scheduler leaves its real store alone and starts no thread or process.

    With `only`, just those tasks run. Built-ins do their real work only in a task that it names.
    """
    dispatcher, site = scheduler.dispatcher, scheduler.dispatcher.site
    names = None if only is None else _names(scheduler, only)
    box = Sandbox(scheduler, int(time.time()) if now is None else _timestamp(now))
    outside = site.sandbox_store, site.only, dispatcher.timer.is_wanted
    scheduler.stop()
    with tempfile.TemporaryDirectory(prefix="piggycron-") as folder:
        store = Store(folder, scratch=True, clock=box.timestamp)
        site.sandbox_store, site.only = store, names
        test_run.sandboxes += 1
        try:
            dispatcher.engine.look("sandbox")  # schedules count from now
            yield box
        finally:
            site.sandbox_store, site.only, dispatcher.timer.is_wanted = outside
            store.close()
            test_run.sandboxes -= 1
            dispatcher.gate.wake()


def _names(scheduler: Scheduler, only: Iterable[Task[..., Any] | str]) -> set[str]:
    given = [only] if isinstance(only, str | Task) else list(only)
    names = {task.name if isinstance(task, Task) else task for task in given}
    for name in names - scheduler.tasks.keys():
        hint = suggest(str(name), scheduler.tasks)
        raise ValueError(f"only= names {name!r}, which is not one of this scheduler's tasks.{hint}")
    return names


def _timestamp(now: datetime) -> float:
    if not isinstance(now, datetime) or now.utcoffset() is None:
        raise ValueError(f"now={now!r} must be a datetime with a time zone")
    return now.timestamp()
