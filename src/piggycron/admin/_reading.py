"""What each page shows, read from one snapshot of the store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._model.records import TaskStatus
from .._model.rows import JobRow, RunRow, ScheduleRow, TaskRow
from .._model.schedules import Cron
from .._model.states import ItemState, JobState, Outcome
from .._model.text import summarise
from .._preview import can_preview
from .._scheduler import Scheduler
from .._store import KEPT_RUNS, browsing
from .._worker.errors import gist
from .._worker.status import Snapshot
from ._actions import recent_actions
from ._clock import Clock
from ._plans import run_state
from ._words import TaskWords

PAGE_SIZE = 50

_PICTURED_RUNS = 24
_RUNS_ON_A_PAGE = 20
_SOON = 60
_REFRESH_EVERY = 2

Facts = dict[str, Any]


class Listing(NamedTuple):
    """One page of a long list."""

    parameter: str
    rows: Sequence[Any]
    total: int
    page: int
    pages: int


class Summary(NamedTuple):
    """A task, as both the overview and its own page show it."""

    words: TaskWords
    runs: list[RunRow]
    run_state: str | None
    """None if it cannot be run by hand now."""
    own_clock: Clock | None
    """For a cron schedule in another zone than the site's."""


class Reader:
    def __init__(self, scheduler: Scheduler, snapshot: Snapshot, query: Mapping[str, str]) -> None:
        self._scheduler, self._snapshot, self._query = scheduler, snapshot, query
        self._db = snapshot.db

    def overview(self) -> Facts:
        statuses = sorted(self._snapshot.statuses(), key=lambda s: (s.healthy, s.orphan))
        totals: Counter[str] = Counter()
        for status in statuses:
            totals.update(tasks=not status.orphan, running=status.running_jobs)
            totals.update(waiting=status.waiting_jobs, failed=status.failed_jobs)
            totals.update(trouble=not status.healthy)
        tasks = self._page_of("page", statuses)
        summaries = [self._guarded_summary(status) for status in tasks.rows]
        return {
            "tasks": tasks._replace(rows=summaries),
            "totals": totals,
            "actions": recent_actions(self._db),
            "refresh": _REFRESH_EVERY if totals["running"] else _refresh(summaries),
        }

    def task(self, name: str) -> Facts:
        db = self._db
        [status] = self._snapshot.statuses(name)
        task = self._summary(status, KEPT_RUNS)
        # A declared schedule's job is not among the waiting ones.
        of_schedule = [job for job in db.jobs_with_key(name, None) if job.is_slot]
        current = self._snapshot.running_jobs(name)
        current += [job for job in of_schedule if job.state == JobState.WAITING]

        def jobs(parameter: str, state: JobState, total: int) -> Listing:
            return self._listing(parameter, total, lambda *span: db.jobs_in(name, state, *span))

        return {
            "task": task,
            "current": [(job, self._run(name, job.run)) for job in current],
            "doubts": self._listing("doubts", status.doubts, lambda *span: db.doubts(name, *span)),
            "failed": jobs("failed", JobState.FAILED, status.failed_jobs),
            "waiting": jobs("page", JobState.WAITING, status.waiting_jobs),
            "schedules": self._listing(
                "schedules", status.stored_schedules, lambda *span: db.stored_schedules(name, *span)
            ),
            "latest": self._run(name, task.runs[0].number) if task.runs else None,
            "history": self._page_of("history", task.runs, _RUNS_ON_A_PAGE),
            "can_preview": can_preview(self._scheduler, name),
            "refresh": _refresh([task]),
        }

    def job(self, task: str, job_id: str) -> Facts | None:
        db = self._db
        if (row := db.job(job_id)) is None or row.task != task:
            return None
        job = self._snapshot.job(row)
        # Counting a million items at each refresh would hold up the run that is saving them.
        has_items = job.resumable and job.state != JobState.RUNNING

        def items(parameter: str, state: ItemState) -> Listing:
            total = browsing.count_items(db, job.id, state) if has_items else 0
            return self._listing(parameter, total, lambda *span: db.items(job.id, state, *span))

        [status] = self._snapshot.statuses(task)
        is_due = job.state == JobState.WAITING and job.due_at <= db.now
        starts = is_due and self._summary(status, 0).words.seconds_to_start == 0
        return {
            "job": job,
            "failed_items": items("page", ItemState.FAILED),
            "doubtful_items": items("doubts", ItemState.IN_DOUBT),
            "runs": list(map(self._snapshot.run, browsing.runs_of_job(db, job, KEPT_RUNS))),
            "refresh": _REFRESH_EVERY if starts or job.state == JobState.RUNNING else None,
        }

    def run(self, task: str, number: int) -> Facts | None:
        if (run := self._run(task, number)) is None:
            return None
        refresh = _REFRESH_EVERY if run.outcome == Outcome.RUNNING else None
        return {"run": run, "job": self._db.job(run.job), "refresh": refresh}

    def search(self, task: str | None, key: str) -> Facts:
        """Jobs and stored schedules whose key starts so. A job with no key goes by its id."""
        db, most = self._db, PAGE_SIZE + 1
        jobs: list[JobRow] = []
        schedules: list[ScheduleRow] = []
        views = db.views(task) if key else {}
        for name, view in views.items():
            jobs += browsing.jobs_by_prefix(db, name, key, most)
            if view.row.stored_schedules:
                schedules += browsing.schedules_by_prefix(db, name, key, most)
            for found in (jobs, schedules):
                found.sort(key=lambda row: row.key or "")
                del found[most:]
        if (job := db.job(key)) and job.key is None and task in (None, job.task):
            jobs.insert(0, job)
        return {
            "jobs": [self._snapshot.job(job) for job in jobs[:PAGE_SIZE]],
            "schedules": schedules[:PAGE_SIZE],
            "paused_tasks": {name for name in views if views[name].row.paused or db.site.paused},
            "is_cut_short": max(len(jobs), len(schedules)) > PAGE_SIZE,
        }

    def _run(self, task: str, number: int) -> RunRow | None:
        run = self._db.run(task, number)
        return run and self._snapshot.run(run)

    def _guarded_summary(self, status: TaskStatus) -> Summary:
        try:
            return self._summary(status, _PICTURED_RUNS)
        except (ValueError, LookupError) as error:  # one task's damage must not hide the others
            reason = f"its rows are damaged: {gist(error)}"
            status, row = replace(status, failing=True), TaskRow(status.name)
            words = TaskWords(status, row, reason, self._scheduler.enabled, self._db.now)
            return Summary(words, [], None, None)

    def _summary(self, status: TaskStatus, most_runs: int) -> Summary:
        db, name, scheduler = self._db, status.name, self._scheduler
        row, spec = db.task(name) or TaskRow(name), scheduler.dispatcher.site.spec(name)
        reason = self._reason(status, row) if status.failing else ""
        can_run = not status.running and spec.why_not_runnable() is None
        zone = spec.rule.zone if isinstance(spec.rule, Cron) else scheduler.timezone
        return Summary(
            TaskWords(status, row, reason, scheduler.enabled, db.now),
            browsing.finished_runs(db, name, most_runs),
            run_state(browsing.latest_run_without_key(db, name)) if can_run else None,
            Clock(zone, db.now) if str(zone) != str(scheduler.timezone) else None,
        )

    def _reason(self, status: TaskStatus, row: TaskRow) -> str:
        db = self._db
        jobs = [*db.jobs_in(row.name, JobState.FAILED, 1), *self._snapshot.running_jobs(row.name)]
        jobs += db.jobs_in(row.name, JobState.WAITING, 1) + db.jobs_with_key(row.name, None)
        find_run = browsing.latest_failure
        if row.slot_failed and row.last_outcome == Outcome.STOPPED:  # a shutdown cut it off
            find_run = browsing.latest_run_without_key
        run = find_run(db, row.name)
        reasons = [*(job.error for job in jobs), run and run.detail, status.progress]
        return summarise(next(filter(None, reasons), "that run is no longer in the history"))

    def _page_of(self, parameter: str, rows: Sequence[Any], size: int = PAGE_SIZE) -> Listing:
        return self._listing(parameter, len(rows), lambda most, skip: rows[skip:][:most], size)

    def _listing(
        self,
        parameter: str,
        total: int,
        read: Callable[[int, int], Sequence[Any]],
        size: int = PAGE_SIZE,
    ) -> Listing:
        """A page past the end, as after its last row was removed, is the last page."""
        pages = max(1, -(-total // size))
        page = min(max(number_in(self._query.get(parameter, "")), 1), pages)
        return Listing(
            parameter, read(size, (page - 1) * size) if total else [], total, page, pages
        )


def number_in(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 18 else 0


def _refresh(tasks: list[Summary]) -> int | None:
    """In how many seconds there will be news, if that is soon."""
    waits = [0 if task.words.status.running else task.words.seconds_to_start for task in tasks]
    soon = [wait for wait in waits if wait is not None and wait <= _SOON]
    return max(_REFRESH_EVERY, round(min(soon)) + 1) if soon else None
