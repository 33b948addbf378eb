"""Start runs and record their ends. The task's locks must be held."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from .._model import transitions, values
from .._model.durations import describe_duration
from .._model.rows import UNCOMMITTED, JobRow, RunRow
from .._model.schedules import read_rule
from .._model.states import FAILURES, ItemState, JobState, Outcome, ProblemKind, Wait
from .._model.text import storable
from .._model.transitions import INTERRUPTED, Ending
from .queue import LONGEST_DETAIL, TaskQueue
from .rates import Limiter
from .slots import supersede_failures, take_due_slots
from .terms import Terms

_EXPIRIES_AT_ONCE = 200
_PROBLEMS = {
    Outcome.FAILED: ProblemKind.FAILED,
    Outcome.TIMEOUT: ProblemKind.FAILED,
    Outcome.INTERRUPTED: ProblemKind.INTERRUPTED,
    Outcome.EXPIRED: ProblemKind.EXPIRED,
}


class Claim(NamedTuple):
    job: JobRow
    run: RunRow
    last_success: float | None
    rate_start: int | None


def job_limiter(queue: TaskQueue) -> Limiter | None:
    return Limiter(queue.row.name, "jobs", queue.spec.rate) if queue.spec.rate else None


def claim(queue: TaskQueue, terms: Terms, locks: list[int]) -> list[Claim]:
    """Start a run under each of these locks, as far as jobs are due."""
    claims: list[Claim] = []
    limiter = job_limiter(queue)
    if not (queue.paused or terms.by_hand):
        take_due_slots(queue, min(terms.slots_by, queue.now))
    while len(claims) < len(locks) and len(queue.finished) < _EXPIRIES_AT_ONCE:
        jobs = _next_jobs(queue, terms, len(locks) - len(claims))
        for job in jobs:
            forced, lock = job.id == queue.row.forced_job, locks[len(claims)]
            if transitions.has_expired(job, queue.spec, queue.now) and not forced:
                _expire(queue, job, _new_run(queue, job, lock, terms.trigger))
            elif limiter and limiter.opens_at(queue.db):
                jobs = []
                break
            else:
                run = _new_run(queue, job, lock, "manual" if forced else terms.trigger)
                claims.append(_start(queue, job, run, limiter))
        if not jobs:
            break
    return claims


def note_rate(queue: TaskQueue) -> None:
    if limiter := job_limiter(queue):
        queue.row.rate_until = limiter.opens_at(queue.db) or min(queue.row.rate_until, queue.now)


def _next_jobs(queue: TaskQueue, terms: Terms, count: int) -> list[JobRow]:
    db, row = queue.db, queue.row
    if row.forced_job is not None:
        job = db.job(row.forced_job)
        if job is not None and job.state == JobState.WAITING:
            return [job]
        if job is None or job.state != JobState.RUNNING:
            row.forced_job = None
    if queue.paused or terms.by_hand:
        return []
    first_of_each_key: dict[str | None, JobRow] = {}
    for job in db.due_jobs(row.name, min(terms.jobs_by, queue.now), count):
        first_of_each_key.setdefault(job.key, job)
    return list(first_of_each_key.values())


def _new_run(queue: TaskQueue, job: JobRow, lock: int, trigger: str) -> RunRow:
    queue.row.runs += 1
    arguments = ""
    with suppress(ValueError, LookupError, TypeError):  # then the run fails, and says why
        if job.kwargs != "{}" and not queue.db.short_of_room:
            arguments = storable(values.preview(job.kwargs), 400)
    facts = (job.id, job.key, arguments, lock, job.slot, job.failures + 1, trigger, queue.now)
    return RunRow(job.task, queue.row.runs, *facts)


def _start(queue: TaskQueue, job: JobRow, run: RunRow, limiter: Limiter | None) -> Claim:
    db, row, now = queue.db, queue.row, queue.now
    last_success = row.success_begun_at
    if job.is_slot and job.begun_at is None:
        supersede_failures(queue, job)
    if job.is_slot and (schedule := queue.schedule_of(job)):
        last_success = last_success if job.key is None else schedule.success_begun_at
        if job.wait not in (Wait.RETRY, Wait.MANUAL_RETRY):
            with suppress(ValueError, IndexError):
                rule = read_rule(schedule.rule)
                db.update(schedule, transitions.after_late_start(schedule, rule, now))
    if job.resumable and job.wait in (Wait.RETRY, Wait.MANUAL_RETRY):
        db.delete_items_in(job.id, ItemState.FAILED)  # so that this attempt takes them
    queue.save_job(job, started := transitions.start(job, run.number, now))
    db.insert(run)
    row.last_started = now
    return Claim(started, run, last_success, limiter.start(db) if limiter else None)


def _expire(queue: TaskQueue, job: JobRow, run: RunRow) -> None:
    late = describe_duration(queue.now - job.slot, parts=2)
    queue.db.insert(run)
    settle(
        queue, job, run, Ending(Outcome.EXPIRED, f"skipped: it could not start until {late} late")
    )


def recover(queue: TaskQueue, lock: int, ending: Ending = INTERRUPTED) -> None:
    """Settle what is recorded as running under a lock that no run holds."""
    for run in queue.db.unfinished_runs(queue.row.name):
        if run.lock == lock and (job := queue.db.job(run.job)):
            settle(queue, job, run, ending)


def settle(queue: TaskQueue, job: JobRow, run: RunRow, ending: Ending) -> None:
    """Record how a run ended, and what becomes of its job."""
    if job.resumable:
        ending = _note_doubt(queue, job, ending)
    if queue.db.short_of_room:
        ending = ending._replace(detail=storable(ending.detail, 300), log=None, result=None)
    if ending.detail:
        ending = ending._replace(detail=storable(ending.detail, LONGEST_DETAIL))
    record(queue, run, ending)
    schedule = queue.schedule_of(job)
    next_slot = transitions.due_at(schedule, queue.now) if schedule else None
    settled = transitions.settle(job, run, ending, queue.spec, queue.now, next_slot)
    _summarise(queue, settled, run, ending)
    if ending.outcome == Outcome.DEFERRED and transitions.is_stalled(settled):
        queue.report(ProblemKind.OVERDUE, job.key, settled.error or "", is_new=False)
    if schedule and job.key is not None and ending.outcome == Outcome.OK:
        queue.db.update(schedule, schedule._replace(success_begun_at=job.begun_at))
    # A recurring job with no progress to take up leaves nothing that its next slot will not do.
    if settled.state == JobState.FAILED and job.key is None and schedule and not job.resumable:
        queue.delete_job(job)
        queue.row.slot_failed = 1
    else:
        queue.save_job(job, settled)


def record(queue: TaskQueue, run: RunRow, ending: Ending) -> None:
    row, outcome = queue.row, ending.outcome
    ended = run._replace(
        outcome=outcome, duration=ending.duration, detail=ending.detail, log=ending.log or run.log
    )
    queue.db.update(run, ended)
    queue.finished.append(ended)
    if kind := _PROBLEMS.get(Outcome.INTERRUPTED if ending.is_final else outcome):
        repeats = FAILURES if kind == ProblemKind.FAILED else (outcome,)
        is_new = row.last_outcome not in repeats
        queue.report(kind, run.key, ending.detail, is_new=is_new, error=ending.error)
    if ending.doubt:
        queue.report(ProblemKind.IN_DOUBT, run.key, ending.doubt, is_new=True)
    row.last_outcome, row.last_ended = outcome, queue.now
    if outcome == Outcome.OK:
        row.last_success = max(run.started_at, min(row.last_success or 0, queue.now))


def _summarise(queue: TaskQueue, job: JobRow, run: RunRow, ending: Ending) -> None:
    row, resumes = queue.row, (job.state, job.wait) == (JobState.WAITING, Wait.RESUME)
    if ending.outcome == Outcome.DEFERRED or not (ending.began and resumes):
        queue.unforce(job)
    if ending.outcome == Outcome.OK:
        row.success_begun_at = job.begun_at
    if job.key is None and (ending.outcome == Outcome.OK or job.state == JobState.FAILED):
        row.slot_failed = 0


def _note_doubt(queue: TaskQueue, job: JobRow, ending: Ending) -> Ending:
    items = queue.db.items(job.id, ItemState.STARTED)
    if not items:
        return ending
    for item in items:
        queue.db.save_item(item._replace(state=ItemState.IN_DOUBT))
    names = ", ".join(repr(item.value) for item in items if item.name != UNCOMMITTED)
    doubts = [f"{names} may or may not have been done, and is skipped"] if names else []
    doubts += [item.value or "" for item in items if item.name == UNCOMMITTED]
    doubt = "; ".join(doubts)
    queue.report(ProblemKind.IN_DOUBT, job.key, doubt, is_new=True)
    gist, newline, rest = ending.detail.partition("\n")
    return ending._replace(detail=f"{gist}; in doubt: {doubt}{newline}{rest}")
