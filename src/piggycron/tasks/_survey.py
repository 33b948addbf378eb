"""Choosing for `max_size`: what the folder holds, and which files would go first."""

from __future__ import annotations

import os
from itertools import compress

from ._hard_links import Links, tag
from ._oldest import LAST, Candidate, Oldest
from ._rules import Rules
from ._stamps import Stamps
from ._walk import Folder


class Survey:
    """A file's names stand together in line. If fewer come than were counted, one must stay."""

    def __init__(self, rules: Rules, now: float, stamps: Stamps) -> None:
        self._rules, self._now, self._stamps = rules, now, stamps
        self._newest = now - rules.min_age
        self.size = self.young = 0
        self.oldest = Oldest()
        self.links = Links()
        self.is_scattered = False
        """Whether some file's names stand apart in line. Another walk brings them together."""
        self.doubtful: set[tuple[str, ...]] = set()
        """Folders that may have just been moved in. Their files keep a place in line, and stay."""

    def again(self, after: Candidate) -> Survey:
        """An empty one for the next walk. This one gives up its lists, or memory would add up."""
        self.oldest = Oldest()
        self.links.forget_names()
        survey = Survey(self._rules, self._now, self._stamps)
        survey.oldest, survey.links = Oldest(after), self.links
        return survey

    def add_kept(self, facts: os.stat_result) -> None:
        if self._rules.max_size is not None:
            self.size += self._count(facts)

    def add(self, folder: Folder, names: list[str], files: list[os.stat_result]) -> None:
        """By whole columns: a call for each file would double the time of the sweep."""
        rules, newest, prefix = self._rules, self._newest, folder.prefix
        sizes = counted = [facts.st_size for facts in files]
        if has_links := bool([facts for facts in files if facts.st_nlink > 1]):
            counted = list(map(self._count, files))
        self.size += sum(counted)
        if folder.is_protected or not files:
            return
        if (earliest := folder.arrival.earliest) >= newest:
            self.young += sum(counted)
            return
        if folder.arrival.latest >= newest:
            self.doubtful.add(folder.names)
        dates = self._stamps.dates(files)
        if max(dates) >= newest or rules.wanted or rules.excluded:
            free = [not rules.protects_file(folder.names, name) for name in names]
            rows = compress(zip(dates, counted, strict=True), free)
            self.young += sum([size for date, size in rows if date >= newest])
            free = [is_free and date < newest for is_free, date in zip(free, dates, strict=True)]
            dates, sizes = list(compress(dates, free)), list(compress(sizes, free))
            names, files = list(compress(names, free)), list(compress(files, free))
        paths = [prefix + name for name in names]
        for at, facts in enumerate(files if has_links else ()):
            if facts.st_nlink > 1:
                paths[at] = tag(paths[at], facts.st_ino)
                dates[at] = self._shared_date(facts.st_ino, dates[at], earliest)
        if dates and min(dates) < earliest:
            dates = [date if date > earliest else earliest for date in dates]
        self.oldest.add(dates, paths, sizes)

    def _count(self, facts: os.stat_result) -> int:
        """Returns by how much this name makes the folder grow."""
        is_counted = facts.st_nlink > 1 and self.links.add_name(facts.st_ino) > 1
        return 0 if is_counted else facts.st_size

    def _shared_date(self, inode: int, date: float, arrival: float) -> float:
        """A file is as new as the name whose folder was moved in last."""
        if (date := max(date, self.links.arrival(inode))) < arrival:
            self.links.set_arrival(inode, date := arrival)
            self.is_scattered |= self.links.names(inode) > 1
        return date

    @property
    def has_all(self) -> bool:
        return self.oldest.last == LAST
