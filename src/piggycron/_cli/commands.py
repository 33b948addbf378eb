"""The command line. Flask's and Django's commands are this one too."""

from __future__ import annotations

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from .._dispatch.threads import SHUTDOWN_WAIT
from .._model.durations import describe_moment
from .._model.records import RunRecord
from .._model.states import FAILURES
from .._scheduler import Scheduler
from .._store import StoreError
from .._system.signals import STOP_SIGNALS, die_after
from .._task import Task
from . import jobs, terminal
from .base import (
    BUSY,
    MISTAKE,
    TROUBLE,
    as_json,
    exit_if,
    fail,
    find_task,
    load_site,
)
from .cleanup import cleanup, preview_task


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows click would expand a pattern such as "*.tmp" in the working folder.
        return super().main(*args, **options, windows_expand_args=False)

    def invoke(self, ctx: click.Context) -> Any:
        terminal.tolerate_any_text()
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name in ("--app", "--config"):
                raise click.UsageError(f"put {error.option_name} before the command", ctx) from None
            raise
        except StoreError as error:
            raise fail(error, TROUBLE) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--app", metavar="MODULE:NAME", help="The scheduler to load, or PIGGYCRON_APP.")
@click.option("--config", metavar="FILE", help="A TOML file to load, or PIGGYCRON_CONFIG.")
def main(app: str | None, config: str | None) -> None:
    """See and steer a site's scheduled tasks.

    Exit status: 0 all is well, 1 a task or the store is in trouble, 2 a mistake in the command,
    3 the task is already running.
    """


def run_for(scheduler: Scheduler, arguments: Sequence[str], prog_name: str) -> None:
    main.main(list(arguments), prog_name=prog_name, obj=scheduler)


@main.command()
@click.argument("task", required=False)
@as_json
def status(task: str | None, as_json: bool) -> None:
    """Show each task's state, and its last and next run."""
    statuses = [find_task(task).status()] if task else load_site().status()
    (terminal.echo_json if as_json else terminal.echo_statuses)(statuses)
    for failing in (status.name for status in statuses if status.failing and not as_json):
        failures = (run for run in find_task(failing).history() if run.outcome in FAILURES)
        causes = [job.error for job in find_task(failing).jobs(failed=True, limit=1)]
        for cause in (causes or [run.summary for run in failures])[:1]:
            click.echo(f"{failing}: {cause}")
    exit_if(not all(status.healthy for status in statuses))


@main.command()
@click.argument("task", required=False)
@click.option("-n", "--limit", default=20, type=click.IntRange(1, 10**9), help="How many runs.")
@click.option("-v", "--verbose", is_flag=True, help="Add full results, tracebacks and logs.")
@as_json
def history(task: str | None, limit: int, verbose: bool, as_json: bool) -> None:
    """Show the latest runs."""
    runs = (find_task(task) if task else load_site()).history(limit)
    (terminal.echo_json if as_json else terminal.echo_runs)(runs)
    if verbose and not as_json:
        for run in runs:
            if run.detail != run.summary or run.log:
                terminal.echo_detail(run)


@main.command()
@click.argument("task", required=False)
@click.option("--loop", is_flag=True, help="Keep running tasks on time until stopped.")
@click.option("-v", "--verbose", is_flag=True, help="Log every run, not only problems.")
@click.option("--dry-run", is_flag=True, help="List what a cleanup TASK would take, and stop.")
@as_json
def run(task: str | None, loop: bool, dry_run: bool, verbose: bool, as_json: bool) -> None:
    """Run what is due, quietly unless it fails. Or run TASK now, even if it is paused."""
    if loop and (task or as_json):
        raise click.UsageError("--loop takes neither a task nor --json")
    scheduler = load_site()
    if reason := scheduler.dispatcher.site.missing_setup:
        raise fail(reason, MISTAKE)
    if dry_run:
        if loop or not task:
            raise click.UsageError("--dry-run needs a task, and takes no --loop")
        preview_task(task, as_json)
        return
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if verbose:
        logging.getLogger("piggycron").setLevel(logging.INFO)
    if loop and not scheduler.enabled:
        raise fail("piggycron is switched off here, so a loop would start nothing", MISTAKE)
    output = sys.stderr if as_json else sys.stdout  # what tasks print must not spoil the JSON
    with _stopped_by_signals(scheduler) as stop, redirect_stdout(output):
        if loop:
            scheduler.start()
            while not stop.is_set():
                time.sleep(0.1)
            scheduler.stop()
            return
        if task:
            runs = _run_by_hand(scheduler, find_task(task))
        else:
            terms = scheduler.dispatcher.terms("command")
            every_run = scheduler.dispatcher.engine.run_due(terms, "run_due", is_awaited=True)
            runs = [RunRecord.of(run) for run in every_run if as_json or run.outcome in FAILURES]
    if as_json or task:
        (terminal.echo_json if as_json else terminal.echo_runs)(runs)
    exit_if(any(run.outcome in FAILURES for run in (runs[-1:] if task else runs)))


def _run_by_hand(scheduler: Scheduler, task: Task[..., Any]) -> list[RunRecord]:
    engine, spec = scheduler.dispatcher.engine, scheduler.dispatcher.site.spec(task.name)
    if reason := spec.why_not_runnable():
        raise fail(reason, MISTAKE)
    terms = scheduler.dispatcher.terms("manual", by_hand=True)
    turn = engine.turn_here(spec, terms, wait=True)
    engine.finish(engine.look("run_due"), terms)
    if turn is not None and turn.runs:
        return [RunRecord.of(run) for run in turn.runs]
    if turn is not None and (status := task.status()).waiting_for == "rate":
        raise fail(
            f"task {task.name!r} is at its rate; it runs {describe_moment(status.next_due)}", BUSY
        )
    others = f", or another with the lock {spec.lock!r}," if spec.lock else ""
    raise fail(f"task {task.name!r}{others} is already running; not started", BUSY)


@contextmanager
def _stopped_by_signals(scheduler: Scheduler) -> Iterator[threading.Event]:
    """Runs stop at a checkpoint. One that reaches none is killed, as in a server."""
    stop = scheduler.dispatcher.pool.stop_signal

    def on_signal(*_: object) -> None:
        stop.set()
        die_after(int(SHUTDOWN_WAIT) + 2)

    handlers = {sign: signal.signal(sign, on_signal) for sign in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for sign, handler in handlers.items():
            signal.signal(sign, handler)


@main.command()
@click.argument("task", required=False)
def pause(task: str | None) -> None:
    """Pause TASK, or the whole site, in every worker."""
    (load_site() if task is None else find_task(task)).pause()
    click.echo(f"Paused {task or 'all tasks'}.")


@main.command()
@click.argument("task", required=False)
def resume(task: str | None) -> None:
    """Resume TASK, or the whole site."""
    (load_site() if task is None else find_task(task)).resume()
    click.echo(f"Resumed {task or 'the site'}.")
    if task and find_task(task).status().paused:
        click.echo("The whole site is still paused; resume with no task lifts that.")
    elif not task and (names := [s.name for s in load_site().status() if s.paused]):
        click.echo(f"Still paused by name: {', '.join(names)}")


@main.command()
@as_json
def doctor(as_json: bool) -> None:
    """Check the store, its locks, and that the site checks for due work."""
    from .._doctor import examine

    findings = list(examine(load_site()))
    if as_json:
        terminal.echo_json([finding._asdict() for finding in findings])
    else:
        rows = []
        for level, check, message, fix in findings:
            rows += [(level, check, message), *([("", "", f"Fix: {fix}")] if fix else [])]
        terminal.echo_table("RESULT,CHECK,FINDING", rows, "")
    exit_if(any(finding.level == "error" for finding in findings))


for command in (cleanup, *jobs.COMMANDS):
    main.add_command(command)
