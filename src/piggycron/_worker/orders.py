"""What a site's code and its owner can ask for: schedule, cancel, retry, run now, pause."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .._model import transitions
from .._model.calls import is_default_call
from .._model.rows import JobRow, ScheduleRow, new_id, new_ids
from .._model.schedules import Rule
from .._model.states import JobState, Wait
from .queue import TaskQueue
from .slots import owes_slot

if TYPE_CHECKING:
    from .._model.requests import JobRequest

_OPEN = (JobState.WAITING, JobState.RUNNING, JobState.FAILED)


def schedule(queue: TaskQueue, requests: list[JobRequest]) -> tuple[list[str], float]:
    """Store jobs and schedules. Gives their keys, and the seconds until the first is due."""
    name, now, ids = queue.row.name, queue.now, new_ids(len(requests))
    named = {request.key: request for request in requests if request.key is not None}
    schedules = _make_way(queue, named) if named else {}
    jobs: list[tuple[object, ...]] = []
    new_schedules: list[ScheduleRow] = []
    first = math.inf
    for row_id, request in zip(ids, requests, strict=True):
        key, kwargs, priority, at, delay, rule = request
        if key is not None and named[key] is not request:  # a later one has the same key
            continue
        if rule is None:
            due = now + delay if at is None else at
            jobs.append((row_id, name, key or row_id, kwargs, priority, due, due))
        elif key in schedules:
            due = _change_schedule(queue, schedules[key], request, rule)
        else:
            due = rule.first(now)
            new_schedules.append(
                ScheduleRow(row_id, name, key, rule.text, due, due, now, kwargs, priority)
            )
        if due < first:
            first = due
    queue.add_one_off_jobs(jobs)
    queue.db.insert_many(ScheduleRow, new_schedules)
    queue.row.stored_schedules += len(new_schedules)
    keys = [request.key or row_id for row_id, request in zip(ids, requests, strict=True)]
    return keys, first - now


def _make_way(queue: TaskQueue, named: dict[str, JobRequest]) -> dict[str | None, ScheduleRow]:
    """Free these keys, and give the schedules that are only to be changed."""
    db, name, keys = queue.db, queue.row.name, list(named)
    for job in list(db.jobs_with_keys(name, keys)):
        # A slot's job outlives a change of its schedule.
        if job.is_slot and named[job.key or ""].rule:
            continue
        if job.state == JobState.RUNNING:
            queue.save_job(job, job._replace(replaced=1))
        else:
            queue.delete_job(job)
    kept = {}
    for row in list(db.schedules_with_keys(name, keys)) if queue.row.stored_schedules else ():
        if named[row.key or ""].rule:
            kept[row.key] = row
        else:
            _delete_schedule(queue, row)
    return kept


def _change_schedule(queue: TaskQueue, old: ScheduleRow, request: JobRequest, rule: Rule) -> float:
    if old.rule == rule.text or owes_slot(queue, old):
        row = old._replace(rule=rule.text)
    else:
        row = transitions.change_rule(old, rule, queue.now)
    # The id tells when its key was last scheduled.
    row = row._replace(id=new_id(), kwargs=request.kwargs, priority=request.priority)
    queue.db.update(old, row)
    return row.due_at


def _delete_schedule(queue: TaskQueue, row: ScheduleRow) -> None:
    queue.db.delete(row)
    queue.row.stored_schedules -= 1


def cancel(queue: TaskQueue, key: str) -> bool:
    """Remove the key's schedule and end its jobs. Says whether there was anything."""
    schedules = queue.db.schedules_with_key(queue.row.name, key)
    jobs = [job for job in queue.db.jobs_known_as(queue.row.name, key) if job.state in _OPEN]
    for row in schedules:
        _delete_schedule(queue, row)
    # Asking twice finds nothing the second time.
    jobs = [job for job in jobs if not job.cancel_asked]
    for job in jobs:
        cancel_job(queue, job)
    return bool(schedules or jobs)


def cancel_job(queue: TaskQueue, job: JobRow) -> None:
    if job.state == JobState.RUNNING:
        queue.save_job(job, job._replace(cancel_asked=1))
    else:
        queue.save_job(job, job._replace(state=JobState.CANCELLED, ended_at=queue.now))


def retry(queue: TaskQueue, key: str) -> bool:
    jobs = queue.db.jobs_known_as(queue.row.name, key)
    failed = [job for job in jobs if job.state == JobState.FAILED]
    for job in failed:
        retry_job(queue, job)
    return bool(failed)


def retry_job(queue: TaskQueue, job: JobRow) -> None:
    queue.save_job(job, transitions.retry_by_hand(job, queue.now))


def job_to_take_up(queue: TaskQueue) -> JobRow | None:
    """The job that "run now" goes on with, in place of a fresh one."""
    jobs = queue.db.jobs_with_key(queue.row.name, None)
    under_way = [job for job in jobs if job.state != JobState.FAILED]
    half_done = queue.db.half_done_jobs(queue.row.name)
    alike = (job for job in half_done if is_default_call(queue.spec, job.kwargs))
    return next(iter(under_way or jobs or alike), None)


def run_now(queue: TaskQueue) -> None:
    """Have the task run next, even if it is paused. Its schedule does not move.

    A job that is half done is taken up, since a fresh one would repeat its finished items.
    """
    job, now = job_to_take_up(queue), queue.now
    if job is None:
        queue.add_job(job := JobRow(new_id(), queue.row.name, None, "{}", 0, now, now))
    elif job.state == JobState.FAILED:
        retry_job(queue, job)
    elif job.state == JobState.WAITING:
        wait = Wait.MANUAL_RETRY if job.wait == Wait.RETRY else job.wait
        queue.save_job(job, job._replace(due_at=min(job.due_at, now), wait=wait))
    queue.row.forced_job = job.id


def pause(queue: TaskQueue) -> None:
    queue.row.paused, queue.row.forced_job = 1, None


def resume(queue: TaskQueue) -> None:
    if queue.row.paused:
        queue.row.paused, queue.row.resumed_at = 0, queue.now


def dismiss_doubts(queue: TaskQueue, through: str | None = None) -> int:
    """Take the task's work in doubt as dealt with: all of it, or up to the problem of that id."""
    doubts = queue.db.doubts(queue.row.name, queue.row.doubts)
    doubts = [doubt for doubt in doubts if through is None or doubt.id <= through]
    for doubt in doubts:
        queue.db.update(doubt, doubt._replace(needs_person=0))
    queue.row.doubts -= len(doubts)
    return len(doubts)
