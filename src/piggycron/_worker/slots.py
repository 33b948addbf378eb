"""Schedules make jobs.

Each rule that the site's code has declared for a task has a row, and a process heeds only the row
of its own rule. Taking a slot moves them all forward, so two versions of the code never undo each
other's plans, and never take the same slot.
"""

from __future__ import annotations

from contextlib import suppress

from .._model import transitions
from .._model.rows import JobRow, ScheduleRow, new_id
from .._model.schedules import Cron, Rule, read_rule
from .._model.states import JobState, ProblemKind, Wait
from .._store import Tables, browsing
from .queue import TaskQueue

_KEPT_RULES = 10
_SLOTS_AT_ONCE = 1000
_UNREADABLE_PAUSE = 3600


def plan(queue: TaskQueue) -> list[ScheduleRow]:
    """Store the declared rule if it is new. Gives all declared rows, with ours first."""
    if queue.spec.rule is None:
        return []
    declared = sorted(queue.db.schedules_with_key(queue.row.name, None), reverse=True)
    ours = transitions.declared_schedule(queue.row.name, queue.spec.rule, declared, queue.now)
    if ours not in declared:
        queue.db.insert(ours)
        if declared and ours.due_at > queue.now and owes_slot(queue, _in_use(queue, declared)):
            detail = "its schedule was changed while a slot was due, and the new one skips that"
            queue.report(ProblemKind.EXPIRED, None, detail, is_new=True)
        while len(declared) >= _KEPT_RULES:
            queue.db.delete(declared.pop())
    return [ours, *(other for other in declared if other != ours)]


def _in_use(queue: TaskQueue, declared: list[ScheduleRow]) -> ScheduleRow:
    """The rule that was last in use. After a rollback that is not the newest."""
    latest = browsing.latest_run_without_key(queue.db, queue.row.name)
    return next((row for row in declared if latest and _is_slot(row, latest.slot)), declared[0])


def owes_slot(queue: TaskQueue, schedule: ScheduleRow) -> bool:
    """After the clock has gone back, a slot that has come may have had its run already."""
    slot = transitions.owed_slot(schedule, queue.now)
    return slot is not None and not queue.db.has_run_for(schedule.task, schedule.key, slot)


def _is_slot(schedule: ScheduleRow, time: float) -> bool:
    with suppress(ValueError, IndexError):
        return isinstance(rule := read_rule(schedule.rule), Cron) and rule.is_slot(time)
    return False


def take_due_slots(queue: TaskQueue, by: float) -> None:
    declared, name = plan(queue), queue.row.name
    if declared and queue.spec.rule and transitions.due_at(declared[0], queue.now) <= by:
        _take(queue, declared, queue.spec.rule)
    if queue.row.stored_schedules:
        for schedule in queue.db.due_stored_schedules(name, by, _SLOTS_AT_ONCE):
            try:
                rule = read_rule(schedule.rule)
            except (ValueError, IndexError) as error:  # such as a zone that this host lacks
                _put_aside(queue, schedule, error)
            else:
                _take(queue, [schedule], rule)


def _take(queue: TaskQueue, schedules: list[ScheduleRow], rule: Rule) -> None:
    db, now, schedule = queue.db, queue.now, schedules[0]
    due = transitions.due_at(schedule, now)
    if due > now:  # the clock has returned
        db.update(schedule, schedule._replace(due_at=due))
        return
    earlier = db.jobs_with_key(schedule.task, schedule.key)
    if any(map(_holds_schedule, earlier)):
        return
    slot = transitions.slot_to_take(schedule, rule, queue.spec, now)
    for row in schedules:
        with suppress(ValueError, IndexError):
            db.update(row, transitions.plan(row, read_rule(row.rule).next(slot, now), now))
    if isinstance(rule, Cron) and db.has_run_for(schedule.task, schedule.key, slot):
        return  # the clock has gone back
    for job in earlier:
        if job.state == JobState.WAITING:  # a retry never delays the next slot
            queue.save_job(job, job._replace(state=JobState.FAILED))
        elif job.state != JobState.FAILED:
            queue.delete_job(job)
    queue.add_job(_job_of(schedule, slot, due))


def supersede_failures(queue: TaskQueue, job: JobRow) -> None:
    """A schedule's failed job stays until its next one starts."""
    if queue.row.failed_jobs:
        for earlier in queue.db.jobs_with_key(job.task, job.key):
            if earlier.state == JobState.FAILED:
                queue.delete_job(earlier)
                queue.row.slot_failed |= job.key is None


def _holds_schedule(job: JobRow) -> bool:
    return job.state == JobState.RUNNING or (
        job.state == JobState.WAITING and job.wait != Wait.RETRY
    )


def _job_of(schedule: ScheduleRow, slot: float, due: float) -> JobRow:
    facts = (schedule.task, schedule.key, schedule.kwargs, schedule.priority, slot, due)
    return JobRow(new_id(), *facts, is_slot=1)


def _put_aside(queue: TaskQueue, schedule: ScheduleRow, error: Exception) -> None:
    now, detail = queue.now, f"its schedule {schedule.rule!r:.200} cannot be read: {error}"
    queue.db.update(schedule, transitions.plan(schedule, now + _UNREADABLE_PAUSE, now))
    for job in queue.db.jobs_with_key(schedule.task, schedule.key):
        queue.delete_job(job)
    job = _job_of(schedule, schedule.due_at, schedule.due_at)
    queue.add_job(job._replace(state=JobState.FAILED, error=detail, ended_at=now))
    queue.report(ProblemKind.FAILED, schedule.key, detail, is_new=False)


def follow_clock(db: Tables) -> None:
    """While the clock is behind, what was planned by the later one comes within one interval.

    Nobody can tell which of the two is wrong, so the plans are kept for when it returns.
    """
    site, now = db.site, db.now
    if site.clock_peak is not None:
        db.restore_plans()
        if now >= site.clock_peak:
            db.update_site(clock_peak=None)
    if site.looked_at is None or now >= site.looked_at:
        return
    db.update_site(clock_peak=max(site.looked_at, site.clock_peak or 0))
    for schedule in db.schedules_planned_later():
        with suppress(ValueError, IndexError):
            due = read_rule(schedule.rule).rewind(schedule.due_at, now)
            db.update(schedule, schedule._replace(due_at=due))
    for job in db.slot_jobs_ended_later():
        wait = max(0.0, job.due_at - (job.ended_at or now))
        db.update(job, job._replace(due_at=now + wait, ended_at=now))
