"""Move into the new tables whatever the old ones say about one task, apart from its shadows."""

from __future__ import annotations

from ..._model import transitions
from ..._model.rows import JobRow, RunRow, ScheduleRow, TaskRow, new_id
from ..._model.schedules import read_rule
from ..._model.states import FAILURES, JobState, Outcome, Wait
from ..tables import Tables
from ..tables.rows import among
from . import shadows
from .rows import (
    BY_HAND,
    HELD,
    IS_SHADOW,
    MOVED,
    RECURRING,
    STAND_IN,
    OldJob,
    OldRun,
    OldTask,
    note_old_run,
    old_jobs,
    old_run,
)

BATCH = 500


class TaskMover:
    """It lives for one transaction, and `save` comes last."""

    def __init__(self, db: Tables, old: OldTask) -> None:
        self._db, self._old = db, old
        found = db.task(old.name)
        self._is_new = found is None
        self._saved = found or TaskRow(
            old.name, resumed_at=old.idle_since, declared_at=db.now, reported=old.alerts
        )
        self._row = self._saved.copy()
        self._watched: OldRun | None = None
        self._number = 0  # ours for the old worker's run
        self._last_key = ""
        if found is None:
            db.add_task(self._saved)

    def save(self) -> None:
        self._db.update_task(self._saved, self._row)

    def move_task(self) -> None:
        """All but the bulk, which is its history and its one-off jobs that are not under way."""
        db, old = self._db, self._old
        self._watched = watched = old_run(db, old.name)
        has_ended = watched and (old.running_job is None or old.runs != watched.old_number)
        has_run = self._is_new or has_ended or old.runs > self._row.runs
        self._move_pause()
        self._move_cancellations()
        if watched and has_ended:
            self._end_run(watched)
        if has_run:
            self._move_summary()
        if old.running_job is not None:
            self._move_unfinished_run(old.running_job, None if has_ended else watched)
        for job in old_jobs(db, old.name, f"job_key = ? AND NOT {IS_SHADOW}", RECURRING):
            self._move_recurring(job)
        urgent = "job_key <> '' AND (id = ? OR job_key = ? OR former_key IS NOT NULL)"
        values = (old.running_job or "", BY_HAND)
        self._move(old_jobs(db, old.name, f"{urgent} AND NOT {IS_SHADOW}", *values))

    def move_some_jobs(self, limit: int) -> bool:
        """Says whether any were left."""
        rest = f"job_key > ? AND id <> ? AND NOT {IS_SHADOW} ORDER BY job_key LIMIT {limit}"
        olds = old_jobs(self._db, self._old.name, rest, self._last_key, self._old.running_job or "")
        self._move(olds)
        self._last_key = olds[-1].job_key if olds else self._last_key
        return bool(olds)

    def move_some_history(self, limit: int) -> bool:
        """Says whether any was left."""
        db, name = self._db, self._old.name
        sql = f"SELECT * FROM piggycron_runs WHERE task = ? ORDER BY number LIMIT {limit}"
        if not (rows := db.execute(sql, (name,))):
            return False
        db.execute("DELETE FROM piggycron_runs WHERE task = ? AND number <= ?", rows[-1][:2])
        for _, number, key, *facts, duration, outcome, detail in rows:
            if MOVED not in facts:  # else the old version has found a run of ours dead
                run = RunRow(name, self._free_number(number), "", key or None, "", 0, *facts)
                db.insert(run._replace(outcome=Outcome(outcome), duration=duration, detail=detail))
        return True

    # Orders

    def _move_pause(self) -> None:
        row, paused = self._row, self._old.paused
        if paused == HELD:
            return
        if paused:
            row.forced_job = None
        elif row.paused:
            row.resumed_at = self._db.now
        row.paused = paused

    def _move_cancellations(self) -> None:
        """A job whose shadow is gone was cancelled, or has been run to its end by hand."""
        db, name, watched = self._db, self._old.name, self._watched
        gone = shadows.jobs_without_shadow(db, name)
        if watched and watched.run.key == BY_HAND and watched.job and watched.job.key is None:
            gone = [job for job in gone if job.key != BY_HAND]  # that row was taken
        own = shadows.job_for_old_run_now(db, name, watched)
        if own and not old_jobs(db, name, "job_key = ? AND id = ?", RECURRING, own.id):
            gone.append(own)
        if (self._old.run_trigger, self._old.flagged) == (MOVED, "cancelled"):
            with_key = db.jobs_with_key(name, self._old.job_key)
            gone += [job for job in with_key if job.state == JobState.RUNNING and job not in gone]
        for job in gone:
            is_running = job.state == JobState.RUNNING
            self._save_job(job, job._replace(cancel_asked=1) if is_running else None)

    # Runs

    def _free_number(self, number: int) -> int:
        row = self._row
        if not self._is_new and self._db.run(row.name, number):
            number = row.runs + 1
        row.runs = max(row.runs, number)
        return number

    def _move_summary(self) -> None:
        old, row = self._old, self._row
        row.runs = max(row.runs, old.runs)
        row.last_started, row.last_outcome = old.started_at, old.last_outcome
        if old.last_success != row.success_begun_at:
            row.last_success = row.success_begun_at = old.last_success
        row.slot_failed = int(old.last_outcome in FAILURES and old.job_key == RECURRING)

    def _end_run(self, watched: OldRun) -> None:
        """The old tables hold its end, and what is left of its job."""
        db, old, job_id = self._db, self._old, watched.run.job
        db.delete(watched.run)
        note_old_run(db, old.name, None)
        if self._row.forced_job == job_id and old.last_outcome not in ("stopped", "interrupted"):
            self._row.forced_job = None
        if job := db.job(job_id):
            is_left = old_jobs(db, old.name, "id = ?", job_id)
            self._save_job(job, job._replace(state=JobState.WAITING) if is_left else None)

    def _move_unfinished_run(self, job_id: str, watched: OldRun | None) -> None:
        db, old = self._db, self._old
        self._number = watched.run.number if watched else self._free_number(old.runs)
        facts = (old.due_at, old.attempt, old.run_trigger, old.started_at or db.now)
        run = RunRow(old.name, self._number, job_id, old.job_key or None, "", 0, *facts)
        run = run._replace(progressed_at=old.progressed_at, progress=old.progress)
        if watched:
            db.update(watched.run, run)
        else:
            db.insert(run)
            note_old_run(db, old.name, (old.runs, run.number))
        if not old_jobs(db, old.name, "id = ?", job_id):  # it was cancelled
            gone = self._convert(OldJob(old.name, old.job_key, job_id, old.due_at, old.due_at))
            known = db.job(job_id)
            if known and known.state == JobState.RUNNING:
                gone = known
            self._save_job(known, gone._replace(cancel_asked=1))

    # Jobs

    def _save_job(self, known: JobRow | None, job: JobRow | None) -> None:
        if known and job:
            self._db.update(known, job)
        elif known:
            self._db.delete(known)
        elif job:
            self._db.insert(job)
        if known:
            self._row.count(known, -1)
        if job:
            self._row.count(job, 1)

    def _move_recurring(self, job: OldJob) -> None:
        """Format 1 kept the next slot as a job, which stood for the schedule too."""
        db, old = self._db, self._old
        due, planned_at = job.due_at or job.slot, old.planned_at
        if job.begun_at is not None or job.id == old.running_job:
            self._move([job])
            begun = self._convert(job)
            planned_at = begun.begun_at or planned_at
            due = read_rule(old.schedule).next(begun.slot, planned_at) if old.schedule else due
        else:
            self._delete_old([job])
        known = db.schedules_with_key(old.name, None)
        if old.schedule and not known:
            db.insert(ScheduleRow(new_id(), old.name, None, old.schedule, due, due, planned_at))
        took_slot = old.runs and old.job_key == RECURRING and old.run_trigger != "manual"
        for schedule in known if took_slot else ():
            if schedule.rule == old.schedule and schedule.next_slot < due:
                db.update(schedule, transitions.plan(schedule, due, planned_at))

    def _delete_old(self, olds: list[OldJob]) -> None:
        """The old worker needs the row of the job that it is running."""
        if keys := [old.job_key for old in olds if old.id != self._old.running_job]:
            sql = f"DELETE FROM piggycron_jobs WHERE task = ? AND job_key {among(keys)}"
            self._db.execute(sql, (self._old.name, *keys))

    def _move(self, olds: list[OldJob]) -> None:
        if not olds:
            return
        self._delete_old(olds)  # first, so that the new rows can take their space
        ids = [old.id for old in olds]
        ids += [job_id.removesuffix(STAND_IN) for job_id in ids if job_id.endswith(STAND_IN)]
        known, fresh = {} if self._is_new else self._db.jobs_with_ids(ids), []
        for old in olds:
            job = known.get(old.id)
            if job is None and old.id != self._old.running_job:
                job = known.get(old.id.removesuffix(STAND_IN))
            if job is None:
                fresh.append(self._convert(old))
            else:
                self._save_job(job, self._changed(job, old))
            if self._old.forced_key == old.job_key:
                self._row.forced_job = job.id if job else old.id
        if not self._is_new:
            self._make_way([job.key for job in fresh if job.key is not None and not job.replaced])
        self._db.insert_many(JobRow, fresh)
        for job in fresh:
            self._row.count(job, 1)

    def _make_way(self, keys: list[str]) -> None:
        db, row = self._db, self._row
        for job in list(db.jobs_with_keys(row.name, keys)):
            if not job.replaced:
                is_running = job.state == JobState.RUNNING
                self._save_job(job, job._replace(replaced=1) if is_running else None)
        for schedule in list(db.schedules_with_keys(row.name, keys)):
            db.delete(schedule)
            row.stored_schedules -= 1

    def _changed(self, known: JobRow, old: OldJob) -> JobRow:
        """What a job of ours becomes when the old version has retried it, forced it or run it."""
        job, db = self._convert(old), self._db
        if known.state == JobState.RUNNING and job.state != JobState.RUNNING:
            return known
        has_died = known.state == JobState.RUNNING and known.run != job.run
        if has_died and (dead := db.run(known.task, known.run)):
            ending = transitions.INTERRUPTED
            db.update(dead, dead._replace(outcome=ending.outcome, detail=ending.detail))
        is_retry = known.state == JobState.FAILED and old.error in (None, MOVED)
        if is_retry and job.state == JobState.WAITING:
            return transitions.retry_by_hand(known, db.now)
        error = known.error if old.error == MOVED else old.error
        return job._replace(
            key=known.key, is_slot=known.is_slot, priority=known.priority, error=error
        )

    def _convert(self, old: OldJob) -> JobRow:
        task = self._old
        key = old.former_key or old.job_key
        is_own = key == RECURRING or (key == BY_HAND and task.schedule != "")
        job = JobRow(
            id=old.id,
            task=old.task,
            key=None if is_own else key,
            kwargs=old.kwargs,
            priority=0,
            slot=old.slot,
            due_at=old.due_at or old.slot,
            is_slot=int(key == RECURRING),
            failures=old.failures,
            replaced=int(old.former_key is not None),
            begun_at=old.begun_at,
            error=old.error,
        )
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
                run=self._number,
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
        if key == RECURRING:
            self._row.slot_failed = 0
        return job._replace(wait=Wait.RESUME)
