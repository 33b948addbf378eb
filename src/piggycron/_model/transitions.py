"""Every change of a job's or a schedule's state, as a function of what happened and the time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .durations import describe_duration
from .rows import JobRow, RunRow, ScheduleRow, new_id
from .schedules import Cron, Every, Rule
from .spec import TaskSpec
from .states import JobState, Outcome, Wait

MOST_IDLE_KILLS = 3
_LONGEST_BACK_OFF = 6 * 3600
_LONGEST_DEFERRING = 24 * 3600


class Ending(NamedTuple):
    """How a run ended."""

    outcome: Outcome
    detail: str
    duration: float | None = None
    result: str | None = None
    error: BaseException | None = None
    progress: str | None = None
    log: str | None = None
    wait: Wait = Wait.RESUME
    delay: float = 0.0
    until: float | None = None
    """For a run that is deferred: what its job waits for, and for how long or until when."""
    is_final: bool = False
    """For a run that is stopped: whether its job must not start again by itself."""
    began: bool = True
    """False if the function was never called, so that its job is not to blame."""
    doubt: str | None = None
    """Why work that the function finished may be lost."""


INTERRUPTED = Ending(
    Outcome.INTERRUPTED, "its process was killed, or it lost the store, before it could finish"
)


def start(job: JobRow, number: int, now: float) -> JobRow:
    begun_at = now if job.begun_at is None else job.begun_at
    error = job.error if job.failures else None  # its process could not start, and now it has
    if job.wait == Wait.DEFERRAL:  # a pause or a quiet site is not the job's want of progress
        job = job._replace(progressed_at=_last_progress(job, now) + max(0, now - job.due_at))
    elif job.wait == Wait.MANUAL_RETRY:
        job = job._replace(progressed_at=now)
    return job._replace(
        state=JobState.RUNNING, run=number, begun_at=begun_at, started_at=now, error=error
    )


def _last_progress(job: JobRow, now: float) -> float:
    return job.progressed_at or job.begun_at or now


def has_expired(job: JobRow, spec: TaskSpec, now: float) -> bool:
    """A job that started in time may finish, however long it takes."""
    is_late = spec.expires is not None and now - job.slot > spec.expires
    return is_late and job.wait in (Wait.START, Wait.RETRY)


def settle(
    job: JobRow, run: RunRow, ending: Ending, spec: TaskSpec, now: float, next_slot: float | None
) -> JobRow:
    """What a job becomes when its run ends. `next_slot` is that of the schedule it belongs to."""
    outcome = ending.outcome
    if outcome == Outcome.OK:
        return job._replace(
            state=JobState.DONE,
            ended_at=now,
            progress=ending.progress,
            result=ending.result,
            error=None,
            error_type=None,
        )
    got_somewhere = run.progressed_at or outcome == Outcome.DEFERRED
    job = job._replace(
        ended_at=now,
        progress=ending.progress or run.progress or job.progress,
        progressed_at=run.progressed_at or job.progressed_at,
        idle_kills=0 if got_somewhere else job.idle_kills + (outcome == Outcome.INTERRUPTED),
    )
    if job.cancel_asked or outcome == Outcome.CANCELLED:
        return job._replace(state=JobState.CANCELLED)
    if outcome == Outcome.EXPIRED:
        if job.failures and not job.replaced:
            return job._replace(state=JobState.FAILED)
        return job._replace(state=JobState.CANCELLED, error=ending.detail)
    if not ending.began:
        return _wait(job._replace(error=ending.detail), job.wait, now + spec.retry_delay)
    if outcome == Outcome.DEFERRED:
        job = job._replace(error=job.error or _why_stalled(job, ending, now))
        return _wait(job, ending.wait, ending.until or now + ending.delay)
    if (outcome == Outcome.STOPPED and not ending.is_final) or (
        outcome == Outcome.INTERRUPTED and job.resumable and job.idle_kills < MOST_IDLE_KILLS
    ):
        return _wait(job, Wait.RESUME, min(job.due_at, now))  # it keeps its place in the queue
    return _fail(job, ending, spec, now, next_slot)


def _why_stalled(job: JobRow, ending: Ending, now: float) -> str | None:
    """Waiting is healthy, unless the job did not ask to, or keeps asking and gets nowhere."""
    if ending.wait == Wait.RESUME:
        return ending.detail
    idle = now - _last_progress(job, now)
    if job.wait == ending.wait == Wait.DEFERRAL and idle > _LONGEST_DEFERRING:
        return f"it keeps deferring, and has got nowhere for {describe_duration(idle, parts=2)}"
    return None


def is_stalled(job: JobRow) -> bool:
    """For a job that was deferred: only `_why_stalled` gives it an error with no failure."""
    return job.state == JobState.WAITING and job.error is not None and not job.failures


def _wait(job: JobRow, wait: Wait, due_at: float) -> JobRow:
    return job._replace(state=JobState.WAITING, wait=wait, due_at=due_at)


def _fail(
    job: JobRow, ending: Ending, spec: TaskSpec, now: float, next_slot: float | None
) -> JobRow:
    kind = type(ending.error)
    error_type = None if ending.error is None else f"{kind.__module__}.{kind.__qualname__}"
    job = job._replace(failures=job.failures + 1, error=ending.detail, error_type=error_type)
    if job.replaced:
        return job._replace(state=JobState.CANCELLED)
    delay = spec.retry_delay * 2 ** min(job.failures - 1, 40)
    retry_at = now + min(delay, max(spec.retry_delay, _LONGEST_BACK_OFF))
    comes_first = next_slot is None or retry_at < next_slot
    if job.failures <= spec.retries and spec.may_retry(ending.error) and comes_first:
        return _wait(job, Wait.RETRY, retry_at)
    return job._replace(state=JobState.FAILED)


def retry_by_hand(job: JobRow, now: float) -> JobRow:
    slot = job.slot if job.is_slot else now
    job = job._replace(slot=slot, failures=0, idle_kills=0, error=None, error_type=None)
    return _wait(job, Wait.MANUAL_RETRY, now)


def plan(schedule: ScheduleRow, next_slot: float, planned_at: float) -> ScheduleRow:
    return schedule._replace(next_slot=next_slot, due_at=next_slot, planned_at=planned_at)


def change_rule(schedule: ScheduleRow, rule: Rule, now: float) -> ScheduleRow:
    """An interval counts from the last slot taken. A cron time waits for its own slot."""
    planned_at = min(schedule.planned_at, now)
    next_slot = rule.adopt(due_at(schedule, now), planned_at, now)
    return plan(schedule, next_slot, planned_at)._replace(rule=rule.text)


def owed_slot(schedule: ScheduleRow, now: float) -> float | None:
    """One that has come and has not been taken. An interval's first is only its start."""
    due = due_at(schedule, now)
    return due if schedule.planned_at < due <= now else None


def declared_schedule(
    task: str, rule: Rule, declared: Sequence[ScheduleRow], now: float
) -> ScheduleRow:
    """The stored row of this rule, or else the row that it would get."""
    for schedule in declared:
        if schedule.rule == rule.text:
            return schedule
    if declared:
        return change_rule(max(declared), rule, now)._replace(id=new_id())
    first = rule.first(now)
    return ScheduleRow(new_id(), task, None, rule.text, first, first, now)


def due_at(schedule: ScheduleRow, now: float) -> float:
    """Once a clock that went back has returned, the plan holds again."""
    return schedule.next_slot if now >= schedule.planned_at else schedule.due_at


def slot_to_take(schedule: ScheduleRow, rule: Rule, spec: TaskSpec, now: float) -> float:
    """Missed slots become one. An interval keeps the first of them, unless that would expire."""
    due = due_at(schedule, now)
    return rule.latest(due, now) if spec.expires or isinstance(rule, Cron) else due


def after_late_start(schedule: ScheduleRow, rule: Rule, now: float) -> ScheduleRow:
    """A job that starts or resumes when the next interval is up is not followed at once."""
    if isinstance(rule, Every) and due_at(schedule, now) <= now:
        return plan(schedule, rule.next(now - rule.seconds, now), now)
    return schedule
