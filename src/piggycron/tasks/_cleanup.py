"""`delete_old_files`: what it accepts, and how it shares its time."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from .._model.durations import Duration, parse_duration
from .._model.spec import check_function
from .._model.text import PathLike, absolute_path, check_flag
from .._system.log import logger
from .._system.testruns import PRETENDED, is_pretending
from .._worker.current import active_run
from ._globs import check_globs, compile_exclude, compile_patterns
from ._places import check_directory, check_trash, holds
from ._rules import Rules
from ._sizes import parse_size

if TYPE_CHECKING:
    from pathlib import Path

    from .._worker.run import Run
    from ._dispose import OnFile
    from ._memory import FileMemory, Memory
    from ._result import CleanupResult
    from ._sweep import Sweep

__all__ = ["Cleanup", "delete_old_files", "holds"]

_LEG_SECONDS = 0.5


def delete_old_files(
    directory: PathLike,
    *,
    older_than: Duration,
    age_from: Literal["arrival", "modified"] = "arrival",
    patterns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    keep: Callable[[Path], object] | type[Callable[[Path], object]] | None = None,
    recursive: bool = True,
    dry_run: bool = False,
    max_size: str | int | None = None,
    min_age: Duration = "1h",
    trash: PathLike | None = None,
    trash_for: Duration = "7 days",
) -> Cleanup:
    """Delete the regular files under `directory` that arrived more than `older_than` ago.

    With `max_size`, the oldest of the rest then go until the folder fits, but none younger than
    `min_age`. With `trash`, files are moved there, and deleted after `trash_for`.
    """
    root = absolute_path("directory", directory)
    if age_from not in ("arrival", "modified"):
        raise ValueError(f"age_from={age_from!r} must be 'arrival' or 'modified'")
    if keep is not None:
        check_function("keep", keep)
    wanted = () if patterns is None else check_globs("patterns", patterns)
    excluded = check_globs("exclude", exclude)
    rules = Rules(
        root=root,
        older_than=parse_duration("older_than", older_than, allow_bare_m=False),
        by_arrival=age_from == "arrival",
        patterns=wanted,
        exclude=excluded,
        wanted=None if patterns is None else compile_patterns(wanted),
        excluded=compile_exclude(excluded, os.path.basename(root)),
        keep=keep,
        recursive=check_flag("recursive", recursive),
        dry_run=check_flag("dry_run", dry_run),
        max_size=None if max_size is None else parse_size("max_size", max_size),
        min_age=parse_duration("min_age", min_age, allow_bare_m=False),
        trash=None if trash is None else absolute_path("trash", trash),
        trash_for=parse_duration("trash_for", trash_for, allow_bare_m=False),
    )
    _check_places(rules)
    return Cleanup(rules)


class Cleanup:
    __name__ = "delete_old_files"
    needs_no_commit = True

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    @cached_property
    def _own_memory(self) -> FileMemory:
        from ._memory import FileMemory

        return FileMemory(self._rules.root, read_only=self._rules.dry_run)

    def __call__(self) -> CleanupResult:
        from ._result import CleanupResult

        if is_pretending(self._rules.root):
            return CleanupResult(dry_run=True, note=PRETENDED, is_final=True)
        if (run := active_run.get()) is None:
            *_, result = self.legs()
            if _is_too_full(result):
                raise OSError(str(result))
        else:
            result = self._sweep_in(run)
        if result.errors or result.not_remembered:
            logger().warning("cleanup of %r: %s", self._rules.root, result)
        return result

    def as_dry_run(self) -> Cleanup:
        return Cleanup(self._rules._replace(dry_run=True))

    def legs(
        self, on_file: Callable[[str], object] | None = None, memory: Memory | None = None
    ) -> Generator[CleanupResult, None, None]:
        """Sweep outside a run, in short legs, yielding the one result as it grows."""

        def report(path: str, from_trash: bool) -> None:
            if on_file is not None and not from_trash:
                on_file(path)

        with closing(self._begin(memory or self._own_memory, report)) as sweep:
            while not sweep.result.is_final:
                sweep.advance(_LEG_SECONDS)
                if memory is None and (sweep.result.in_doubt or sweep.result.no_fit):
                    sweep.result.not_remembered = self._own_memory.trouble
                yield sweep.result

    def _sweep_in(self, run: Run) -> CleanupResult:
        """Each leg is a step, so a sweep that is stopped or killed goes on where it was."""
        from ._record import Record

        # What was saved under other rules has another name, and so counts for nothing.
        step = f"sweep {self._rules.root} {self._rules.fingerprint()}"
        with closing(Record(run.log, self._rules)) as record:
            while True:
                with closing(self._begin(run, record.add)) as sweep:
                    while not sweep.result.is_final:
                        sweep.adopt(run.step(step, sweep.advance, _LEG_SECONDS))
                        record.flush()
                if not _has_failed(sweep.result):
                    return sweep.result
                # Else it was an earlier attempt that failed, and this one starts again.
                if sweep.has_advanced:
                    raise OSError(str(sweep.result))

    def _begin(self, memory: Memory, on_file: OnFile) -> Sweep:
        from ._sweep import Sweep

        _check_places(self._rules)  # a symlink may point elsewhere by now
        return Sweep(self._rules, memory, on_file)


def _check_places(rules: Rules) -> None:
    check_directory(rules.root)
    if rules.trash is not None:
        check_trash(rules.trash, rules.root)


def _has_failed(result: CleanupResult) -> bool:
    # Errors count if nothing went, or the disk would fill while every monitor stayed green.
    taken = result.trashed if result.trash_for else result.deleted
    return _is_too_full(result) or bool(result.errors and not taken)


def _is_too_full(result: CleanupResult) -> bool:
    return bool(result.no_fit or result.no_room) and not result.dry_run
