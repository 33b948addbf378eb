"""`delete_old_files`: what it accepts, and how it shares its time."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Literal

from .._model.durations import Duration, parse_duration
from .._model.spec import check_function
from .._model.text import PathLike, absolute_path, check_flag
from .._store import DATABASE_FILE
from .._system.log import logger
from .._system.testruns import PRETENDED, is_pretending
from .._worker.run import current_run
from ._globs import compile_exclude, compile_patterns
from ._sweep import CleanupResult, Rules, Sweep

if TYPE_CHECKING:
    from pathlib import Path

_LEG_SECONDS = 0.5


def delete_old_files(
    directory: PathLike,
    *,
    older_than: Duration,
    age_from: Literal["arrival", "modified"] = "arrival",
    patterns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    keep: Callable[[Path], object] | None = None,
    recursive: bool = True,
    dry_run: bool = False,
) -> Cleanup:
    """Delete the regular files under `directory` that arrived more than `older_than` ago."""
    root = absolute_path("directory", directory)
    _refuse_if_precious(root)
    if age_from not in ("arrival", "modified"):
        raise ValueError(f"age_from={age_from!r} must be 'arrival' or 'modified'")
    if keep is not None:
        check_function("keep", keep)
    rules = Rules(
        age=parse_duration("older_than", older_than, allow_bare_m=False),
        by_arrival=age_from == "arrival",
        wanted=None if patterns is None else compile_patterns(patterns),
        excluded=compile_exclude(exclude, os.path.basename(root)),
        keep=keep,
        recursive=check_flag("recursive", recursive),
        dry_run=check_flag("dry_run", dry_run),
    )
    return Cleanup(root, rules, repr((rules.age, age_from, rules.recursive, rules.dry_run)))


class Cleanup:
    __name__ = "delete_old_files"

    def __init__(self, root: str, rules: Rules, terms: str) -> None:
        # What was saved under other terms, such as that a folder was old, counts for nothing.
        self._step_name = f"sweep {root} {terms}"
        self._root = root
        self._rules = rules

    def __call__(self) -> CleanupResult:
        if is_pretending():
            return CleanupResult(dry_run=True, note=PRETENDED)
        *_, result = self.legs()
        if result.errors:
            logger().warning("cleanup of %r: %s", self._root, result)
        return result

    def as_dry_run(self) -> Cleanup:
        return Cleanup(self._root, self._rules._replace(dry_run=True), "")

    def legs(self, on_delete: Callable[[str], object] | None = None) -> Iterator[CleanupResult]:
        """Sweep in short legs, yielding the one result as it grows.

        In a run each leg is a step, so a sweep that is stopped or killed goes on where it was.
        """
        _refuse_if_precious(self._root)  # a symlink may point elsewhere by now
        run = None
        with suppress(RuntimeError):
            run = current_run()
        with closing(Sweep(self._root, self._rules, time.time(), on_delete)) as sweep:
            while not sweep.finished:
                if run is None:
                    sweep.advance(_LEG_SECONDS)
                else:
                    sweep.adopt(run.step(self._step_name, _leg_of_run, sweep))
                yield sweep.result


def _leg_of_run(sweep: Sweep) -> object:
    state = sweep.advance(_LEG_SECONDS)
    # Or the disk would fill while every monitor stayed green.
    if sweep.finished and sweep.result.errors and not sweep.result.deleted:
        raise OSError(str(sweep.result))
    return state


def _refuse_if_precious(root: str) -> None:
    import pwd

    real = os.path.realpath(root)
    homes = [os.path.expanduser("~")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    precious = {
        "the whole file system": [os.sep],
        "the home folder": homes,
        "this Python or its virtual environment": [sys.prefix, sys.base_prefix],
        "the running app's code": _code_folders(root, real),
    }
    for what, paths in precious.items():
        if holds(real, *paths):
            raise ValueError(f"directory={root!r} holds {what}; name the uploads folder itself")
    if os.path.lexists(os.path.join(real, DATABASE_FILE)):
        raise ValueError(f"directory={root!r} is a piggycron store; keep the store elsewhere")


def holds(folder: str, *paths: str) -> bool:
    inside = os.path.realpath(folder).rstrip(os.sep) + os.sep
    return any((os.path.realpath(path) + os.sep).startswith(inside) for path in paths)


def _code_folders(*roots: str) -> set[str]:
    # Servers load a site's first file in ways that leave it out of sys.modules.
    files = []
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        files.append(frame.f_globals.get("__file__"))
    for module in list(sys.modules.values()):
        if type(module) is type(sys):
            files.append(module.__dict__.get("__file__"))
    # Resolving the folder of each installed module is slow, and those hold no links to the root.
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep + "lib", "<")
    return {
        os.path.dirname(os.path.abspath(file))
        for file in files
        if isinstance(file, str) and (file.startswith(roots) or not file.startswith(installed))
    }
