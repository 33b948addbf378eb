"""From format 1 to format 2, while a worker of the old version may still be running a task.

Everything moves in one transaction. A job that is running keeps its old rows too, and the old
site is paused, so that its worker can record that run and start no other. Until no such run is
left the version stays 1, and each transaction first takes over what the old workers have written.
For that time a moved job leaves a stub, so that an old worker's `cancel` has something to delete.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._model.rows import JobRow, RunRow, ScheduleRow, SiteRow, TaskRow, new_id
from .._model.schedules import read_rule
from .._model.states import FAILURES, JobState, Outcome, Wait
from .schema import VERSION
from .tables import Tables

_RECURRING, _BY_HAND = "", "run-now"
_BATCH = 500
_MOVED = "moved to format 2"
_UNDER_WAY = (JobState.WAITING, JobState.RUNNING)
_STUB_DUE = 7e9  # in the year 2191


class _OldTask(NamedTuple):
    name: str
    schedule: str
    planned_at: float
    paused: int
    forced_key: str | None
    runs: int
    running_job: str | None
    job_key: str
    due_at: float
    attempt: int
    run_trigger: str
    started_at: float | None
    progressed_at: float | None
    progress: str | None
    flagged: str | None
    last_outcome: str | None
    last_success: float | None
    idle_since: float
    alerts: str


class _OldJob(NamedTuple):
    task: str
    job_key: str
    id: str
    slot: float
    due_at: float | None
    kwargs: str
    failures: int
    begun_at: float | None
    error: str | None
    former_key: str | None


def old_site(row: tuple[Any, ...], now: float) -> SiteRow:
    _, secret, paused, looked_at, look_mode = row
    return SiteRow(secret, now, paused, looked_at, look_mode)


def take_over(db: Tables, *, first: bool) -> bool:
    """Move what the old tables hold, and say whether the migration is complete."""
    olds = [_OldTask(*row) for row in db.execute("SELECT * FROM piggycron_tasks")]
    still_running = False
    for old in olds:
        mover = _TaskMover(db, old, leaves_stubs=any(old.running_job for old in olds))
        mover.move_task() if first else mover.move_news()
        still_running |= mover.is_running()
    if first:  # the store is at least as old as what it remembers
        [(oldest,)] = db.execute("SELECT MIN(started_at) FROM piggycron_v2_runs")
        db.update_site(created_at=min(oldest or db.now, db.now))
    if still_running:
        db.execute("UPDATE piggycron_site SET paused = 1 WHERE paused = 0")
    else:
        db.execute("DELETE FROM piggycron_v2_memos WHERE value = ?", (_MOVED,))
        db.execute("UPDATE piggycron_site SET version = ?", (VERSION,))
    return not still_running


def drop_old_tables(execute: Any) -> None:
    for table in ("tasks", "jobs", "runs"):
        execute(f"DROP TABLE IF EXISTS piggycron_{table}")


class _TaskMover:
    def __init__(self, db: Tables, old: _OldTask, *, leaves_stubs: bool) -> None:
        self._db, self._old, self._leaves_stubs = db, old, leaves_stubs
        found = db.task(old.name)
        self._saved = found or TaskRow(old.name, resumed_at=db.now, declared_at=db.now)
        self._row = self._saved.copy()
        if found is None:
            db.add_task(self._saved)

    def is_running(self) -> bool:
        return self._old.running_job is not None and self._unfinished_run() is not None

    def _unfinished_run(self) -> RunRow | None:
        run = self._db.run(self._old.name, self._old.runs)
        return run if run and run.outcome == Outcome.RUNNING else None

    def move_task(self) -> None:
        old, row = self._old, self._row
        row.paused, row.resumed_at, row.runs = old.paused, old.idle_since, old.runs
        row.reported = old.alerts
        self._move_history()
        if old.running_job is not None:
            self._add_unfinished_run(old.running_job)
        self._move_jobs(with_recurring=True)
        self._clear_orders()
        self._save()

    def move_news(self) -> None:
        """Take the end of the run that was under way, and jobs that old workers have stored."""
        run = self._unfinished_run() if self._old.running_job is None else None
        if run is not None:
            job = self._db.job(run.job)
            self._db.delete(run)
            self._move_history()
            if job is not None:
                self._delete(job)
                self._pass_on_orders(job)
        self._move_cancellations()
        self._move_jobs(with_recurring=run is not None, replacing=True)
        if self._old.paused:
            self._row.paused = 1
            self._clear_orders()
        self._save()

    def _clear_orders(self) -> None:
        sql = "UPDATE piggycron_tasks SET paused = 0, forced_key = NULL WHERE name = ?"
        self._db.execute(sql, (self._old.name,))

    def _move_cancellations(self) -> None:
        db, name = self._db, self._old.name
        moved = db.execute(
            "SELECT name FROM piggycron_v2_memos WHERE task = ? AND value = ?", (name, _MOVED)
        )
        stubs = db.execute(
            "SELECT id FROM piggycron_jobs WHERE task = ? AND error = ?", (name, _MOVED)
        )
        for (job_id,) in set(moved) - set(stubs):
            db.save_memo(name, job_id, None)
            if (job := db.job(job_id)) and job.state == JobState.RUNNING:
                db.update(job, job._replace(cancel_asked=1))
            elif job:
                self._delete(job)

    def _delete(self, job: JobRow) -> None:
        self._db.delete(job)
        self._count([job], -1)

    def _count(self, jobs: list[JobRow], change: int) -> None:
        row = self._row
        for job in jobs:
            is_listed = job.key is not None or not job.is_slot
            row.waiting_jobs += change * (job.state == JobState.WAITING and is_listed)
            row.failed_jobs += change * (job.state == JobState.FAILED)
            row.retrying_jobs += change * (job.error is not None and job.state in _UNDER_WAY)

    def _save(self) -> None:
        self._db.update_task(self._saved, self._row)

    def _move_history(self) -> None:
        old, row, db = self._old, self._row, self._db
        row.last_started, row.last_outcome = old.started_at, old.last_outcome
        row.last_success = row.success_begun_at = old.last_success
        row.slot_failed = int(old.last_outcome in FAILURES and old.job_key == _RECURRING)
        rows = db.execute("SELECT * FROM piggycron_runs WHERE task = ?", (old.name,))
        db.execute("DELETE FROM piggycron_runs WHERE task = ?", (old.name,))
        for task, number, key, slot, attempt, trigger, started, duration, outcome, detail in rows:
            run = RunRow(task, number, "", key or None, "", 0, slot, attempt, trigger, started)
            db.insert(run._replace(outcome=Outcome(outcome), duration=duration, detail=detail))

    def _add_unfinished_run(self, job_id: str) -> None:
        old = self._old
        key, started = old.job_key or None, old.started_at or self._db.now
        run = RunRow(
            old.name,
            old.runs,
            job_id,
            key,
            "",
            0,
            old.due_at,
            old.attempt,
            old.run_trigger,
            started,
        )
        self._db.insert(run._replace(progressed_at=old.progressed_at, progress=old.progress))
        if old.flagged == "cancelled":  # its job's row is gone already
            gone = _OldJob(
                old.name, old.job_key, job_id, old.due_at, old.due_at, "{}", 0, *[None] * 3
            )
            self._db.insert(self._convert(gone)._replace(cancel_asked=1))

    def _move_jobs(self, *, with_recurring: bool, replacing: bool = False) -> None:
        db, name = self._db, self._old.name
        sql = "SELECT * FROM piggycron_jobs WHERE task = ? AND job_key = ''"
        if with_recurring and (rows := db.execute(sql, (name,))):
            self._move_recurring(_OldJob(*rows[0]))
        after, running = "", self._old.running_job or ""
        unmoved = "task = ? AND job_key > ? AND COALESCE(error, '') <> ?"
        sql = f"SELECT * FROM piggycron_jobs WHERE {unmoved} ORDER BY job_key LIMIT {_BATCH}"
        while olds := [_OldJob(*row) for row in db.execute(sql, (name, after, _MOVED))]:
            idle = [old for old in olds if old.id != running]
            self._add_replacing(idle) if replacing else self._add(list(map(self._convert, olds)))
            batch = f"WHERE {unmoved} AND job_key <= ? AND id <> ?"
            values = (name, after, _MOVED, olds[-1].job_key, running)
            if self._leaves_stubs:
                stub = f"SET kwargs = '{{}}', due_at = {_STUB_DUE}, error = '{_MOVED}'"
                db.execute(f"UPDATE piggycron_jobs {stub} {batch}", values)
                for old in idle:
                    db.save_memo(name, old.id, _MOVED)
            else:
                db.execute(f"DELETE FROM piggycron_jobs {batch}", values)
            after = olds[-1].job_key

    def _add_replacing(self, olds: list[_OldJob]) -> None:
        keys = [old.job_key for old in olds]
        for job in list(self._db.jobs_with_keys(self._old.name, keys)):
            if job.state == JobState.RUNNING:
                self._db.update(job, job._replace(replaced=1))
            else:
                self._delete(job)
        self._add([self._convert(old) for old in olds])

    def _add(self, jobs: list[JobRow]) -> None:
        self._db.insert_many(JobRow, jobs)
        self._count(jobs, 1)

    def _pass_on_orders(self, job: JobRow) -> None:
        """Apply to what is left of an old worker's job what was ordered while it ran."""
        where, values = "WHERE task = ? AND id = ?", (self._old.name, job.id)
        if job.cancel_asked:
            self._db.execute(f"DELETE FROM piggycron_jobs {where}", values)
        elif job.replaced:
            self._db.execute(f"DELETE FROM piggycron_jobs {where} AND due_at IS NULL", values)
            sql = f"UPDATE piggycron_jobs SET former_key = ?, job_key = id {where}"
            self._db.execute(sql, (job.key, *values))

    def _move_recurring(self, job: _OldJob) -> None:
        """Format 1 kept the next slot as a job, which stood for the schedule too."""
        old, due, planned_at = self._old, job.due_at or job.slot, self._old.planned_at
        if job.begun_at is not None or job.id == old.running_job:
            self._add([begun := self._convert(job)])
            planned_at = begun.begun_at or planned_at
            due = read_rule(old.schedule).next(begun.slot, planned_at) if old.schedule else due
        known = self._db.schedules_with_key(old.name, None)
        if old.schedule and not known:
            self._db.insert(
                ScheduleRow(new_id(), old.name, None, old.schedule, due, due, planned_at)
            )

    def _convert(self, old: _OldJob) -> JobRow:
        task = self._old
        key = old.former_key or old.job_key
        is_own = key == _RECURRING or (key == _BY_HAND and task.schedule != "")
        job = JobRow(
            id=old.id,
            task=old.task,
            key=None if is_own else key,
            kwargs=old.kwargs,
            priority=0,
            slot=old.slot,
            due_at=old.due_at or old.slot,
            is_slot=int(key == _RECURRING),
            failures=old.failures,
            replaced=int(old.former_key is not None),
            begun_at=old.begun_at,
            error=old.error,
        )
        if task.forced_key == old.job_key:
            self._row.forced_job = job.id
        is_running = old.id == task.running_job
        if old.begun_at is None and not is_running:
            return job
        is_latest = key == task.job_key
        if self._db.items_after(job.id, "", 1):
            progressed_at = (is_latest and task.progressed_at) or old.begun_at or task.started_at
            job = job._replace(resumable=1, progressed_at=progressed_at)
        if is_running:
            return job._replace(
                state=JobState.RUNNING,
                run=task.runs,
                slot=task.due_at,
                begun_at=old.begun_at or task.started_at,
                started_at=task.started_at,
            )
        job = job._replace(progress=task.progress if is_latest else None, ended_at=old.begun_at)
        if old.due_at is None:
            return job._replace(state=JobState.FAILED)
        # A job that was stopped is due by the time of the stop; a retry comes later.
        if old.failures and (
            not is_latest
            or task.last_outcome in ("failed", "timeout")
            or old.due_at > task.idle_since
        ):
            self._row.slot_failed = 0
            return job._replace(wait=Wait.RETRY)
        if key == _RECURRING:
            self._row.slot_failed = 0
        return job._replace(wait=Wait.RESUME)
