"""What a task's rows amount to: when it is due, and what is wrong. Changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .._model import transitions
from .._model.durations import describe_duration
from .._model.rows import RunRow
from .._model.schedules import Every, Rule, read_rule
from .._model.spec import TaskSpec
from .._model.states import ProblemKind
from .._model.text import count
from .._store import Tables, TaskView
from .rates import is_pending

_OVERDUE_AFTER = 15 * 60
_STUCK_WITHOUT_TIMEOUT = 3600
ABANDONED_AFTER = 24 * 3600
"""A task that no process has declared for so long has left the code for good."""


class Trouble(NamedTuple):
    """A problem that lasts until someone deals with it."""

    kind: ProblemKind
    key: str | None
    detail: str
    since: float = 0.0
    """If it began after the last report of its kind, it is reported at once."""


class Assessment:
    def __init__(self, db: Tables, spec: TaskSpec, view: TaskView) -> None:
        self.spec, self.view, self.row = spec, view, view.row
        self.paused = bool(view.row.paused or db.site.paused)
        self._db, self._now = db, db.now
        self.is_planned, self.declared_due = True, math.inf
        if spec.rule is not None:
            schedule = transitions.declared_schedule(spec.name, spec.rule, view.declared, db.now)
            self.is_planned = schedule in view.declared
            self.declared_due = transitions.due_at(schedule, db.now)
        self.rate_until = 0.0
        if spec.rate and is_pending(view.row.rate_until, spec.rate, db.now):
            self.rate_until = view.row.rate_until

    @property
    def job_due(self) -> float:
        forced = self.row.forced_job
        if forced is not None and all(run.job != forced for run in self.view.running):
            return self.rate_until  # as good as due since ever
        return math.inf if self.paused else max(self.view.job_due, self.rate_until)

    @property
    def slot_due(self) -> float:
        declared = math.inf if self.view.declared_is_held else self.declared_due
        due = min(declared, self.view.stored_slot_due)
        return math.inf if self.paused else max(due, self.rate_until)

    def is_stuck(self, run: RunRow) -> bool:
        return self._now > self._stuck_at(run)

    def _stuck_at(self, run: RunRow) -> float:
        if self.spec.timeout is not None:
            return run.started_at + self.spec.timeout
        return (run.progressed_at or run.started_at) + _STUCK_WITHOUT_TIMEOUT

    @property
    def is_abandoned(self) -> bool:
        return self.spec.is_orphan and self._now - self.row.declared_at > ABANDONED_AFTER

    @property
    def has_work(self) -> bool:
        return bool(self.view.job_due < math.inf or self.row.stored_schedules or self.view.running)

    def troubles(self) -> Iterator[Trouble]:
        row, now = self.row, self._now
        for run in self.view.running:
            if self.is_stuck(run) and not self.spec.is_orphan:
                detail = f"still running after {describe_duration(now - run.started_at, parts=2)}"
                yield Trouble(ProblemKind.STUCK, run.key, detail, self._stuck_at(run))
        late_since = None if self.paused else self._late_since()
        if self.spec.is_orphan:
            if not self.paused and (late_since or (self.is_abandoned and self.has_work)):
                work = count(row.waiting_jobs, "waiting job")
                work += f" and {count(row.stored_schedules, 'stored schedule')}"
                detail = f"it is no longer declared, so nothing runs its {work}"
                yield Trouble(ProblemKind.STRANDED, None, detail)
        elif late_since is not None:
            detail = (
                f"due {describe_duration(now - late_since, parts=2)} ago; nothing woke the site, "
                "other work is in its way, or it stops with no progress saved"
            )
            yield Trouble(ProblemKind.OVERDUE, None, detail)
        if row.failed_jobs:
            detail = f"{count(row.failed_jobs, 'failed job')} still to be retried or dismissed"
            yield Trouble(ProblemKind.FAILED, None, detail)
        elif row.slot_failed and self.spec.rule and not (self.paused or self.view.declared_is_held):
            yield Trouble(ProblemKind.FAILED, None, "its last job failed, and none has run since")
        if row.doubts:
            detail = f"{count(row.doubts, 'piece')} of work still to be checked and dismissed"
            yield Trouble(ProblemKind.IN_DOUBT, None, detail)

    def _late_since(self) -> float | None:
        row, view, db = self.row, self.view, self._db
        limit = self._now - _OVERDUE_AFTER
        if min(view.job_due, view.stored_slot_due, self.declared_due) >= limit:
            return None
        if self.rate_until or any(
            limit <= at <= self._now for at in (row.resumed_at, row.rate_until)
        ):
            return None
        # Each is a due time, when it last got somewhere, and the rule that it belongs to.
        candidates: list[tuple[float, float, Rule | None]] = []
        if view.job_due < limit:
            for job in db.jobs_neglected_since(row.name, limit):
                rule = self.spec.rule if job.key is None else None
                candidates.append((job.due_at, job.progressed_at or 0, rule))
        last_ended = row.last_ended if row.last_ended and row.last_ended <= self._now else 0
        if not view.declared_is_held:
            candidates.append((self.declared_due, last_ended, self.spec.rule))
        if view.stored_slot_due < limit:
            for schedule in db.due_stored_schedules(row.name, limit, 20):
                with suppress(ValueError, IndexError):
                    due = transitions.due_at(schedule, self._now)
                    candidates.append((due, last_ended, read_rule(schedule.rule)))
        late = [due for due, active, rule in candidates if self._is_late(max(due, active), rule)]
        return min(late, default=None)

    def _is_late(self, since: float, rule: Rule | None) -> bool:
        # On a quiet site an interval is always somewhat late; missing a whole beat is news.
        beat = rule.seconds if isinstance(rule, Every) else 0
        return self._now - since > max(_OVERDUE_AFTER, beat)
