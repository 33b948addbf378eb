"""The commands for jobs and stored schedules."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import click

from .._model.text import printable
from . import terminal
from .base import (
    MISTAKE,
    as_json,
    exit_if,
    fail,
    find_task,
    load_site,
)


@click.command()
@click.argument("task", required=False)
@click.option("--failed", is_flag=True, help="Only those that failed for good.")
@click.option("-n", "--limit", default=50, type=click.IntRange(1, 10**9), help="How many a task.")
@as_json
def jobs(task: str | None, failed: bool, limit: int, as_json: bool) -> None:
    """List jobs: the failed ones, and then those that wait."""
    found, left_out = [], 0
    for state in [find_task(task).status()] if task else load_site().status():
        for kind, count in (
            (True, state.failed_jobs),
            (False, 0 if failed else state.waiting_jobs),
        ):
            found += find_task(state.name).jobs(failed=kind, limit=limit) if count else []
            left_out += max(0, count - limit)
    (terminal.echo_json if as_json else terminal.echo_jobs)(found)
    if left_out:
        click.echo(f"{left_out:,} more; raise --limit to see them.", err=True)


def _change_job(verb: str, task: str, key: str, done: str, missing: str) -> None:
    try:
        found = getattr(find_task(task), verb)(key)
    except ValueError as error:
        raise fail(error, MISTAKE) from None
    if not found:
        raise fail(f"task {task!r} has no {missing} {key!r}; the jobs command lists them", MISTAKE)
    click.echo(f"{key!r} {done}.")


@click.command()
@click.argument("task")
@click.argument("key")
def retry(task: str, key: str) -> None:
    """Make a failed job due again."""
    _change_job("retry", task, key, "is due again", "failed job")


@click.command()
@click.argument("task")
@click.argument("key")
def cancel(task: str, key: str) -> None:
    """End a job, dismiss a failed one, or remove a stored schedule."""
    _change_job("cancel", task, key, "is cancelled", "job")
    if (found := find_task(task).job(key)) and found.state == "running":
        click.echo("Its run ends at its next checkpoint, and may still finish.")


@click.command()
@click.argument("task")
@click.argument("key")
@as_json
def job(task: str, key: str, as_json: bool) -> None:
    """Show a job's state, progress, and result or error."""
    try:
        found = find_task(task).job(key)
    except ValueError as error:
        raise fail(error, MISTAKE) from None
    if found is None:
        raise fail(f"task {task!r} has no job {key!r}", MISTAKE)
    (terminal.echo_json if as_json else terminal.echo_job)(found)
    exit_if(found.state == "failed")


@click.command()
@click.argument("task")
@click.option("--key", help="Replaces the job or schedule that has this key.")
@click.option("--kwargs", metavar="JSON", help="The function's arguments.")
@click.option("--after", metavar="DURATION", help="Such as '15 min'.")
@click.option("--at", metavar="TIME", help="Such as 2030-01-31T08:00+01:00.")
@click.option("--priority", type=int, help="Higher goes first.")
@click.option("--every", metavar="DURATION", help="Store a schedule with this interval.")
@click.option("--cron", metavar="FIELDS", help="Store a schedule with these times.")
@click.option("--timezone", metavar="ZONE", help="The zone for --cron.")
@click.option(
    "--batch",
    type=click.File(encoding="utf-8-sig"),
    help='A file with a job on each line, as {"key": "a", "kwargs": {...}}. - is the input.',
)
def schedule(task: str, batch: Any, kwargs: str | None, **options: Any) -> None:
    """Store a job or a schedule, or a batch of them, and print their keys."""
    given = {name: value for name, value in options.items() if value is not None}
    if batch and (given or kwargs):
        raise click.UsageError("with --batch, each line has its own options")
    if task not in load_site().tasks:
        raise fail(f"task {find_task(task).name!r} is no longer declared", MISTAKE)
    try:
        if batch:
            keys = _schedule_lines(task, batch)
        else:
            arguments = _parse("--kwargs", kwargs or "{}")
            keys = [find_task(task).schedule(**_with_time(given), kwargs=arguments)]
    except (TypeError, ValueError) as error:
        raise fail(error, MISTAKE) from None
    click.echo("\n".join(map(printable, keys)))


def _schedule_lines(task: str, batch: Iterable[str]) -> list[str]:
    place = ""

    def read() -> Iterator[Any]:
        nonlocal place
        for number, line in enumerate(batch, 1):
            if line.strip():
                yield _with_time(_parse(place := f"line {number}", line))

    try:
        return find_task(task).schedule_many(read())
    except (TypeError, ValueError) as error:  # each job is checked before the next is read
        raise ValueError(re.sub(r"jobs\[\d+\]", place, str(error), count=1)) from None


def _parse(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f'{place} is not JSON such as {{"user": 17}}: {error}') from None


def _with_time(job: Any) -> Any:
    if isinstance(job, dict) and isinstance(job.get("at"), str):
        return {**job, "at": datetime.fromisoformat(job["at"].strip())}
    return job


@click.command()
@click.argument("task", required=False)
@as_json
def schedules(task: str | None, as_json: bool) -> None:
    """List stored schedules."""
    names = [task] if task else [s.name for s in load_site().status() if s.stored_schedules]
    found = [schedule for name in names for schedule in find_task(name).schedules()]
    (terminal.echo_json if as_json else terminal.echo_schedules)(found)


@click.command()
@click.argument("task")
def dismiss(task: str) -> None:
    """List a task's work in doubt, and take it as dealt with."""
    found = find_task(task)
    for doubt in found.doubts():
        click.echo(str(doubt))
        for line in doubt.detail.splitlines()[1:]:
            click.echo(f"  {printable(line)}")
    click.echo(f"Dismissed: {found.dismiss_doubts():,}.")
    if found.status().failed_jobs:
        click.echo("It still has failed jobs. Dismiss one with: cancel TASK KEY")


COMMANDS = (jobs, job, schedule, schedules, retry, cancel, dismiss)
