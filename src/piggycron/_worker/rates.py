"""Rates, as a log of the latest starts, so that no window of any position holds too many."""

from __future__ import annotations

from typing import NamedTuple

from .._model.durations import Rate
from .._store import Tables

# A start counts from a little later than it is stored, since the work begins after the commit.
_MARGIN = 1.0


class Limiter(NamedTuple):
    task: str
    counts: str
    """What is limited: "jobs" or "items"."""
    rate: Rate

    @property
    def _name(self) -> str:
        return f"{self.counts} {self.rate.window:g}"

    def opens_at(self, db: Tables, *, for_a_batch: bool = False) -> float | None:
        """When the next start is allowed, if that is not now."""
        number, newest = db.last_start(self.task, self._name)
        oldest = db.start_time(self.task, self._name, number - self.rate.limit + 1)
        if oldest is None or not is_pending(oldest + self.rate.window, self.rate, db.now):
            return None
        if for_a_batch:  # or a job would resume for each single item
            oldest = max(oldest, min(newest, oldest + self.rate.window / 20))
        return oldest + self.rate.window

    def start(self, db: Tables) -> int:
        number = db.last_start(self.task, self._name)[0] + 1
        db.add_start(self.task, self._name, number, db.now + _MARGIN, number - self.rate.limit)
        return number

    def end(self, db: Tables, number: int, started_at: float, duration: float) -> None:
        """Count a start from when its work ended, if that was within the margin."""
        at = max(started_at, db.now - max(0.0, duration - _MARGIN))
        db.move_start(self.task, self._name, number, at)


def is_pending(until: float, rate: Rate, now: float) -> bool:
    """A wait far longer than the window was worked out by a clock that was wrong."""
    return now < until <= now + 2 * rate.window + 60
