"""The command line. Flask's and Django's commands are this one too."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from .._dispatch.threads import SHUTDOWN_WAIT
from .._loader import load_scheduler
from .._model.durations import describe_moment
from .._model.records import RunRecord
from .._model.states import FAILURES
from .._model.text import printable
from .._scheduler import Scheduler
from .._store import StoreError
from .._task import Task
from . import terminal

TROUBLE, MISTAKE, BUSY = 1, 2, 3

_PROJECT_FILES = (
    *("app.py", "wsgi.py", "passenger_wsgi.py", "manage.py", "__init__.py"),
    *("piggycron.toml", "pyproject.toml", "requirements.txt", "pyvenv.cfg"),
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _fail(message: object, code: int) -> click.ClickException:
    error = click.ClickException(str(message))
    error.exit_code = code  # type: ignore[misc,unused-ignore]
    return error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name in ("--app", "--config"):
                raise click.UsageError(f"put {error.option_name} before the command", ctx) from None
            raise
        except StoreError as error:
            raise _fail(error, TROUBLE) from None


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


def _sources() -> tuple[str | None, str | None]:
    given = click.get_current_context().find_root().params
    if given["app"] or given["config"]:
        return given["app"], given["config"]
    return os.environ.get("PIGGYCRON_APP"), os.environ.get("PIGGYCRON_CONFIG")


def _scheduler() -> Scheduler:
    root = click.get_current_context().find_root()
    if root.obj is None:
        app, config = _sources()
        if bool(app) == bool(config):
            raise click.UsageError("give either --app module:scheduler or --config FILE", root)
        try:
            if app:
                sys.path.insert(0, os.getcwd())
                root.obj = load_scheduler(app)
            else:
                root.obj = Scheduler.from_toml(_absolute(str(config)))
        except (Exception, SystemExit) as error:
            raise _fail(f"cannot load {app}: {_blame(error)}" if app else error, MISTAKE) from None
    scheduler: Scheduler = root.obj
    return scheduler


def _blame(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
    hint = ". With Django, use: manage.py piggycron" if "django" in type(error).__module__ else ""
    return f"{type(error).__name__}: {error}{''.join(line[-1:])}{hint}"


def _absolute(path: str) -> str:
    return path.strip() and os.path.join(os.getcwd(), os.path.expanduser(path))


def _task(name: str) -> Task[..., Any]:
    try:
        return _scheduler().find(name)
    except LookupError as error:
        raise _fail(error, MISTAKE) from None


def _exit_if(trouble: object) -> None:
    if trouble:
        raise click.exceptions.Exit(TROUBLE)


@main.command()
@click.argument("task", required=False)
@as_json
def status(task: str | None, as_json: bool) -> None:
    """Show each task's state, and its last and next run."""
    statuses = [_task(task).status()] if task else _scheduler().status()
    (terminal.echo_json if as_json else terminal.echo_statuses)(statuses)
    for failing in (status.name for status in statuses if status.failing and not as_json):
        for last in _task(failing).history(1):
            click.echo(f"{failing}: {last.summary}")
    _exit_if(not all(status.healthy for status in statuses))


@main.command()
@click.argument("task", required=False)
@click.option("-n", "--limit", default=20, type=click.IntRange(1, 10**9), help="How many runs.")
@click.option("-v", "--verbose", is_flag=True, help="Add full results and tracebacks.")
@as_json
def history(task: str | None, limit: int, verbose: bool, as_json: bool) -> None:
    """Show the latest runs."""
    runs = (_task(task) if task else _scheduler()).history(limit)
    (terminal.echo_json if as_json else terminal.echo_runs)(runs)
    if verbose and not as_json:
        for run in runs:
            if run.detail != run.summary:
                terminal.echo_detail(run)


@main.command()
@click.argument("task", required=False)
@click.option("--loop", is_flag=True, help="Keep running tasks on time until stopped.")
@click.option("-v", "--verbose", is_flag=True, help="Log every run, not only problems.")
@as_json
def run(task: str | None, loop: bool, verbose: bool, as_json: bool) -> None:
    """Run what is due, quietly unless it fails. Or run TASK now, even if it is paused."""
    if loop and (task or as_json):
        raise click.UsageError("--loop takes neither a task nor --json")
    scheduler = _scheduler()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if verbose:
        logging.getLogger("piggycron").setLevel(logging.INFO)
    if loop and not scheduler.enabled:
        raise _fail("piggycron is switched off here, so a loop would start nothing", MISTAKE)
    output = sys.stderr if as_json else sys.stdout  # what tasks print must not spoil the JSON
    with _stopped_by_signals(scheduler) as stop, redirect_stdout(output):
        if loop:
            scheduler.start()
            while not stop.is_set():
                time.sleep(0.1)
            scheduler.stop()
            return
        if task:
            runs = _run_by_hand(scheduler, _task(task))
        else:
            terms = scheduler.dispatcher.terms("command")
            every_run = scheduler.dispatcher.engine.run_due(terms, "run_due", is_awaited=True)
            runs = [RunRecord.of(run) for run in every_run if as_json or run.outcome in FAILURES]
    if as_json or task:
        (terminal.echo_json if as_json else terminal.echo_runs)(runs)
    _exit_if(any(run.outcome in FAILURES for run in (runs[-1:] if task else runs)))


def _run_by_hand(scheduler: Scheduler, task: Task[..., Any]) -> list[RunRecord]:
    engine, spec = scheduler.dispatcher.engine, scheduler.dispatcher.site.spec(task.name)
    if reason := spec.why_not_runnable():
        raise _fail(reason, MISTAKE)
    terms = scheduler.dispatcher.terms("manual", by_hand=True)
    turn = engine.turn_here(spec, terms, wait=True)
    engine.finish(engine.look("run_due"), terms)
    if turn is not None and turn.runs:
        return [RunRecord.of(run) for run in turn.runs]
    if turn is not None and (status := task.status()).waiting_for == "rate":
        raise _fail(
            f"task {task.name!r} is at its rate; it runs {describe_moment(status.next_due)}", BUSY
        )
    others = f", or another with the lock {spec.lock!r}," if spec.lock else ""
    raise _fail(f"task {task.name!r}{others} is already running; not started", BUSY)


@contextmanager
def _stopped_by_signals(scheduler: Scheduler) -> Iterator[threading.Event]:
    """Runs stop at a checkpoint. One that reaches none is killed, as in a server."""
    stop = scheduler.dispatcher.pool.stop_signal

    def on_signal(*_: object) -> None:
        stop.set()
        signal.alarm(int(SHUTDOWN_WAIT) + 2)

    handlers = {sign: signal.signal(sign, on_signal) for sign in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for sign, handler in handlers.items():
            signal.signal(sign, handler)


@main.command()
@click.argument("task", required=False)
def pause(task: str | None) -> None:
    """Pause TASK, or the whole site, in every worker."""
    (_scheduler() if task is None else _task(task)).pause()
    click.echo(f"Paused {task or 'all tasks'}.")


@main.command()
@click.argument("task", required=False)
def resume(task: str | None) -> None:
    """Resume TASK, or the whole site."""
    (_scheduler() if task is None else _task(task)).resume()
    click.echo(f"Resumed {task or 'the site'}.")
    if task and _task(task).status().paused:
        click.echo("The whole site is still paused; resume with no task lifts that.")
    elif not task and (names := [s.name for s in _scheduler().status() if s.paused]):
        click.echo(f"Still paused by name: {', '.join(names)}")


@main.command()
@click.argument("task", required=False)
@click.option("--failed", is_flag=True, help="Only those that failed for good.")
@click.option("-n", "--limit", default=50, type=click.IntRange(1, 10**9), help="How many a task.")
@as_json
def jobs(task: str | None, failed: bool, limit: int, as_json: bool) -> None:
    """List one-off jobs: the failed ones, and then those that wait."""
    found, left_out = [], 0
    for state in [_task(task).status()] if task else _scheduler().status():
        for kind, count in (
            (True, state.failed_jobs),
            (False, 0 if failed else state.waiting_jobs),
        ):
            found += _task(state.name).jobs(failed=kind, limit=limit) if count else []
            left_out += max(0, count - limit)
    (terminal.echo_json if as_json else terminal.echo_jobs)(found)
    if left_out:
        click.echo(f"{left_out:,} more; raise --limit to see them.", err=True)


def _change_job(verb: str, task: str, key: str, done: str, missing: str) -> None:
    try:
        found = getattr(_task(task), verb)(key)
    except ValueError as error:
        raise _fail(error, MISTAKE) from None
    if not found:
        raise _fail(f"task {task!r} has no {missing} {key!r}; the jobs command lists them", MISTAKE)
    click.echo(f"Job {key!r} {done}.")


@main.command()
@click.argument("task")
@click.argument("key")
def retry(task: str, key: str) -> None:
    """Make a failed one-off job due again."""
    _change_job("retry", task, key, "is due again", "failed job")


@main.command()
@click.argument("task")
@click.argument("key")
def cancel(task: str, key: str) -> None:
    """Remove a one-off job, waiting or failed."""
    _change_job("cancel", task, key, "is cancelled", "job")


@main.command()
@click.argument("directory")
@click.option("--older-than", required=True, metavar="AGE", help="Such as '36h' or '30 days'.")
@click.option("--age-from", type=click.Choice(["arrival", "modified"]), default="arrival")
@click.option("--pattern", multiple=True, metavar="GLOB", help="Delete only these.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Keep these.")
@click.option("--recursive/--no-recursive", default=True, help="Go into subfolders.")
@click.option("--dry-run", is_flag=True, help="List what would go, and delete nothing.")
@as_json
def cleanup(directory: str, pattern: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Delete old files under DIRECTORY now. Needs no scheduler."""
    from .._config import check_spares_config
    from ..tasks import delete_old_files

    listing = options["dry_run"] and not as_json
    progress = sys.stderr.isatty() and not listing
    root = click.get_current_context().find_root()
    # Loading the site, if one is named, lets its code be recognised and spared.
    config = _scheduler().dispatcher.engine.origin.get("config") if any(_sources()) else None
    try:
        sweep = delete_old_files(_absolute(directory), patterns=pattern or None, **options)
        if config:
            check_spares_config(_absolute(directory), config)
        elif root.obj is None:
            _refuse_a_project(_absolute(directory))
        for result in sweep.legs((lambda path: print(printable(path))) if listing else None):
            if progress:
                counts = f"{result.examined:,} looked at, {result.deleted:,} deleted"
                click.echo(f"\r{counts}", nl=False, err=True)
    except (ValueError, OSError) as error:
        raise _fail(error, MISTAKE) from None
    if progress:
        click.echo("\r\x1b[K", nl=False, err=True)
    if as_json:
        terminal.echo_json(result)
    else:
        click.echo(str(result).replace('age_from="modified"', "--age-from modified"))
    _exit_if(result.errors)


def _refuse_a_project(directory: str) -> None:
    """With no site loaded, only file names can tell a site's folder from its uploads."""
    for name in _PROJECT_FILES:
        if os.path.lexists(os.path.join(directory, name)):
            raise ValueError(
                f"{directory!r} holds {name}, so it looks like a site's code. Name the uploads "
                "folder; if this is it, add --app or --config to say where the code is"
            )


@main.command()
@as_json
def doctor(as_json: bool) -> None:
    """Check the store, its locks, and that the site looks for work."""
    from .._doctor import examine

    findings = list(examine(_scheduler()))
    if as_json:
        terminal.echo_json([finding._asdict() for finding in findings])
    else:
        rows = []
        for level, check, message, fix in findings:
            rows += [(level, check, message), *([("", "", f"Fix: {fix}")] if fix else [])]
        terminal.echo_table("RESULT,CHECK,FINDING", rows, "")
    _exit_if(any(finding.level == "error" for finding in findings))
