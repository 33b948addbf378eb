"""While an old worker runs a task, the old tables show the new store to the old version.

Each open job has a **shadow** there, which is never due. So the old version's orders find what they
are about, and whatever differs from the shadows at the next transaction is an order. Our runs have
shadows too, since only then does a cancel leave a mark that scheduling the key again does not wipe.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..._model.rows import JobRow, TaskRow
from ..._model.states import JobState, Outcome
from ..tables import Tables
from .rows import (
    HELD,
    IS_SHADOW,
    MOVED,
    NEVER,
    RECURRING,
    STAND_IN,
    OldJob,
    OldRun,
    OldTask,
    note_old_run,
    old_run,
    old_tasks,
)

_HAS_SHADOW = """j.state IN ('waiting', 'running', 'failed') AND j."key" IS NOT NULL
    AND j.is_slot = 0 AND j.replaced = 0 AND j.cancel_asked = 0"""
_LACKING = f"""FROM piggycron_v2_jobs j
    LEFT JOIN piggycron_jobs o ON o.task = j.task AND o.job_key = j."key"
    WHERE o.id IS NULL AND {_HAS_SHADOW}"""
_DELETE_STALE = f"""DELETE FROM piggycron_jobs WHERE {IS_SHADOW} AND NOT EXISTS (
    SELECT 1 FROM piggycron_v2_jobs j WHERE j.id = piggycron_jobs.id AND {_HAS_SHADOW}
    AND j.state = CASE WHEN piggycron_jobs.due_at IS NULL THEN 'failed' ELSE 'waiting' END)"""
_ADD_IDLE = f"""INSERT INTO piggycron_jobs
    (task, job_key, id, slot, due_at, kwargs, failures, begun_at, error)
    SELECT j.task, j."key", j.id, j.slot, CASE WHEN j.state = 'waiting' THEN {NEVER} END,
    j.kwargs, j.failures, j.begun_at, '{MOVED}' {_LACKING} AND j.state <> 'running'"""


def cast(db: Tables) -> None:
    """Bring the old tables in line with the new ones. Their orders must have been taken."""
    olds, runs = {old.name: old for old in old_tasks(db)}, {}
    for row in [TaskRow(*row) for row in db.execute("SELECT * FROM piggycron_v2_tasks")]:
        if row.name not in olds:
            olds[row.name] = OldTask(row.name, idle_since=db.now)
            _insert(db, "tasks", olds[row.name])
        runs[row.name] = _pass_on_orders(db, row.name) if olds[row.name].running_job else None
        _hold(db, olds[row.name], row, is_running=runs[row.name] is not None)
    db.execute(f"UPDATE piggycron_site SET paused = {HELD} WHERE paused <> {HELD}")
    db.execute(_DELETE_STALE)
    db.execute(_ADD_IDLE)
    for job in jobs_without_shadow(db):
        _add_shadow(db, job, job.key or "", job.id + STAND_IN)
        if runs[job.task] is None:
            _add_run_shadow(db, job)
    for name, run in runs.items():
        if half_done := job_for_old_run_now(db, name, run):
            _add_shadow(db, half_done, RECURRING, half_done.id)


def jobs_without_shadow(db: Tables, task: str | None = None) -> list[JobRow]:
    only = () if task is None else (task,)
    ids = db.execute(f"SELECT j.id {_LACKING} {'AND j.task = ?' * len(only)}", only)
    return [job for (job_id,) in ids if (job := db.job(job_id))]


def job_for_old_run_now(db: Tables, task: str, running: OldRun | None) -> JobRow | None:
    """The one that the old version's "run now" must go on with, if that is not its own run's."""
    if running and running.job and running.job.key is None:
        return None
    jobs = [job for job in db.jobs_with_key(task, None) if job.begun_at and not job.cancel_asked]
    return min(jobs, key=lambda job: job.state == JobState.FAILED, default=None)


def _pass_on_orders(db: Tables, task: str) -> OldRun | None:
    """The job of an old worker's run keeps its real row. Gives that run, unless it has died."""
    running = old_run(db, task)
    job = running.job if running and running.run.outcome == Outcome.RUNNING else None
    if job is None or job.cancel_asked:
        db.execute(f"DELETE FROM piggycron_jobs WHERE task = ? AND NOT {IS_SHADOW}", (task,))
    elif job.replaced:
        sql = "UPDATE piggycron_jobs SET former_key = ?, job_key = id WHERE task = ? AND id = ?"
        db.execute(sql, (job.key, task, job.id))
    if job is None:
        note_old_run(db, task, None)
    return job and running


def _hold(db: Tables, old: OldTask, row: TaskRow, *, is_running: bool) -> None:
    """Keep old workers from starting the task, and number a run by hand after ours."""
    wanted: dict[str, object] = {"paused": HELD, "forced_key": None}
    if not is_running:
        wanted |= {"running_job": None, "runs": row.runs}
        wanted |= {"last_outcome": row.last_outcome, "last_success": row.success_begun_at}
    if old.run_trigger == MOVED:
        wanted |= {"run_trigger": "manual", "flagged": None}
    if any(getattr(old, name) != value for name, value in wanted.items()):
        _update_task(db, old.name, wanted)


def _add_run_shadow(db: Tables, job: JobRow) -> None:
    run = {"running_job": job.id + STAND_IN, "job_key": job.key, "started_at": job.started_at}
    # The old version does not report a run that is flagged already.
    _update_task(db, job.task, {**run, "run_trigger": MOVED, "flagged": "stuck"})


def _update_task(db: Tables, name: str, changes: Mapping[str, object]) -> None:
    sql = f"UPDATE piggycron_tasks SET {' = ?, '.join(changes)} = ? WHERE name = ?"
    db.execute(sql, (*changes.values(), name))


def _add_shadow(db: Tables, job: JobRow, key: str, job_id: str) -> None:
    due_at = None if job.state == JobState.FAILED else NEVER
    facts = (job.slot, due_at, job.kwargs, job.failures, job.begun_at, MOVED)
    _insert(db, "jobs", OldJob(job.task, key, job_id, *facts))


def _insert(db: Tables, table: str, row: tuple[object, ...]) -> None:
    db.execute(f"INSERT INTO piggycron_{table} VALUES ({', '.join('?' * len(row))})", row)
