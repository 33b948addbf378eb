"""One task's rows inside one write transaction. It keeps the task's summaries true."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Self

from .._model.rows import JobRow, ProblemRow, RunRow, ScheduleRow, TaskRow, new_id
from .._model.spec import TaskSpec
from .._model.states import JobState, ProblemKind
from .._model.text import storable
from .._store import Tables

if TYPE_CHECKING:
    from .._model.records import Problem

LONGEST_DETAIL = 8000
REMINDER_PERIOD = 6 * 3600
TIDY_EVERY = 3600
UNTIDY_LIMIT = 1_000_000
_CALLS_PER_PERIOD = 3
_TRIES_PER_CALL = 5
_ITEMS_AT_ONCE = 200
_OVER = (JobState.DONE, JobState.CANCELLED)


class Reported(NamedTuple):
    """How often `on_problem` has heard of one kind of problem since its period began."""

    since: float = 0.0
    calls: int = 0
    latest: float = 0.0


def read_reported(row: TaskRow) -> dict[str, Reported]:
    from json import loads

    with suppress(ValueError, TypeError, AttributeError):
        return {kind: Reported(*entry) for kind, entry in loads(row.reported).items()}
    return {}


class TaskQueue:
    def __init__(self, db: Tables, spec: TaskSpec) -> None:
        self.db = db
        self.spec = spec
        self.now = db.now
        self._stored = db.task(spec.name)
        self.row = self._stored.copy() if self._stored else TaskRow(spec.name, resumed_at=db.now)
        self.finished: list[RunRow] = []
        self.problems: list[tuple[Problem, BaseException | None]] = []
        self.alerted = False
        """Whether a call of `on_problem` has been stored."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None:
            return
        if not self.spec.is_orphan and abs(self.now - self.row.declared_at) > 60:
            self.row.declared_at = self.now
        if self._stored is None:
            self.db.add_task(self.row)
        else:
            self.db.update_task(self._stored, self.row)

    @property
    def paused(self) -> bool:
        return bool(self.row.paused or self.db.site.paused)

    # Jobs

    def add_job(self, job: JobRow) -> None:
        self.db.insert(job)
        self.row.count(job, 1)

    def add_one_off_jobs(self, rows: Sequence[Sequence[object]]) -> None:
        """Each row has a `JobRow`'s columns up to `due_at`."""
        self.db.insert_many(JobRow, rows)
        self.row.waiting_jobs += len(rows)

    def save_job(self, old: JobRow, new: JobRow) -> None:
        # Nobody can ask for an ended job that has no key of its own.
        if new.state in _OVER and (new.key is None or new.replaced):
            self.delete_job(old)
            return
        self.db.update(old, new)
        self.row.count(old, -1)
        self.row.count(new, 1)
        if new.state in _OVER:
            self._let_go(new)

    def delete_job(self, job: JobRow) -> None:
        self.db.delete(job)
        self.row.count(job, -1)
        self._let_go(job)

    def _let_go(self, job: JobRow) -> None:
        row = self.row
        self.unforce(job)
        row.untidy += 1000 + len(job.kwargs) + len(job.result or "")
        if job.resumable and self.db.delete_some_items(job.id, _ITEMS_AT_ONCE):
            self.db.note_spent_items(job.id)
            row.untidy += UNTIDY_LIMIT

    def unforce(self, job: JobRow) -> None:
        if self.row.forced_job == job.id:
            self.row.forced_job = None

    # Schedules

    def schedule_of(self, job: JobRow) -> ScheduleRow | None:
        """The schedule that made the job. A job of "run now" belongs to the declared one."""
        if job.key is not None and not job.is_slot:
            return None
        rule = self.spec.rule.text if self.spec.rule else None
        found = self.db.schedules_with_key(self.row.name, job.key)
        return next((row for row in found if row.key is not None or row.rule == rule), None)

    # Problems

    def report(
        self,
        kind: ProblemKind,
        key: str | None,
        detail: str,
        *,
        is_new: bool,
        error: BaseException | None = None,
    ) -> None:
        """Every problem is logged. The hook hears of a lasting or flapping one only so often."""
        from json import dumps

        from .._model.records import Problem

        detail = storable(detail, LONGEST_DETAIL + 100)
        self.problems.append((Problem(self.row.name, str(kind), key, detail), error))
        reported = read_reported(self.row)
        since, calls, _ = reported.get(kind, Reported())
        if abs(self.now - since) >= REMINDER_PERIOD:
            since, calls = self.now, 0
        # New work in doubt needs a person, so none is held back.
        needs_person = kind == ProblemKind.IN_DOUBT and is_new
        if needs_person or calls == 0 or (is_new and calls < _CALLS_PER_PERIOD):
            detail = storable(detail, 300) if self.db.short_of_room else detail
            facts = (self.row.name, kind, key, detail, self.now, _TRIES_PER_CALL, self.now)
            self.db.insert(ProblemRow(new_id(), *facts, needs_person=int(needs_person)))
            self.row.doubts += needs_person
            self.alerted = True
            calls += 1
        self.row.reported = dumps({**reported, kind: Reported(since, calls, self.now)})
