"""What all commands share: finding the site, and exit statuses."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

import click

from .._loader import load_scheduler
from .._scheduler import Scheduler
from .._task import Task

TROUBLE, MISTAKE, BUSY = 1, 2, 3

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def fail(message: object, code: int) -> click.ClickException:
    error = click.ClickException(str(message))
    error.exit_code = code  # type: ignore[misc,unused-ignore]
    return error


def sources() -> tuple[str | None, str | None]:
    given = click.get_current_context().find_root().params
    if given["app"] or given["config"]:
        return given["app"], given["config"]
    return os.environ.get("PIGGYCRON_APP"), os.environ.get("PIGGYCRON_CONFIG")


def load_site() -> Scheduler:
    root = click.get_current_context().find_root()
    if root.obj is None:
        app, config = sources()
        if bool(app) == bool(config):
            raise click.UsageError("give either --app module:scheduler or --config FILE", root)
        if app and app.endswith(".toml"):
            raise click.UsageError(f"for a config file write --config {app}", root)
        try:
            if app:
                sys.path.insert(0, os.getcwd())
                root.obj = load_scheduler(app)
            else:
                root.obj = Scheduler.from_toml(absolute(str(config)))
        except (Exception, SystemExit) as error:
            raise fail(f"cannot load {app}: {_blame(error)}" if app else error, MISTAKE) from None
    scheduler: Scheduler = root.obj
    return scheduler


def _blame(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
    hint = ". With Django, use: manage.py piggycron" if "django" in type(error).__module__ else ""
    return f"{type(error).__name__}: {error}{''.join(line[-1:])}{hint}"


def absolute(path: str) -> str:
    return path.strip() and os.path.join(os.getcwd(), os.path.expanduser(path))


def find_task(name: str) -> Task[..., Any]:
    try:
        return load_site().find(name)
    except LookupError as error:
        raise fail(error, MISTAKE) from None


def exit_if(trouble: object) -> None:
    if trouble:
        raise click.exceptions.Exit(TROUBLE)
