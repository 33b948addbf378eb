"""What the store holds: a class for each table, with its columns. Times are Unix times."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from .states import ItemState, JobState, Outcome, ProblemKind, Wait

_latest_id = 0


def new_ids(count: int) -> list[str]:
    """Unique, and rising, so that jobs which are due together run in the order they came."""
    global _latest_id
    first = max(time.time_ns(), _latest_id)
    _latest_id = first + count
    salt = os.urandom(4).hex()
    return [f"{number:016x}{salt}" for number in range(first, first + count)]


def new_id() -> str:
    return new_ids(1)[0]


class SiteRow(NamedTuple):
    secret: str  # signs the admin page's forms, and tells one store from another
    created_at: float
    paused: int = 0
    looked_at: float | None = None
    look_mode: str | None = None
    tidied_at: float = 0.0
    clock_peak: float | None = None  # the latest time seen, while the clock is behind it
    starved_at: float | None = None  # when background work last got no CPU


class TaskRow:
    """Changed in place during a transaction. Not a dataclass, which is slow to import."""

    name: str
    # Orders
    paused: int = 0
    resumed_at: float = 0.0
    forced_job: str | None = None  # asked for by hand, so it runs through a pause
    # What has been reported: for each kind of problem, since when and how often
    reported: str = "{}"
    # Summaries of the task's jobs and runs, so that a status never has to count them
    runs: int = 0
    waiting_jobs: int = 0
    failed_jobs: int = 0
    stored_schedules: int = 0
    doubts: int = 0
    last_started: float | None = None
    last_ended: float | None = None
    last_outcome: str | None = None
    last_success: float | None = None  # when the last successful run started
    success_begun_at: float | None = None  # and when its job did
    retrying_jobs: int = 0  # these have an error, and are not over
    slot_failed: int = 0  # the declared schedule's latest job failed, and was not kept
    rate_until: float = 0.0
    declared_at: float = 0.0  # when a process that has the task in its code last said so
    untidy: int = 0  # about how many bytes have been left behind since the last tidying

    def __init__(self, *columns: object, **changes: object) -> None:
        self.__dict__.update(zip(TASK_COLUMNS, columns, strict=False), **changes)

    def copy(self, **changes: object) -> TaskRow:
        return TaskRow(**{**self.__dict__, **changes})

    def count(self, job: JobRow, change: int) -> None:
        """Add a job to the summaries, or with -1 take it out."""
        if job.state == JobState.WAITING and (job.key is not None or not job.is_slot):
            self.waiting_jobs += change
        elif job.state == JobState.FAILED:
            self.failed_jobs += change
        if job.error is not None and job.state in (JobState.WAITING, JobState.RUNNING):
            self.retrying_jobs += change


TASK_COLUMNS = tuple(TaskRow.__annotations__)


class ScheduleRow(NamedTuple):
    id: str
    task: str
    key: str | None  # a declared schedule has none
    rule: str
    next_slot: float
    due_at: float  # the next slot, or sooner while the clock is behind `planned_at`
    planned_at: float
    kwargs: str = "{}"
    priority: int = 0
    success_begun_at: float | None = None


class JobRow(NamedTuple):
    id: str
    task: str
    key: str | None  # the jobs of a declared schedule and of "run now" have none
    kwargs: str
    priority: int
    slot: float  # the time that the job is for
    due_at: float  # when its next run may start
    is_slot: int = 0  # whether a schedule made it
    state: JobState = JobState.WAITING
    wait: Wait = Wait.START
    failures: int = 0
    idle_kills: int = 0  # kills in a row that came before any step or item was finished
    resumable: int = 0  # it uses steps or items
    replaced: int = 0  # its key was scheduled again while it ran
    cancel_asked: int = 0
    run: int = 0  # the number of its latest run
    begun_at: float | None = None  # when its first run started
    started_at: float | None = None  # and its latest
    progressed_at: float | None = None
    ended_at: float | None = None  # when its latest run ended
    progress: str | None = None
    result: str | None = None
    error: str | None = None
    error_type: str | None = None


class RunRow(NamedTuple):
    task: str
    number: int
    job: str
    key: str | None
    arguments: str
    lock: int
    slot: float
    attempt: int
    trigger: str
    started_at: float
    outcome: Outcome = Outcome.RUNNING
    progressed_at: float | None = None  # when this run last finished a step or an item
    progress: str | None = None
    duration: float | None = None
    detail: str = ""
    log: str = ""


class ItemRow(NamedTuple):
    """What became of one step or item of a job."""

    job: str
    name: str
    state: ItemState
    value: str | None = None  # a step's result, or the key of an item that is not done


UNCOMMITTED = "uncommitted"
"""Names an item that is under way while a run's finished work waits for its context to end."""


class ProblemRow(NamedTuple):
    id: str
    task: str
    kind: ProblemKind
    key: str | None
    detail: str
    found_at: float
    calls_left: int  # how often `on_problem` may still be tried
    call_at: float
    needs_person: int = 0
