"""The stored format: tables, and the rows that they hold. Times are Unix times."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

VERSION = 1

# Tables and columns are in the order of the classes below. {key} is text compared exactly.
TABLES = {
    "tasks": """
        name {key} NOT NULL PRIMARY KEY, schedule {text} NOT NULL, planned_at {time} NOT NULL,
        paused INTEGER NOT NULL, forced_key {key}, runs BIGINT NOT NULL, running_job {key},
        job_key {key} NOT NULL, due_at {time} NOT NULL, attempt INTEGER NOT NULL,
        run_trigger {text} NOT NULL, started_at {time}, progressed_at {time}, progress {text},
        flagged {text}, last_outcome {text}, last_success {time}, idle_since {time} NOT NULL,
        alerts {text} NOT NULL""",
    "jobs": """
        task {key} NOT NULL, job_key {key} NOT NULL, id {key} NOT NULL, slot {time} NOT NULL,
        due_at {time}, kwargs {text} NOT NULL, failures INTEGER NOT NULL, begun_at {time},
        error {text}, former_key {key}, PRIMARY KEY (task, job_key), UNIQUE (task, due_at, id)""",
    "runs": """
        task {key} NOT NULL, number BIGINT NOT NULL, job_key {key} NOT NULL,
        due_at {time} NOT NULL, attempt INTEGER NOT NULL, run_trigger {text} NOT NULL,
        started_at {time} NOT NULL, duration {time}, outcome {text} NOT NULL,
        detail {text} NOT NULL, PRIMARY KEY (task, number)""",
    "progress": """
        job {key} NOT NULL, name {key} NOT NULL, state {key} NOT NULL, value {text},
        PRIMARY KEY (job, name)""",
    "site": """
        version INTEGER NOT NULL PRIMARY KEY, secret {text} NOT NULL, paused INTEGER NOT NULL,
        looked_at {time}, look_mode {text}""",
}

FOREVER = 1e18

RECURRING = ""
"""The key of a task's recurring job."""


@dataclass(slots=True)
class TaskRow:
    """A task's state, with its current or latest run: a task has at most one at a time."""

    name: str
    schedule: str = ""
    planned_at: float = 0.0  # the time from which the recurring job's due time was worked out
    paused: int = 0
    forced_key: str | None = None  # the job that someone asked for by hand
    runs: int = 0
    running_job: str | None = None
    job_key: str = RECURRING
    due_at: float = 0.0
    attempt: int = 0
    run_trigger: str = ""
    started_at: float | None = None
    progressed_at: float | None = None
    progress: str | None = None
    flagged: str | None = None  # "stuck", "overdue", "cancelled" or "killed"
    last_outcome: str | None = None
    last_success: float | None = None
    idle_since: float = 0.0
    alerts: str = "{}"


class JobRow(NamedTuple):
    task: str
    job_key: str
    id: str  # changes whenever the job is replaced, so a run never settles its successor
    slot: float
    due_at: float | None  # None: failed for good
    kwargs: str = "{}"
    failures: int = 0
    begun_at: float | None = None
    error: str | None = None
    former_key: str | None = None  # set when it was replaced mid-run; its key is then its id


class RunRow(NamedTuple):
    task: str
    number: int
    job_key: str
    due_at: float
    attempt: int
    run_trigger: str
    started_at: float
    duration: float | None
    outcome: str
    detail: str


class Mark(NamedTuple):
    """What became of one step or item: "done", "failed", "started" or "in doubt"."""

    name: str
    state: str
    value: str | None = None  # a step's result, or the key of an item that is not done


class SiteRow(NamedTuple):
    version: int
    secret: str  # guards the admin page's forms, and tells one store from another
    paused: int = 0
    looked_at: float | None = None
    look_mode: str | None = None
