"""Read what the store says about tasks. Changes nothing."""

from __future__ import annotations

from ._ledger import is_overdue, is_stuck, needs_plan
from ._records import FAILURES, TaskStatus, moment
from ._runner import Runner
from ._spec import Spec, task_lock
from ._store import Session
from ._store.rows import TaskRow


def read_status(runner: Runner, only: str | None = None) -> list[TaskStatus]:
    """Declared tasks in their order, and then orphans."""
    with runner.store.session(create=False) as db:
        with db.transaction(write=False):
            rows, counts, now = db.tasks(only), db.count_jobs(only), db.now()
        return [
            _status(
                db,
                runner.specs.get(name),
                *rows.get(name, (TaskRow(name), None)),
                counts.get(name, (0, 0)),
                now,
            )
            for name in ([only] if only else {**runner.specs, **rows})
        ]


def _status(
    db: Session,
    spec: Spec | None,
    row: TaskRow,
    due_at: float | None,
    counts: tuple[int, int],
    now: float,
) -> TaskStatus:
    if row.running_job is not None:
        with db.locks(task_lock(row.name)) as free:
            if free:
                with db.transaction(write=False):  # it may just have finished
                    row, due_at = db.tasks(row.name).get(row.name, (row, due_at))
                if row.running_job is not None:
                    row.running_job, row.last_outcome = None, "interrupted"
    paused = bool(row.paused or db.site.paused)
    if spec and spec.schedule and not row.schedule:  # no request has come yet
        due_at = min(spec.schedule.first(now), due_at or float("inf"))
    elif spec and spec.schedule and due_at and not row.running_job and needs_plan(spec, row, now):
        due_at = spec.schedule.adopt(due_at, min(row.planned_at, now), now)
    failing = spec is not None and not paused and row.last_outcome in FAILURES
    if failing and not row.schedule:  # cancelling a failed job deals with it
        with db.transaction(write=False):
            failing = db.job(row.name, row.job_key) is not None
    return TaskStatus(
        name=row.name,
        schedule=str(spec.schedule or "when scheduled") if spec else "no longer declared",
        running=row.running_job is not None,
        paused=paused,
        overdue=spec is not None and not paused and is_overdue(spec, row, due_at, now),
        stuck=spec is not None and is_stuck(spec, row, now),
        failing=failing,
        orphan=spec is None,
        last_started=moment(row.started_at),
        last_outcome=row.last_outcome,
        last_success=moment(row.last_success),
        next_due=moment(due_at) if spec else None,
        progress=row.progress,
        waiting_jobs=counts[0] - bool(row.schedule),
        failed_jobs=counts[1],
    )
