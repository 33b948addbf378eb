"""Choosing for `max_size`: what the folder holds, and which files would go first."""

from __future__ import annotations

import os
from itertools import compress

from ._hard_links import HardLinks
from ._oldest import LAST, Candidate, Oldest
from ._rules import Rules
from ._walk import Folder


class Survey:
    def __init__(self, rules: Rules, now: float, after: Candidate) -> None:
        self._rules = rules
        self._newest = now - rules.min_age
        self.size = self.young = 0
        self.oldest = Oldest(after)
        self.hard_links = HardLinks()
        self.doubtful: set[str] = set()
        """Folders that may have just been moved in. Their files keep a place in line, and stay."""

    def add_kept(self, facts: os.stat_result) -> None:
        if self._rules.max_size is not None:
            self.size += self.hard_links.add(facts)
            self.hard_links.pin(facts)

    def add(self, folder: Folder, names: list[str], files: list[os.stat_result]) -> None:
        """By whole columns: a call for each file would double the time of the sweep."""
        rules, newest, prefix = self._rules, self._newest, folder.prefix
        sizes = [facts.st_size for facts in files]
        self.size += sum(sizes)
        if [facts for facts in files if facts.st_nlink > 1]:
            self._count_links_once(folder, names, files)
        if folder.is_protected or not files:
            return
        if folder.arrival.earliest >= newest:
            self.young += sum(sizes)
            return
        if folder.arrival.latest >= newest:
            self.doubtful.add(prefix)
        dates = rules.dates(files)
        if max(dates) >= newest or rules.wanted or rules.excluded:
            free = [not rules.protects_file(folder.names, name) for name in names]
            rows = compress(zip(dates, sizes, strict=True), free)
            self.young += sum([size for date, size in rows if date >= newest])
            free = [is_free and date < newest for is_free, date in zip(free, dates, strict=True)]
            dates, sizes = list(compress(dates, free)), list(compress(sizes, free))
            names = list(compress(names, free))
        if dates and min(dates) < (earliest := folder.arrival.earliest):
            dates = [date if date > earliest else earliest for date in dates]
        self.oldest.add(dates, [prefix + name for name in names], sizes)

    def _count_links_once(
        self, folder: Folder, names: list[str], files: list[os.stat_result]
    ) -> None:
        all_stay = folder.is_protected or folder.arrival.earliest >= self._newest
        for name, facts in zip(names, files, strict=True):
            self.size += self.hard_links.add(facts) - facts.st_size
            if all_stay or self._rules.protects_file(folder.names, name):
                self.hard_links.pin(facts)

    @property
    def has_all(self) -> bool:
        return self.oldest.last == LAST
