"""The rows of format 1, and the marks that a migration leaves in them."""

from __future__ import annotations

from typing import NamedTuple

from ..._model.rows import JobRow, RunRow
from ..tables import Tables

RECURRING, BY_HAND = "", "run-now"
"""The keys of the job for a task's next slot, and of the job that "run now" makes."""

HELD = 2
"""To the old version this is a pause. It writes only 0 and 1, so each of its orders shows."""

MOVED = "moved to format 2"
"""The error of a job's shadow, and the trigger of a run's."""
NEVER = 7e9  # in the year 2191
IS_SHADOW = f"(COALESCE(error, '') = '{MOVED}' AND COALESCE(due_at, {NEVER}) = {NEVER})"
"""The old version has not touched this row since we wrote it."""

STAND_IN = "-"
"""Ends the id in the shadow of a running job, since replacing a row deletes its id's progress."""


class OldTask(NamedTuple):
    name: str
    schedule: str = ""
    planned_at: float = 0.0
    paused: int = 0
    forced_key: str | None = None
    runs: int = 0
    running_job: str | None = None
    job_key: str = RECURRING
    due_at: float = 0.0
    attempt: int = 0
    run_trigger: str = ""
    started_at: float | None = None
    progressed_at: float | None = None
    progress: str | None = None
    flagged: str | None = None
    last_outcome: str | None = None
    last_success: float | None = None
    idle_since: float = 0.0
    alerts: str = "{}"


class OldJob(NamedTuple):
    task: str
    job_key: str
    id: str
    slot: float
    due_at: float | None
    kwargs: str = "{}"
    failures: int = 0
    begun_at: float | None = None
    error: str | None = None
    former_key: str | None = None


class OldRun(NamedTuple):
    """An old worker's run that was under way at the last transaction, and our rows for it."""

    old_number: int
    run: RunRow
    job: JobRow | None


def old_tasks(db: Tables) -> list[OldTask]:
    """A run's shadow does not count as running."""
    olds = [OldTask(*row) for row in db.execute("SELECT * FROM piggycron_tasks")]
    return [old._replace(running_job=None) if old.run_trigger == MOVED else old for old in olds]


def old_jobs(db: Tables, task: str, clauses: str, *values: object) -> list[OldJob]:
    sql = f"SELECT * FROM piggycron_jobs WHERE task = ? AND {clauses}"
    return [OldJob(*row) for row in db.execute(sql, (task, *values))]


def old_run(db: Tables, task: str) -> OldRun | None:
    if (numbers := db.memo(task, MOVED)) is None:
        return None
    old_number, number = map(int, numbers.split())
    run = db.run(task, number)
    return run and OldRun(old_number, run, db.job(run.job))


def note_old_run(db: Tables, task: str, numbers: tuple[int, int] | None) -> None:
    """Its number in each format. They differ if both versions have started runs."""
    db.save_memo(task, MOVED, numbers and f"{numbers[0]} {numbers[1]}")
