"""Taking one name of a file stamps the ctime of the others, which must not pass for an arrival."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from enum import IntEnum
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from ._disk import Directory
from ._rules import Rules
from ._saved_table import SavedTable
from ._table import Table
from ._twins import Twins
from ._walk import every_folder

if TYPE_CHECKING:
    from ._memory import Memory

_LOOK_AHEAD = 256
"""So many files share one write to the memory."""
_NOTICE_SECONDS = 2.0
"""A take begins within this time of its notice. As long again allows for a file server's clock."""


class _Notice(NamedTuple):
    ctime: float
    """The file's own, before our stamps."""
    links: int
    until: float
    """It holds if at most so many links are left, and the file has no later stamp."""
    untaken: float
    """A later stamp shows that this sweep has taken one of the file's names."""

    @property
    def is_settled(self) -> bool:
        """Whether it is from an earlier sweep, which saw the stamp that it had made."""
        return self.until == self.untaken


class _Fate(IntEnum):
    """What this process has done to a file with several names."""

    UNKNOWN = 0
    FORESEEN = 1
    """Its only notice was written ahead, so a stamp is somebody else's."""
    STAMPED = 2
    TAKEN = 3


class Stamps:
    """Each is announced to the memory before it is made, so a stop or a kill loses none."""

    def __init__(self, rules: Rules, memory: Memory, name: str, twins: Twins) -> None:
        self._rules, self._twins = rules, twins
        self._notices = SavedTable("dIdd", memory, name)
        self.in_use = bool(self._notices)
        """Whether it has a notice or has taken a name. If not, a file costs next to nothing."""
        self._announced: set[int] = set()
        self._announced_at = 0.0
        self._fates = Table("B")

    def announce(self, facts: os.stat_result, upcoming: Iterable[str], since: float = 0) -> None:
        """Before a name is taken. The paths of the next are read if the memory must be written.

        The names that are left get an age from `since`, if that is later than their own.
        """
        if self._twins.include(facts) and not self._rules.dry_run:
            self._announce(facts, upcoming, since, is_take=True)

    def announce_outside(self, facts: os.stat_result, upcoming: Iterable[str]) -> None:
        """Before a name is deleted from the trash, while another may still be in the folder."""
        if self._twins.include(facts) and not self._rules.dry_run:
            self._announce(facts, upcoming, 0, is_take=False)
            self._fates.put(_key(facts), _Fate.STAMPED)
            self.in_use = True

    def count(self, facts: os.stat_result) -> int:
        """The bytes that go with this name: none if another of the file's has gone before it."""
        is_counted = self.in_use and (
            self._fate(_key(facts)) == _Fate.TAKEN or self._untaken(facts) < facts.st_ctime
        )
        return 0 if is_counted else facts.st_size

    def note_taken(self, facts: os.stat_result, names: int = 1) -> None:
        if is_twin := self._twins.include(facts):
            self.in_use = True
            self._fates.put(_key(facts), _Fate.TAKEN)
        if self.in_use and not self._rules.dry_run and (row := self._notices.get(_key(facts))):
            links = max(0, facts.st_nlink - names) if is_twin else 0
            if self._rules.trash is None or not links:
                self._notices.put(_key(facts), row[0], links, *row[2:])

    def settle(self) -> None:
        """At the end of a sweep, keep the notices of files that still have a name in the folder."""
        if self._rules.dry_run or not self._notices:
            return
        notices = self._notices
        if any(notice.links and not notice.is_settled for notice in self._all_notices()):
            left = self._settle_files_left()
            notices.save_only((key, row) for key, row in notices.drain() if key in left)
        elif not all(notice.links for notice in self._all_notices()):
            notices.save_only((key, row) for key, row in notices.drain() if _Notice(*row).links)

    def date(self, facts: os.stat_result) -> float:
        date = self._rules.date(facts)
        return min(date, notice.ctime) if self.in_use and (notice := self._notice(facts)) else date

    def dates(self, files: Sequence[os.stat_result]) -> list[float]:
        return list(map(self.date, files)) if self.in_use else self._rules.dates(files)

    def _announce(
        self, facts: os.stat_result, upcoming: Iterable[str], since: float, *, is_take: bool
    ) -> None:
        own, is_fresh = _key(facts), time.time() < self._announced_at + _NOTICE_SECONDS
        if own in self._announced and is_fresh and since <= self._ctime(facts):
            return
        ahead = (file for file in self._look_at(upcoming) if stat.S_ISREG(file.st_mode))
        files = {_key(file): file for file in (facts, *filter(self._twins.include, ahead))}
        self._announced, self._announced_at = set(files), time.time()
        until = self._announced_at + 2 * _NOTICE_SECONDS
        for key, file in files.items():
            if not (self._fate(key) or self._notice(file)):
                self._fates.put(key, _Fate.FORESEEN)
            # Only a lost link shows that a stamp is ours, unless the file has such a stamp already.
            ctime = self._ctime(file)
            loses_link = self._rules.trash is None and ctime == file.st_ctime
            ctime = max(ctime, since) if key == own else ctime
            untaken = self._untaken(file) if is_take else math.inf
            self._notices.note(key, ctime, file.st_nlink - loses_link, until, untaken)
        self._notices.save()

    def _settle_files_left(self) -> Table:
        """It takes a walk of its own, since the sweep's has passed some by and looks at few."""
        left = Table()
        with suppress(OSError):
            for folder in every_folder(self._rules):
                for facts in _look_in(folder.directory, folder.files):
                    ctime, stamp = self._ctime(facts), facts.st_ctime
                    if ctime < stamp and self._fate(key := _key(facts)) != _Fate.FORESEEN:
                        left.put(key)
                        self._notices.put(key, ctime, facts.st_nlink, stamp, stamp)
        return left

    def _look_at(self, paths: Iterable[str]) -> Iterator[os.stat_result]:
        with suppress(OSError), closing(Directory(self._rules.root)) as root:
            yield from _look_in(root, islice(paths, _LOOK_AHEAD))

    def _fate(self, key: int) -> int:
        [fate] = self._fates.get(key) or [_Fate.UNKNOWN]
        return int(fate)

    def _all_notices(self) -> Iterator[_Notice]:
        return map(_Notice._make, self._notices.rows())

    def _notice(self, facts: os.stat_result) -> _Notice | None:
        """A new link, or a move back from the trash, is an arrival after all."""
        if (row := self._notices.get(_key(facts))) is None:
            return None
        notice = _Notice(*row)
        return notice if facts.st_nlink <= notice.links and facts.st_ctime <= notice.until else None

    def _ctime(self, facts: os.stat_result) -> float:
        return notice.ctime if (notice := self._notice(facts)) else facts.st_ctime

    def _untaken(self, facts: os.stat_result) -> float:
        return min(notice.untaken if (notice := self._notice(facts)) else math.inf, facts.st_ctime)


def _look_in(directory: Directory, paths: Iterable[str]) -> Iterator[os.stat_result]:
    for path in paths:
        with suppress(OSError):
            yield directory.lstat(path)


def _key(facts: os.stat_result) -> int:
    """Differs once the file is written to. A hash of whole numbers is the same in each process."""
    return hash((facts.st_ino, facts.st_size, facts.st_mtime_ns))
