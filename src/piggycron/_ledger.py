"""Every change to a task's stored state. A ledger lives for one write transaction."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ._durations import describe_duration
from ._records import FAILURES, Problem, ProblemKind, summarise
from ._schedules import Every
from ._spec import Spec
from ._store import Session
from ._store.rows import RECURRING, JobRow, RunRow, TaskRow
from ._store.session import new_id
from ._text import printable, storable

log = logging.getLogger("piggycron")

BY_HAND = "run-now"
"""The key of the job that "run now" makes."""

_OVERDUE_AFTER = 15 * 60
_STUCK_WITHOUT_TIMEOUT = 3600
_LONGEST_BACK_OFF = 6 * 3600
_QUIET_PERIOD = 6 * 3600
_ALERTS_PER_PERIOD = 3
_LONGEST_DETAIL = 8000


class Ending(NamedTuple):
    outcome: str
    detail: str
    duration: float | None = None
    began: bool = True


def is_stuck(spec: Spec, row: TaskRow, now: float) -> bool:
    if row.running_job is None or row.started_at is None:
        return False
    if spec.timeout is not None:
        return now - row.started_at > spec.timeout
    return now - (row.progressed_at or row.started_at) > _STUCK_WITHOUT_TIMEOUT


def is_overdue(spec: Spec, row: TaskRow, due_at: float | None, now: float) -> bool:
    if row.running_job is not None or due_at is None:
        return False
    # On a quiet site an interval task is always somewhat late; missing a whole beat is news.
    beat = spec.schedule.seconds if isinstance(spec.schedule, Every) else 0
    return now - max(due_at, row.idle_since) > max(_OVERDUE_AFTER, beat)


def needs_plan(spec: Spec, row: TaskRow, now: float) -> bool:
    if spec.schedule is None:
        return row.schedule != "" or not row.planned_at
    return row.schedule != spec.schedule.signature or row.planned_at > now + 1


class Books:
    """Opens ledgers, and keeps what they recorded once that is committed."""

    def __init__(self, db: Session) -> None:
        self.db = db
        self.runs: list[RunRow] = []
        self.alerts: list[Problem] = []

    @contextmanager
    def open(self, *specs: Spec, room: bool = True) -> Iterator[list[Ledger]]:
        with self.db.transaction(write=True):
            ledgers = [Ledger(self.db, spec, room) for spec in specs]
            yield ledgers
            for ledger in ledgers:
                self.db.save_task(ledger.row)
        for ledger in ledgers:
            self.runs += ledger.runs
            self.alerts += ledger.alerts
            ledger.log()


class Ledger:
    def __init__(self, db: Session, spec: Spec, room: bool = True) -> None:
        self.db = db
        self.spec = spec
        self.row = db.task(spec.name)
        self.now = db.now()
        self.runs: list[RunRow] = []
        self.alerts: list[Problem] = []
        self._problems: list[Problem] = []
        self._room = room

    @property
    def paused(self) -> bool:
        return bool(self.row.paused or self.db.site.paused)

    def plan(self) -> None:
        """Bring the recurring job in line with the declared schedule, and with the clock."""
        row, schedule, now = self.row, self.spec.schedule, self.now
        if row.running_job is not None or not needs_plan(self.spec, row, now):
            return
        job = self.db.job(row.name, RECURRING)
        if schedule is None:
            row.planned_at = now
            if job is not None:
                self._drop(job)
        elif job is None or job.due_at is None:
            due = schedule.first(now)
            self.db.add_job(JobRow(row.name, RECURRING, new_id(), due, due))
            row.planned_at = now
        elif job.begun_at is not None:  # half done: it keeps its slot and the length of its wait
            if row.planned_at > now:
                due = now + max(0, job.due_at - row.planned_at)
                self.db.save_job(job._replace(slot=min(job.slot, now), due_at=due, begun_at=now))
                row.planned_at = now
        else:
            due = job.due_at
            if row.planned_at > now:
                due, row.planned_at = schedule.rewind(due, row.planned_at, now), now
            if row.schedule != schedule.signature:
                due = schedule.adopt(due, row.planned_at, now)
                row.planned_at = row.planned_at if isinstance(schedule, Every) else now
            self.db.save_job(job._replace(slot=due, due_at=due))
        row.schedule = schedule.signature if schedule else ""
        row.idle_since = min(row.idle_since, now)

    def request_run(self) -> None:
        """Have the task run next, even if it is paused. Its schedule does not move."""
        recurring = self.db.job(self.row.name, RECURRING)
        # A half-done job is taken up again, since a fresh one would repeat its finished items.
        begun = recurring and (recurring.begun_at or recurring.id == self.row.running_job)
        job = recurring if begun else self.db.job(self.row.name, BY_HAND)
        if job is None:
            job = JobRow(self.row.name, BY_HAND, new_id(), self.now, self.now)
            self.db.add_job(job)
        else:
            self.db.save_job(job._replace(due_at=self.now))
        self.row.forced_key = job.job_key

    def claim(self, cutoff: float, trigger: str) -> JobRow | None:
        """Start a run of the next job that was due by `cutoff`. The task's lock must be held."""
        row, spec = self.row, self.spec
        job = None if row.forced_key is None else self.db.job(row.name, row.forced_key)
        if forced := job is not None:
            trigger = "manual"
        else:
            row.forced_key = None
            job = None if self.paused else self.db.due_job(row.name, min(cutoff, self.now))
        if job is None:
            return None
        if job.job_key == RECURRING and job.begun_at is None and spec.schedule is not None:
            latest = spec.schedule.latest(job.slot, self.now)
            if spec.expires or not isinstance(spec.schedule, Every):
                job = job._replace(slot=latest)
        key = job.former_key or job.job_key
        if job.begun_at is None or key != row.job_key:
            row.progress = None
        row.runs += 1
        row.job_key, row.due_at, row.attempt = key, job.slot, job.failures + 1
        row.run_trigger, row.progressed_at, row.flagged = trigger, None, None
        resuming = job.begun_at is not None and not job.failures  # it did start in time
        late = self.now - job.slot
        if spec.expires and late > spec.expires and not (forced or resuming):
            detail = f"skipped: it could not start until {describe_duration(late, parts=2)} late"
            self._record(Ending("expired", detail), self.now)
            self._close(job, started=job.slot)
            return None
        row.running_job, row.started_at = job.id, self.now
        return job

    def recover(self) -> None:
        """Settle a run that is marked as running although we hold its lock."""
        if self.row.running_job is None:
            return
        if self.row.flagged == "killed":
            detail = "killed: it ran past its timeout and reached no checkpoint"
            self.settle(Ending("timeout", detail))
        else:
            detail = "its process was killed, or it lost the store, before it could finish"
            self.settle(Ending("interrupted", detail))

    def settle(self, ending: Ending) -> None:
        """Record how the current run ended, and decide what becomes of its job."""
        row, job_id, started = self.row, self.row.running_job, self.row.started_at
        assert job_id is not None and started is not None
        job = self.db.job(row.name, row.job_key)
        if job is None or job.id != job_id:  # replaced while it ran, or cancelled
            job = self.db.job(row.name, job_id)
        if ending.outcome != "ok":
            ending = self._note_doubt(job_id, ending)
        self._record(ending, started)
        row.running_job = row.flagged = None
        if ending.outcome == "ok":
            row.last_success = (job and job.begun_at) or started
        if job is None:
            self.db.delete_marks(job_id)
            row.progress = None
            return
        if not ending.began:
            self._unforce(job)
            self._postpone(job, self.now + self.spec.retry_delay)
            return
        job = job._replace(slot=row.due_at, begun_at=job.begun_at or started)
        if ending.outcome == "stopped" or (ending.outcome == "interrupted" and row.progressed_at):
            self._postpone(job, min(job.due_at or self.now, self.now))
        elif ending.outcome in FAILURES and job.former_key is None:
            self._fail(job, ending, started)
        else:
            self._close(job, started)

    def _fail(self, job: JobRow, ending: Ending, started: float) -> None:
        spec, error = self.spec, storable(summarise(ending.detail), 300)
        job = job._replace(failures=job.failures + 1, error=error)
        self.db.delete_marks(job.id, "failed")  # so that a retry takes those items
        self._unforce(job)
        if job.failures <= spec.retries:
            delay = spec.retry_delay * 2 ** min(job.failures - 1, 40)
            self._postpone(job, self.now + min(delay, max(spec.retry_delay, _LONGEST_BACK_OFF)))
        elif job.job_key == RECURRING or (job.job_key == BY_HAND and spec.schedule):
            self._close(job, started)
        else:
            self.db.save_job(job._replace(due_at=None))

    def _postpone(self, job: JobRow, due_at: float) -> None:
        self.db.save_job(job._replace(due_at=due_at))
        if job.job_key == RECURRING:
            self.row.planned_at = self.now

    def _close(self, job: JobRow, started: float) -> None:
        """End a job. A recurring one is followed by the job for its next slot."""
        row, schedule = self.row, self.spec.schedule
        self._unforce(job)
        row.progress = None
        if job.job_key != RECURRING or schedule is None:
            self._drop(job)
            return
        self.db.delete_marks(job.id)
        # Calendar slots that came while the job was under way still get their one run.
        since = started if isinstance(schedule, Every) else job.begun_at or started
        due = schedule.next(job.slot, since)
        self.db.save_job(JobRow(row.name, RECURRING, new_id(), due, due))
        row.schedule, row.planned_at = schedule.signature, started

    def _drop(self, job: JobRow) -> None:
        self.db.delete_job(job)
        if job.id != self.row.running_job:  # a run still needs its marks, and drops them itself
            self.db.delete_marks(job.id)

    def _unforce(self, job: JobRow) -> None:
        if self.row.forced_key == job.job_key:
            self.row.forced_key = None

    def make_way(self, key: str) -> bool:
        """Free a key for a new job. One that is under way moves aside, and still finishes."""
        job = self.remove(key)
        if job is not None and job.id == self.row.running_job:
            self.db.add_job(job._replace(job_key=job.id, former_key=key))
        return job is not None

    def remove(self, key: str) -> JobRow | None:
        job = self.db.job(self.row.name, key)
        if job is not None:
            self._drop(job)
            self._unforce(job)
            if key == self.row.job_key:
                self.row.progress = None
        return job

    def _note_doubt(self, job_id: str, ending: Ending) -> Ending:
        marks = self.db.marks(job_id, "started")
        if not marks:
            return ending
        self.db.change_marks(job_id, (mark._replace(state="in doubt") for mark in marks))
        items = ", ".join(repr(mark.value) for mark in marks)
        doubt = f"{items} may or may not have been done, and is skipped"
        self._report("in_doubt", doubt)
        gist, newline, rest = ending.detail.partition("\n")
        return ending._replace(detail=f"{gist}; in doubt: {doubt}{newline}{rest}")

    def _record(self, ending: Ending, started: float) -> None:
        row, outcome = self.row, ending.outcome
        detail = storable(ending.detail, _LONGEST_DETAIL)
        run = RunRow(
            *(row.name, row.runs, row.job_key, row.due_at, row.attempt, row.run_trigger),
            *(started, ending.duration, outcome, detail),
        )
        self.runs.append(run)
        if self._room:  # on a full disk the schedule goes on, and the log has the run
            self.db.add_run(run)
        if outcome in ("failed", "timeout"):
            self._report("failed", detail, is_new=row.last_outcome not in FAILURES)
        elif outcome == "interrupted":
            self._report("interrupted", detail, is_new=row.last_outcome != outcome)
        elif outcome == "expired":
            self._report("expired", detail, is_new=row.last_outcome != outcome)
        row.last_outcome = outcome
        if outcome != "stopped" or row.progressed_at:  # one that gets nowhere becomes overdue
            row.idle_since = self.now

    def flag(self, due_at: float | None) -> None:
        """Report that the task is stuck or overdue, unless that has been done."""
        row = self.row
        if row.flagged is not None:
            return
        if is_stuck(self.spec, row, self.now):
            row.flagged = "stuck"
            age = describe_duration(self.now - (row.started_at or 0), parts=2)
            self._report("stuck", f"still running after {age}")
        elif due_at and not self.paused and is_overdue(self.spec, row, due_at, self.now):
            row.flagged = "overdue"
            age = describe_duration(self.now - due_at, parts=2)
            cause = "nothing woke the site, its lock was held, or it stops with no progress saved"
            self._report("overdue", f"due {age} ago; {cause}", is_new=False)

    def _report(self, kind: ProblemKind, detail: str, *, is_new: bool = True) -> None:
        """Every problem is logged. The hook hears of a lasting or flapping one only so often."""
        key = None if kind == "overdue" else self.row.job_key or None
        problem = Problem(self.row.name, kind, key, detail)
        self._problems.append(problem)
        alerts = json.loads(self.row.alerts)
        since, count = alerts.get(kind, (0, 0))
        if abs(self.now - since) >= _QUIET_PERIOD:
            since, count = round(self.now), 0
        # An item in doubt needs a person, so none is held back.
        if kind == "in_doubt" or count == 0 or (is_new and count < _ALERTS_PER_PERIOD):
            self.row.alerts = json.dumps({**alerts, kind: (since, count + 1)})
            self.alerts.append(problem)

    def log(self) -> None:
        if log.isEnabledFor(logging.INFO):
            for run in self.runs:
                log.info("task %r %s: %s", run.task, run.outcome, summarise(run.detail))
        for problem in self._problems:
            # Indented, so that no text from a task can pass for a log entry.
            rest = "".join(f"\n  {printable(line)}" for line in problem.detail.split("\n")[1:])
            level = logging.WARNING if problem.kind in ("overdue", "expired") else logging.ERROR
            log.log(level, "%s%s", problem, rest)
