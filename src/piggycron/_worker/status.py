"""Read what the store says about tasks and jobs. Changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeGuard

from .._model import transitions
from .._model.records import TaskStatus
from .._model.rows import JobRow, RunRow, TaskRow
from .._model.spec import TaskSpec
from .._model.states import JobState, Outcome, ProblemKind, Wait
from .._model.text import printable
from .._model.transitions import INTERRUPTED
from .._model.zones import moment
from .._store import Store, StoreError, Tables, TaskView
from .assess import Assessment
from .errors import gist
from .lane_locks import is_lane_free
from .site import Site

_RunId = tuple[str, int]


class Snapshot:
    """The store at one moment. A run whose process has died is shown as it will be recorded."""

    def __init__(self, site: Site, db: Tables, dead: set[_RunId]) -> None:
        self.db = db
        self._site, self._dead = site, dead

    def statuses(self, only: str | None = None) -> list[TaskStatus]:
        """Declared tasks in their order, and then orphans."""
        db, site = self.db, self._site
        views = db.views(only)
        names = [only] if only else {**site.specs, **views}
        return [_guarded(db, site.spec(name), views.get(name), self._dead) for name in names]

    def job(self, job: JobRow) -> JobRow:
        if job.state != JobState.RUNNING:
            return job
        return _as_it_stands(self.db, self._site.spec(job.task), job, self._dead)

    def run(self, run: RunRow) -> RunRow:
        if run.outcome == Outcome.RUNNING and (run.task, run.number) in self._dead:
            return run._replace(outcome=INTERRUPTED.outcome, detail=INTERRUPTED.detail)
        return run

    def running_jobs(self, task: str) -> list[JobRow]:
        """Those that are recorded as running, each as it stands."""
        return [self.job(job) for job in self.db.jobs_in(task, JobState.RUNNING, 1000)]


@contextmanager
def snapshot(site: Site, only: str | None = None) -> Iterator[Snapshot]:
    store = site.store
    with store.connection.kept_open():
        if site.declare_late is not None and only is None:
            with store.read() as db:
                orphans = [name for name in db.views() if name not in site.specs]
            site.look_for(orphans)
        dead = _dead_runs(store, only)
        with store.read() as db:
            yield Snapshot(site, db, dead)


def read_status(site: Site, only: str | None = None) -> list[TaskStatus]:
    with snapshot(site, only) as found:
        return found.statuses(only)


def read_job(site: Site, spec: TaskSpec, key: str) -> JobRow | None:
    def read(dead: set[_RunId]) -> JobRow | None:
        with site.store.read() as db:
            job = next(reversed(db.jobs_known_as(spec.name, key)), None)
            return _as_it_stands(db, spec, job, dead) if _is_running(job) else job

    with site.store.connection.kept_open():
        job = read(set())
        dead = _dead_runs(site.store, spec.name) if _is_running(job) else set()
        return read(dead) if dead else job


def _is_running(job: JobRow | None) -> TypeGuard[JobRow]:
    return job is not None and job.state == JobState.RUNNING


def _dead_runs(store: Store, task: str | None) -> set[_RunId]:
    """Runs whose lock is free. Any of them that is still unfinished afterwards was interrupted."""
    with store.read() as db:
        runs = db.unfinished_runs(task)
    return {(run.task, run.number) for run in runs if is_lane_free(store, run.task, run.lock)}


def _as_it_stands(db: Tables, spec: TaskSpec, job: JobRow, dead: set[_RunId]) -> JobRow:
    run = db.run(job.task, job.run)
    if run is not None and (job.task, job.run) in dead:
        return transitions.settle(job, run, INTERRUPTED, spec, db.now, None)
    return job._replace(progress=(run and run.progress) or job.progress)


def _guarded(db: Tables, spec: TaskSpec, view: TaskView | None, dead: set[_RunId]) -> TaskStatus:
    view = view or TaskView(TaskRow(spec.name, resumed_at=db.now))
    words = "no longer declared" if spec.is_orphan else str(spec.rule or "when scheduled")
    plain = TaskStatus(spec.name, words, orphan=spec.is_orphan)
    try:
        return _status(db, spec, view, dead, plain)
    except StoreError:
        raise
    except Exception as error:  # one task's damaged rows must not hide the others
        return replace(
            plain, failing=True, progress=printable(f"its rows are damaged: {gist(error)}")
        )


def _status(
    db: Tables, spec: TaskSpec, view: TaskView, dead: set[_RunId], plain: TaskStatus
) -> TaskStatus:
    row = view.row
    running: list[RunRow] = [run for run in view.running if (run.task, run.number) not in dead]
    jobs = [db.job(run.job) for run in view.running]
    killed = [_as_it_stands(db, spec, j, dead) for j in jobs if j and (j.task, j.run) in dead]
    task = Assessment(db, spec, view._replace(running=running))
    troubles = {trouble.kind for trouble in task.troubles()}
    upcoming = next(iter(killed), None) or _upcoming_job(db, view)
    due = min(view.job_due, view.stored_slot_due, *(job.due_at for job in killed if _resumes(job)))
    if not view.declared_is_held or (running and due == math.inf):
        due = min(due, task.declared_due)
    waiting_for = upcoming.wait if upcoming and upcoming.state == JobState.WAITING else None
    if task.rate_until > due:
        due, waiting_for = task.rate_until, Wait.RATE
    was_deferred = row.last_outcome == Outcome.DEFERRED
    is_stalled = was_deferred and upcoming is not None and transitions.is_stalled(upcoming)
    has_failed = row.retrying_jobs > is_stalled or bool(row.slot_failed and spec.rule)
    has_failed = has_failed or not all(map(_resumes, killed))
    current = [*(run.progress for run in running), *(job.progress for job in jobs if job)]
    return replace(
        plain,
        running=bool(running),
        paused=task.paused,
        overdue=ProblemKind.OVERDUE in troubles or (is_stalled and not task.paused),
        stuck=ProblemKind.STUCK in troubles,
        stranded=ProblemKind.STRANDED in troubles,
        failing=bool(row.failed_jobs or (has_failed and not task.paused and not spec.is_orphan)),
        last_started=moment(row.last_started),
        last_outcome=str(Outcome.INTERRUPTED) if killed else row.last_outcome,
        last_success=moment(row.last_success),
        next_due=None if spec.is_orphan or due == math.inf else moment(due),
        progress=next(filter(None, current), None) if running else upcoming and upcoming.progress,
        waiting_jobs=row.waiting_jobs,
        failed_jobs=row.failed_jobs,
        running_jobs=len(running),
        stored_schedules=row.stored_schedules,
        doubts=row.doubts,
        waiting_for=None if spec.is_orphan else waiting_for and str(waiting_for),
    )


def _resumes(job: JobRow) -> bool:
    return job.state == JobState.WAITING and job.wait == Wait.RESUME


def _upcoming_job(db: Tables, view: TaskView) -> JobRow | None:
    """The job that waits longest, or else one that has failed."""
    if view.job_due < math.inf:
        return db.first_waiting_job(view.row.name)
    failed = db.jobs_in(view.row.name, JobState.FAILED, 1) if view.row.failed_jobs else []
    return next(iter(failed), None)
