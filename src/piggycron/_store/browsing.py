"""The SQL that only the admin page needs. None of it grows with the number of waiting jobs."""

from __future__ import annotations

from .._model.rows import JobRow, RunRow, ScheduleRow
from .._model.states import FAILURES, ItemState, Outcome
from .tables import Tables

_SHORTENED = {"detail": "SUBSTR(detail, 1, 300)", "log": "''"}
_BRIEF_RUN = ", ".join(_SHORTENED.get(name, f'"{name}"') for name in RunRow._fields)
_FAILED_BY = """FROM piggycron_v2_jobs
    WHERE state = 'failed' AND task = ? AND run <= ? AND COALESCE(ended_at, 0) <= ?"""


def _brief_runs(
    db: Tables, task: str, condition: str, *values: object, limit: int, offset: int = 0
) -> list[RunRow]:
    """Newest first, with no log and only the start of the detail."""
    rows = db.execute(
        f"SELECT {_BRIEF_RUN} FROM piggycron_v2_runs WHERE task = ? AND {condition} "
        "ORDER BY number DESC LIMIT ? OFFSET ?",
        (task, *values, limit, offset),
    )
    return [run._replace(outcome=Outcome(run.outcome)) for run in map(RunRow._make, rows)]


def finished_runs(db: Tables, task: str, limit: int) -> list[RunRow]:
    return _brief_runs(db, task, "outcome <> 'running'", limit=limit)


def runs_of_job(db: Tables, job: JobRow, limit: int) -> list[RunRow]:
    return _brief_runs(db, job.task, "job = ?", job.id, limit=limit)


def latest_failure(db: Tables, task: str) -> RunRow | None:
    return next(iter(_brief_runs(db, task, "outcome IN (?, ?, ?)", *FAILURES, limit=1)), None)


def latest_run_without_key(db: Tables, task: str) -> RunRow | None:
    """The latest that the declared schedule or "run now" started."""
    return next(iter(_brief_runs(db, task, '"key" IS NULL', limit=1)), None)


def count_items(db: Tables, job: str, state: ItemState) -> int:
    sql = "SELECT COUNT(*) FROM piggycron_progress WHERE job = ? AND state = ?"
    return int(db.execute(sql, (job, state))[0][0])


def count_failed_by(db: Tables, task: str, run: int, time: float) -> int:
    """The jobs that had failed when the task's latest run was `run` and the time was `time`."""
    return int(db.execute(f"SELECT COUNT(*) {_FAILED_BY}", (task, run, time))[0][0])


def jobs_failed_by(db: Tables, task: str, run: int, time: float, limit: int) -> list[JobRow]:
    rows = db.execute(f"SELECT id {_FAILED_BY} LIMIT ?", (task, run, time, limit))
    return _jobs(db, [job for (job,) in rows])


def jobs_by_prefix(db: Tables, task: str, prefix: str, limit: int) -> list[JobRow]:
    return _jobs(db, _ids_by_prefix(db, "piggycron_v2_jobs", task, prefix, limit))


def schedules_by_prefix(db: Tables, task: str, prefix: str, limit: int) -> list[ScheduleRow]:
    ids = _ids_by_prefix(db, "piggycron_v2_schedules", task, prefix, limit)
    return [row for row in (_schedule(db, row_id) for row_id in ids) if row]


def _schedule(db: Tables, schedule_id: str) -> ScheduleRow | None:
    rows = db.execute("SELECT * FROM piggycron_v2_schedules WHERE id = ?", (schedule_id,))
    return ScheduleRow._make(rows[0]) if rows else None


def _ids_by_prefix(db: Tables, table: str, task: str, prefix: str, limit: int) -> list[str]:
    # A range, since LIKE uses the index only under some collations.
    rows = db.execute(
        f'SELECT id FROM {table} WHERE task = ? AND "key" >= ? AND "key" <= ? '
        'ORDER BY "key" LIMIT ?',
        (task, prefix, f"{prefix}\U0010ffff", limit),
    )
    return [row_id for (row_id,) in rows]


def _jobs(db: Tables, ids: list[str]) -> list[JobRow]:
    found = db.jobs_with_ids(ids) if ids else {}
    return [found[job] for job in ids if job in found]
