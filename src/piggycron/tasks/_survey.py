"""Choosing for `max_size`: what the folder holds, and which files would go first."""

from __future__ import annotations

import json
import os
import time
from itertools import compress, islice
from typing import Any

from ._oldest import LAST, Candidate, Oldest
from ._rules import Rules
from ._walk import Folder

_SAVED_CANDIDATES = 10_000
_SAVED_CHARACTERS = 600_000
_STALE_AFTER = 3600


class Survey:
    def __init__(self, rules: Rules, now: float, after: Candidate) -> None:
        self._rules, self._after = rules, after
        self._newest = now - rules.min_age
        self.size = self.young = 0
        self.oldest = Oldest(after)

    def add(self, folder: Folder, names: list[str], files: list[os.stat_result]) -> None:
        """By whole columns: a call for each file would double the time of the sweep."""
        rules, newest, prefix = self._rules, self._newest, folder.prefix
        sizes = [facts.st_size for facts in files]
        self.size += sum(sizes)
        if folder.is_protected or not files:
            return
        if folder.arrival.latest >= newest:
            self.young += sum(sizes)
            return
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

    def as_text(self, label: object, place: list[Any]) -> str:
        """An unfinished survey, with only its very oldest candidates."""
        rows, room = [], _SAVED_CHARACTERS
        for row in islice(self.oldest, _SAVED_CANDIDATES):
            rows.append(row)
            if (room := room - len(json.dumps(row))) < 0:
                break
        is_cut = room < 0 or len(rows) == _SAVED_CANDIDATES
        last = rows[-1] if is_cut else self.oldest.last
        return json.dumps([label, time.time(), place, self.size, self.young, last, rows])

    def take_over(self, label: object, text: str | None) -> list[Any]:
        """Go on from `as_text`, if that is fresh and has this label. Returns its place."""
        if text is None:
            return []
        saved_label, saved_at, place, size, young, last, rows = json.loads(text)
        if saved_label != label or not 0 <= time.time() - saved_at < _STALE_AFTER:
            return []
        self.size, self.young = size, young
        self.oldest = Oldest(self._after, tuple(last))
        if rows:
            self.oldest.add(*zip(*rows, strict=True))
        return list(place)

    @property
    def has_all(self) -> bool:
        return self.oldest.last == LAST
