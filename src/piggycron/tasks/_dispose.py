"""Disposing: of a chosen file, if `keep` agrees, and of the folder that it leaves empty."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence

from ._disk import Directory, is_gone, is_in_use, is_same_file
from ._result import CleanupResult
from ._room import is_out_of_room, why_no_room
from ._rules import Rules
from ._trash import Spared, Trash
from ._walk import Folder

OnFile = Callable[[str, bool], object]
"""Gets the path of a file that has gone, and whether it went from the trash."""

_MOST_LINKED_FILES = 20_000


class Disposer:
    def __init__(
        self, rules: Rules, result: CleanupResult, trash: Trash | None, on_file: OnFile | None
    ) -> None:
        self._rules, self._result, self._trash, self._on_file = rules, result, trash, on_file
        self._keep = None
        if rules.keep is not None:
            from ._keep import Keep

            self._keep = Keep(rules.keep, rules.root, result)
        self._lacked_room = False
        self._link_dates: dict[tuple[int, ...], float] = {}

    def date(self, facts: os.stat_result) -> float:
        """As the rules have it, but for the stamp that taking a hard link puts on the others."""
        return self._link_dates.get(_link_key(facts, facts.st_nlink)) or self._rules.date(facts)

    def take(self, directory: Directory, names: Sequence[str], facts: os.stat_result) -> bool:
        """Whether the file at the path `names`, which lies in `directory`, has gone."""
        result = self._result
        try:
            if self._keep is not None and self._is_kept(directory, names, facts):
                return False
            if self._trash is None:
                if not result.dry_run:
                    directory.unlink(names[-1])
                result.deleted += 1
                result.bytes_freed += facts.st_size
            else:
                if not result.dry_run:
                    self._trash.put(directory, names, facts)
                result.trashed += 1
                result.bytes_trashed += facts.st_size
        except OSError as error:
            if is_gone(error) and not directory.has(names[-1]):
                return True
            self._note("/".join(names), error)
            self._lacked_room |= is_out_of_room(error)
            result.bytes_stuck += facts.st_size
            return False
        if facts.st_nlink > 1 and len(self._link_dates) < _MOST_LINKED_FILES:
            links_left = facts.st_nlink - 1 if self._trash is None else facts.st_nlink
            self._link_dates[_link_key(facts, links_left)] = self.date(facts)
        if self._on_file is not None:
            self._on_file("/".join(names), False)
        return True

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

    def _note(self, path: str, error: OSError) -> None:
        if is_in_use(error):
            self._result.in_use += 1
        else:
            self._result.add_error(path, error.strerror)

    def _is_kept(self, directory: Directory, names: Sequence[str], facts: os.stat_result) -> bool:
        assert self._keep is not None
        try:
            if self._keep.wants(names):
                return True
        except Exception as error:
            self._result.add_error("/".join(names), f"kept, since keep= raised {error!r:.100}")
            self._result.bytes_stuck += facts.st_size
            return True
        # A new upload may have taken the name while we asked.
        return not is_same_file(facts, directory.lstat(names[-1]))


def _link_key(facts: os.stat_result, links: int) -> tuple[int, ...]:
    """Differs once the file is written to, or a new upload is linked to it."""
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, links
