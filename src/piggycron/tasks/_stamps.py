"""Taking one name of a file stamps the ctime of the others, which must not pass for an arrival."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING

from ._disk import Directory
from ._rules import Rules
from ._saved_table import SavedTable
from ._table import Table

if TYPE_CHECKING:
    from ._memory import Memory

_LOOK_AHEAD = 256
"""So many files share one write to the memory."""
_NOTICE_SECONDS = 2.0
"""A take begins within this time of its notice. As long again allows for a file server's clock."""


class Stamps:
    """Each is announced to the memory before it is made, so a stop or a kill loses none."""

    def __init__(self, rules: Rules, memory: Memory, name: str) -> None:
        self._rules = rules
        self._notices = SavedTable("dII", memory, name)
        """A file's ctime before. It holds if at most so many links are left, up to such a time."""
        self.in_use = bool(self._notices)
        """Whether any name has been taken. Until then, a file costs next to nothing here."""
        self._announced: set[int] = set()
        self._announced_at = 0.0
        self._taken = Table()

    def announce(self, facts: os.stat_result, upcoming: Iterable[str], since: float = 0) -> None:
        """Before a name is taken. The paths of the next are read if the memory must be written.

        The names that are left get an age from `since`, if that is later than their own.
        """
        if facts.st_nlink == 1 or self._rules.dry_run:
            return
        own, is_fresh = _key(facts), time.time() < self._announced_at + _NOTICE_SECONDS
        if own in self._announced and is_fresh and since <= self._ctime(facts):
            return
        files = {_key(file): file for file in (facts, *self._look_at(upcoming)) if _is_linked(file)}
        self._announced, self._announced_at = set(files), time.time()
        until = math.ceil(self._announced_at + 2 * _NOTICE_SECONDS)
        for key, file in files.items():
            # Only a lost link shows that a stamp is ours, unless the file has such a stamp already.
            ctime = self._ctime(file)
            loses_link = self._rules.trash is None and ctime == file.st_ctime
            ctime = max(ctime, since) if key == own else ctime
            self._notices.note(key, ctime, file.st_nlink - loses_link, until)
        self._notices.save()

    def count(self, facts: os.stat_result) -> int:
        """The bytes that go with this name: none if another of the file's has gone before it."""
        if self.in_use and (_key(facts) in self._taken or self._ctime(facts) < facts.st_ctime):
            return 0
        return facts.st_size

    def note_taken(self, facts: os.stat_result, names: int = 1) -> None:
        if facts.st_nlink > 1:
            self.in_use = True
            self._taken.put(key := _key(facts))
            if self._rules.trash is None and (notice := self._notices.get(key)):
                self._notices.put(key, notice[0], max(0, facts.st_nlink - names), notice[2])

    def forget(self, before: float = math.inf) -> None:
        if self._notices and not self._rules.dry_run:
            rows = self._notices.drain()
            self._notices.save_only((key, row) for key, row in rows if row[2] >= before)

    def date(self, facts: os.stat_result) -> float:
        date = self._rules.date(facts)
        return min(date, self._ctime(facts)) if self.in_use else date

    def dates(self, files: Sequence[os.stat_result]) -> list[float]:
        return list(map(self.date, files)) if self.in_use else self._rules.dates(files)

    def _look_at(self, paths: Iterable[str]) -> Iterator[os.stat_result]:
        with suppress(OSError), closing(Directory(self._rules.root)) as root:
            for path in islice(paths, _LOOK_AHEAD):
                with suppress(OSError):
                    yield root.lstat(path)

    def _ctime(self, facts: os.stat_result) -> float:
        """A new link, or a move back from the trash, is an arrival after all."""
        if notice := self._notices.get(_key(facts)):
            ctime, links, until = notice
            if facts.st_nlink <= links and facts.st_ctime <= until:
                return float(ctime)
        return facts.st_ctime


def _is_linked(facts: os.stat_result) -> bool:
    return facts.st_nlink > 1 and stat.S_ISREG(facts.st_mode)


def _key(facts: os.stat_result) -> int:
    """Differs once the file is written to. A hash of whole numbers is the same in each process."""
    return hash((facts.st_ino, facts.st_size, facts.st_mtime_ns))
