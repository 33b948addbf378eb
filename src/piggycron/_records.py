"""What callers get to see: statuses, runs, jobs and problems."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, overload

from ._store.rows import RECURRING, JobRow, RunRow
from ._text import printable

FAILURES = ("failed", "interrupted", "timeout")


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: float | None) -> datetime | None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


@dataclass(frozen=True)
class TaskStatus:
    name: str
    schedule: str
    running: bool
    paused: bool
    overdue: bool
    stuck: bool
    failing: bool
    orphan: bool
    last_started: datetime | None
    last_outcome: str | None
    last_success: datetime | None
    next_due: datetime | None
    progress: str | None
    waiting_jobs: int
    failed_jobs: int

    @property
    def healthy(self) -> bool:
        return not (self.failing or self.stuck or self.overdue)

    @property
    def state(self) -> str:
        """The one word that matters most."""
        states = ("orphan", "stuck", "running", "paused", "overdue", "failing")
        return next((state for state in states if getattr(self, state)), "idle")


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

    @property
    def summary(self) -> str:
        return summarise(self.detail)

    @classmethod
    def of(cls, row: RunRow) -> RunRecord:
        return cls(
            row.task,
            row.job_key or None,
            moment(row.due_at),
            row.attempt,
            row.run_trigger,
            moment(row.started_at),
            row.duration,
            row.outcome,
            row.detail,
        )


@dataclass(frozen=True)
class Job:
    task: str
    key: str
    kwargs: dict[str, Any]
    due_at: datetime | None
    failures: int
    error: str | None

    @classmethod
    def of(cls, row: JobRow) -> Job:
        import json

        kwargs = json.loads(row.kwargs)
        return cls(row.task, row.job_key, kwargs, moment(row.due_at), row.failures, row.error)


ProblemKind = Literal["failed", "interrupted", "stuck", "overdue", "expired", "in_doubt"]


@dataclass(frozen=True)
class Problem:
    task: str
    kind: ProblemKind
    key: str | None
    detail: str

    def __str__(self) -> str:
        """One line, fit for the subject of a mail."""
        job = f" (job {self.key!r})" if self.key not in (None, RECURRING) else ""
        return f"task {self.task!r}{job} {self.kind.replace('_', ' ')}: {summarise(self.detail)}"


def summarise(detail: str) -> str:
    """A run's detail leads with its gist, and any traceback follows."""
    return printable(detail.partition("\n")[0][:300])
