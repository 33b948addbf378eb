"""What callers get to see: statuses, schedules, jobs, runs and problems."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from . import values
from .rows import JobRow, ProblemRow, RunRow, ScheduleRow
from .schedules import read_rule
from .states import JobState
from .text import summarise
from .zones import moment


@dataclass(frozen=True)
class TaskStatus:
    name: str
    schedule: str
    running: bool = False
    paused: bool = False
    overdue: bool = False
    stuck: bool = False
    failing: bool = False
    orphan: bool = False
    last_started: datetime | None = None
    last_outcome: str | None = None
    last_success: datetime | None = None
    next_due: datetime | None = None
    progress: str | None = None
    waiting_jobs: int = 0
    failed_jobs: int = 0
    running_jobs: int = 0
    stored_schedules: int = 0
    doubts: int = 0
    stranded: bool = False
    waiting_for: str | None = None

    @property
    def healthy(self) -> bool:
        return not (self.failing or self.stuck or self.overdue or self.stranded or self.doubts)

    @property
    def state(self) -> str:
        """The one word that matters most."""
        states = ("stranded", "orphan", "stuck", "running", "paused", "overdue", "failing")
        found = next((state for state in states if getattr(self, state)), None)
        return found or ("in doubt" if self.doubts else "idle")


@dataclass(frozen=True)
class RunRecord:
    task: str
    key: str | None
    due_at: datetime
    attempt: int
    trigger: str
    started: datetime
    duration: float | None
    outcome: str
    detail: str
    arguments: str = ""
    log: str = ""

    @property
    def summary(self) -> str:
        return summarise(self.detail)

    @classmethod
    def of(cls, row: RunRow) -> RunRecord:
        return cls(
            task=row.task,
            key=row.key,
            due_at=moment(row.slot),
            attempt=row.attempt,
            trigger=row.trigger,
            started=moment(row.started_at),
            duration=row.duration,
            outcome=str(row.outcome),
            detail=row.detail,
            arguments=row.arguments,
            log=row.log,
        )


@dataclass(frozen=True)
class Job:
    task: str
    key: str
    kwargs: dict[str, Any]
    due_at: datetime | None
    failures: int
    error: str | None
    state: str
    result: Any
    progress: str | None
    priority: int
    waiting_for: str | None
    started: datetime | None
    ended: datetime | None
    detail: str | None

    @classmethod
    def of(cls, row: JobRow) -> Job:
        waiting = row.state == JobState.WAITING
        under_way = waiting or row.state == JobState.RUNNING
        return cls(
            task=row.task,
            key=row.key or row.id,
            kwargs=_readable(row.kwargs) or {},
            due_at=moment(row.due_at) if under_way else None,
            failures=row.failures,
            error=row.error and summarise(row.error),
            state=str(row.state),
            result=_readable(row.result),
            progress=row.progress,
            priority=row.priority,
            waiting_for=str(row.wait) if waiting else None,
            started=moment(row.begun_at),
            ended=None if under_way else moment(row.ended_at),
            detail=row.error,
        )


@dataclass(frozen=True)
class Schedule:
    task: str
    key: str
    schedule: str
    kwargs: dict[str, Any]
    priority: int
    next_due: datetime

    @classmethod
    def of(cls, row: ScheduleRow) -> Schedule:
        words = row.rule
        with suppress(ValueError):
            words = str(read_rule(row.rule))
        kwargs = _readable(row.kwargs) or {}
        return cls(row.task, row.key or row.id, words, kwargs, row.priority, moment(row.due_at))


@dataclass(frozen=True)
class Problem:
    task: str
    kind: str
    key: str | None
    detail: str

    def __str__(self) -> str:
        """One line, fit for the subject of a mail."""
        job = "" if self.key is None else f" (job {self.key!r})"
        return f"task {self.task!r}{job} {self.kind.replace('_', ' ')}: {summarise(self.detail)}"

    @classmethod
    def of(cls, row: ProblemRow) -> Problem:
        return cls(row.task, str(row.kind), row.key, row.detail)


def _readable(text: str | None) -> Any:
    """A damaged value fails its own job when that runs. It must not hide the other jobs."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return text and values.decode(text)
    return None
