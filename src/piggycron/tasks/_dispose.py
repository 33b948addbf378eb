"""Disposing: of a chosen file, unless it is wanted, and of the folder that it leaves empty."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from ._aliases import Aliases, Names
from ._disk import Directory, is_gone, is_in_use, is_same_file
from ._linked_excludes import LinkedExcludes
from ._result import CleanupResult
from ._room import is_out_of_room, why_no_room
from ._rules import Rules
from ._stamps import Stamps
from ._trash import Spared, Trash
from ._walk import Folder

OnFile = Callable[[str, bool], object]
"""Gets the path of a file that has gone, and whether it went from the trash."""
Opener = Callable[[Names], Directory]


class Disposer:
    def __init__(
        self,
        rules: Rules,
        result: CleanupResult,
        trash: Trash | None,
        aliases: Aliases,
        stamps: Stamps,
        on_file: OnFile | None,
    ) -> None:
        self._rules, self._result, self._trash, self._on_file = rules, result, trash, on_file
        self._stamps = stamps
        self._linked_excludes = None
        if rules.excluded is not None:
            self._linked_excludes = LinkedExcludes(rules.excluded, aliases)
        self._keep = None
        if rules.keep is not None:
            from ._keep import Keep

            self._keep = Keep(rules.keep, rules.root, aliases, result)
        self._may_spare = rules.keep is not None or rules.excluded is not None
        self._lacked_room = False

    def take(
        self,
        open_folder: Opener,
        paths: Sequence[Names],
        facts: os.stat_result,
        upcoming: Iterable[str],
        since: float = 0,
    ) -> bool:
        """Whether these names of one file have gone. All are checked before any is taken."""
        if self._may_spare and self._is_spared(paths, facts):
            return False
        self._stamps.announce(facts, upcoming, since)
        has_others = len(paths) > 1
        for path in paths if self._may_spare or facts.st_nlink > 1 else ():
            try:
                if not _is_ready(open_folder(path[:-1]), path[-1], facts, has_others):
                    return False
            except OSError as error:
                return self._give_up(path, facts, error)
        size = self._stamps.count(facts)
        for path in paths:
            try:
                is_taken = self._remove(open_folder(path[:-1]), path, facts, size)
            except OSError as error:
                return self._give_up(path, facts, error)
            if is_taken and self._on_file is not None:
                self._on_file("/".join(path), False)
            size = 0
        self._stamps.note_taken(facts, len(paths))
        return True

    def spares(self, path: Names) -> bool | str:
        """Whether `keep` or an excluded link wants the file, or else why that cannot be told."""
        return self._is_excluded(path) or (self._keep is not None and self._keep.ask(path))

    def empty_trash(self, now: float) -> Iterator[None]:
        """Yields after each file."""
        if self._trash is None:
            return
        for path, outcome in self._trash.empty(now, self._result.dry_run):
            if isinstance(outcome, OSError):
                self._note(f"(trash) {path}", outcome)
            elif outcome is Spared.CHANGED:
                self._result.changed_in_trash += 1
            elif isinstance(outcome, int):
                self._result.deleted += 1
                self._result.bytes_freed += outcome
                if self._on_file is not None:
                    self._on_file(path, True)
            yield
        self._result.abandoned_day = self._trash.abandoned_day(now)

    def check_room(self) -> None:
        result, trash = self._result, self._trash
        if trash is not None and (self._lacked_room or result.trashed or trash.entries):
            result.no_room = why_no_room(
                trash.path, was_refused=self._lacked_room, dry_run=result.dry_run
            )

    def remove_folder(self, folder: Folder, parent: Folder) -> None:
        if self._is_excluded(folder.names):
            return
        try:
            if not self._result.dry_run:
                parent.directory.rmdir(folder.names[-1])
        except OSError as error:
            is_filled = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
            if not (is_filled or is_gone(error) or is_in_use(error)):
                self._result.add_error("/".join(folder.names), error.strerror)
        else:
            parent.gone += 1
            self._result.folders_removed += 1

    def _is_excluded(self, path: Names) -> bool:
        return self._linked_excludes is not None and self._linked_excludes.cover(path)

    def _note(self, path: str, error: OSError) -> None:
        if is_in_use(error):
            self._result.in_use += 1
        else:
            self._result.add_error(path, error.strerror)

    def _is_spared(self, paths: Sequence[Names], facts: os.stat_result) -> bool:
        doubts = {}
        for path in paths:
            if (answer := self.spares(path)) is True:
                return True
            if answer:
                doubts["/".join(path)] = answer
        for doubt in doubts.items():
            self._result.add_error(*doubt)
        if doubts:
            self._result.bytes_stuck += facts.st_size
        return bool(doubts)

    def _remove(self, directory: Directory, path: Names, facts: os.stat_result, size: int) -> bool:
        """False if it had gone already."""
        result = self._result
        try:
            if self._trash is None:
                if not result.dry_run:
                    directory.unlink(path[-1])
                result.deleted += 1
                result.bytes_freed += size
            else:
                if not result.dry_run:
                    self._trash.put(directory, path, facts)
                result.trashed += 1
                result.bytes_trashed += size
        except OSError as error:
            if is_gone(error) and not directory.has(path[-1]):
                return False
            raise
        return True

    def _give_up(self, path: Names, facts: os.stat_result, error: OSError) -> bool:
        self._note("/".join(path), error)
        self._lacked_room |= is_out_of_room(error)
        self._result.bytes_stuck += facts.st_size
        return False


def _is_ready(directory: Directory, name: str, facts: os.stat_result, has_others: bool) -> bool:
    """A new upload may have taken the name while the sweep was making up its mind."""
    if has_others and not directory.is_writable():
        raise OSError(errno.EACCES, "its folder cannot be written")
    with suppress(FileNotFoundError):
        return is_same_file(facts, directory.lstat(name))
    return True
