"""Tables and JSON for the command line."""

from __future__ import annotations

import dataclasses
import io
import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import click

from .._model.durations import describe_duration, describe_moment
from .._model.records import Job, RunRecord, Schedule, TaskStatus
from .._model.states import FAILURES
from .._model.text import printable

_COLOURS = {
    **dict.fromkeys(
        (*FAILURES, "failing", "stuck", "overdue", "stranded", "in doubt", "error"), "red"
    ),
    **dict.fromkeys(("paused", "stopped", "deferred", "expired", "orphan", "warning"), "yellow"),
    **dict.fromkeys(("ok", "running"), "green"),
}


def tolerate_any_text() -> None:
    """Output may have a narrow encoding, as it does on Windows when it is redirected."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=_plain))


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if not dataclasses.is_dataclass(value):  # a date, UUID or Decimal among a job's values
        return str(value)
    return {**vars(value), "state": value.state} if isinstance(value, TaskStatus) else vars(value)


def echo_table(headings: str, rows: Iterable[Sequence[str]], empty: str) -> None:
    table = [headings.split(","), *([printable(cell) for cell in row] for row in rows)]
    if len(table) == 1:
        click.echo(empty)
        return
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (
        "  ".join(
            (click.style(cell, fg=_COLOURS[cell]) if cell in _COLOURS else cell)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in table
    )
    click.echo("\n".join(lines))


def echo_statuses(statuses: Iterable[TaskStatus]) -> None:
    def notes(status: TaskStatus) -> Iterable[str]:
        if status.progress:
            yield status.progress
        if status.waiting_for == "rate":
            yield "waiting for its rate"
        if status.stored_schedules:
            yield f"{status.stored_schedules:,} schedules"
        if status.doubts:
            yield f"{status.doubts:,} in doubt"
        if status.waiting_jobs:
            yield f"{status.waiting_jobs:,} waiting"
        if status.failed_jobs:
            yield f"{status.failed_jobs:,} failed"

    rows = (
        (
            *(s.name, s.schedule, s.state, describe_moment(s.last_started)),
            *(
                s.last_outcome or "-",
                describe_moment(None if s.running else s.next_due),
                ", ".join(notes(s)),
            ),
        )
        for s in statuses
    )
    echo_table("TASK,SCHEDULE,STATE,LAST RUN,OUTCOME,NEXT DUE,JOBS", rows, "No tasks are declared.")


def echo_runs(runs: Iterable[RunRecord]) -> None:
    rows = (
        (
            *(run.task, describe_moment(run.started)),
            "-" if run.duration is None else describe_duration(run.duration, parts=2),
            *(run.outcome, run.trigger, run.key or "-", run.summary),
        )
        for run in runs
    )
    echo_table("TASK,STARTED,TOOK,OUTCOME,TRIGGER,JOB,RESULT", rows, "No runs yet.")


def echo_jobs(jobs: Iterable[Job]) -> None:
    rows = (
        (
            *(job.task, job.key, describe_moment(job.due_at) if job.due_at else "failed"),
            *(_json(job.kwargs)[:60], job.error or ""),
        )
        for job in jobs
    )
    echo_table("TASK,KEY,DUE,ARGUMENTS,ERROR", rows, "No one-off jobs.")


def echo_job(job: Job) -> None:
    facts = {
        "state": job.state,
        "due": job.due_at and describe_moment(job.due_at),
        "arguments": _json(job.kwargs),
        "progress": job.progress,
        "result": None if job.result is None else _json(job.result),
        "error": job.error,
    }
    for name, value in facts.items():
        if value:
            click.echo(f"{name}: {printable(value)}")


def echo_schedules(schedules: Iterable[Schedule]) -> None:
    rows = (
        (s.task, s.key, s.schedule, describe_moment(s.next_due), _json(s.kwargs)[:60])
        for s in schedules
    )
    echo_table("TASK,KEY,SCHEDULE,NEXT DUE,ARGUMENTS", rows, "No stored schedules.")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def echo_detail(run: RunRecord) -> None:
    click.echo(f"\n{run.task}, {describe_moment(run.started)}: {run.outcome}")
    lines = [*run.detail.splitlines(), *(f"| {line}" for line in run.log.splitlines())]
    click.echo("\n".join(f"  {printable(line)}" for line in lines))
