"""`piggycron cleanup`, and `piggycron run TASK --dry-run`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from .._model.text import printable
from . import terminal
from .base import (
    MISTAKE,
    TROUBLE,
    absolute,
    as_json,
    exit_if,
    fail,
    find_task,
    load_site,
    sources,
)

_PROJECT_FILES = (
    *("app.py", "wsgi.py", "passenger_wsgi.py", "manage.py", "__init__.py"),
    *("piggycron.toml", "pyproject.toml", "requirements.txt", "pyvenv.cfg"),
)


@click.command()
@click.argument("directory")
@click.option("--older-than", required=True, metavar="AGE", help="Such as '36h' or '30 days'.")
@click.option("--age-from", type=click.Choice(["arrival", "modified"]), default="arrival")
@click.option("--pattern", multiple=True, metavar="GLOB", help="Delete only these.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Keep these.")
@click.option("--recursive/--no-recursive", default=True, help="Go into subfolders.")
@click.option("--max-size", metavar="SIZE", help="Then take the oldest until it fits, as in '2GB'.")
@click.option("--min-age", default="1h", metavar="AGE", help="Take nothing younger for the size.")
@click.option("--trash", metavar="FOLDER", help="Move files here, and do not delete them yet.")
@click.option("--trash-for", default="7 days", metavar="AGE", help="How long they stay there.")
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
    config = load_site().dispatcher.engine.origin.get("config") if any(sources()) else None
    if options["trash"] is not None:
        options["trash"] = absolute(options["trash"])
    try:
        sweep = delete_old_files(absolute(directory), patterns=pattern or None, **options)
        if config:
            check_spares_config(absolute(directory), config)
        elif root.obj is None:
            _refuse_a_project(absolute(directory))
        for result in sweep.legs(_print_path if listing else None):
            if progress:
                counts = f"{result.examined:,} looked at, {result.deleted:,} deleted"
                counts += f", {result.trashed:,} trashed" if result.trashed else ""
                click.echo(f"\r{counts}", nl=False, err=True)
    except (ValueError, OSError) as error:
        raise fail(error, MISTAKE) from None
    if progress:
        click.echo("\r\x1b[K", nl=False, err=True)
    if as_json:
        terminal.echo_json(vars(result))
    else:
        text = str(result).replace('age_from="modified"', "--age-from modified")
        click.echo(text.replace("known for older_than", "known for --older-than"))
    exit_if(result.errors or result.no_fit or result.no_room)


def _print_path(path: str) -> None:
    click.echo(printable(path))


def _refuse_a_project(directory: str) -> None:
    """With no site loaded, only file names can tell a site's folder from its uploads."""
    for name in _PROJECT_FILES:
        if os.path.lexists(os.path.join(directory, name)):
            raise ValueError(
                f"{directory!r} holds {name}, so it looks like a site's code. Name the uploads "
                "folder; if this is it, add --app or --config to say where the code is"
            )


def preview_task(task: str, as_json: bool) -> None:
    from .._preview import can_preview, preview

    if not can_preview(load_site(), find_task(task).name):
        raise fail(f"task {task!r} is not a cleanup, so it has no dry run", MISTAKE)
    files: list[str] = []
    try:
        result, _ = preview(load_site(), task, files.append if as_json else _print_path)
    except (ValueError, OSError) as error:
        raise fail(error, TROUBLE) from None
    if as_json:
        terminal.echo_json({"files": files, "result": result})
    else:
        click.echo(result)
