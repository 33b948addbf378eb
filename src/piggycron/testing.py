"""Test a site's tasks against a scratch store and a clock that you set."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from ._durations import Duration, parse_duration
from ._records import RunRecord, moment
from ._run import Stop
from ._scheduler import Scheduler
from ._shift import Shift
from ._store import Store

__all__ = ["Sandbox", "sandbox"]

_MOST_RUNS_AT_ONE_INSTANT = 20_000


class Sandbox:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._dispatcher = scheduler._dispatcher
        self._now = now
        self._errors: list[BaseException] = []

    @property
    def now(self) -> datetime:
        """Setting this moves the clock and runs nothing, as when the site is down."""
        return moment(self._now)

    @now.setter
    def now(self, now: datetime) -> None:
        self._now = _timestamp(now)

    def advance(self, duration: Duration | None = None) -> list[RunRecord]:
        """Move the clock, running each job here at its own time. A task's error is raised."""
        end = self._now + (0 if duration is None else parse_duration("duration", duration))
        runs: list[RunRecord] = []
        earlier = 0
        while True:
            found = self._dispatcher.look(None)
            self._dispatcher.runner.report(found.alerts)
            if not found.due:
                if found.next_due > end:
                    self._now = end
                    return runs
                self._now, earlier = found.next_due, len(runs)
                continue
            due_at, spec = found.due[0]
            if len(runs) - earlier > _MOST_RUNS_AT_ONE_INSTANT:
                raise RuntimeError(f"task {spec.name!r} keeps scheduling work with no delay")
            self._errors.clear()
            shift = Shift("sandbox", due_at, lambda: bool(self._errors))
            turn = self._dispatcher.turn(spec, shift, wait=True)
            for error in self._errors:
                raise TimeoutError(str(error)) if isinstance(error, Stop) else error
            runs += map(RunRecord.of, turn.runs if turn else ())


@contextmanager
def sandbox(scheduler: Scheduler, *, now: datetime | None = None) -> Iterator[Sandbox]:
    """Inside, the scheduler leaves its real store alone and starts no thread or process."""
    dispatcher, runner = scheduler._dispatcher, scheduler._runner
    box = Sandbox(scheduler, int(time.time()) if now is None else _timestamp(now))
    real = runner.store, runner.on_error, dispatcher.sandboxed, dispatcher.timer_wanted
    scheduler.stop()
    with tempfile.TemporaryDirectory(prefix="piggycron-") as folder:
        runner.store = Store(folder, scratch_clock=lambda: box._now)
        runner.on_error, dispatcher.sandboxed = box._errors.append, True
        try:
            dispatcher.look(None)  # schedules count from now
            yield box
        finally:
            runner.store, runner.on_error, dispatcher.sandboxed, dispatcher.timer_wanted = real
            dispatcher.wake()


def _timestamp(now: datetime) -> float:
    if not isinstance(now, datetime) or now.utcoffset() is None:
        raise ValueError(f"now={now!r} must be a datetime with a time zone")
    return now.timestamp()
