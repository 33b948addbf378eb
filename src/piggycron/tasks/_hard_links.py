"""Files with several names: what a sweep must know of each, in a few bytes."""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Sequence

from ._oldest import Candidate
from ._rules import Rules
from ._table import Table

_NAMES = 2**32


class Links:
    """By inode: how many names a file has in the folder, and when the last was moved in."""

    def __init__(self) -> None:
        # Both in one number, since a second table would repeat every inode.
        self._table = Table[int]("Q")
        self._arrivals = array("d", [-math.inf])

    def add_name(self, inode: int) -> int:
        self._table[inode] = both = self._table[inode] + 1
        return both % _NAMES

    def names(self, inode: int) -> int:
        return self._table[inode] % _NAMES

    def forget_names(self) -> None:
        self._table.change_all(lambda both: both - both % _NAMES)

    def arrival(self, inode: int) -> float:
        return self._arrivals[self._table[inode] // _NAMES]

    def set_arrival(self, inode: int, arrival: float) -> None:
        if arrival != self._arrivals[-1]:
            self._arrivals.append(arrival)
        self._table[inode] = (len(self._arrivals) - 1) * _NAMES + self.names(inode)


def tag(path: str, inode: int) -> str:
    """A path that sorts beside the file's other names. No real one starts with a slash."""
    return f"/{inode}/{path}"


def untag(candidate: Candidate) -> tuple[int | None, str]:
    if (path := candidate[1])[0] != "/":
        return None, path
    _, inode, path = path.split("/", 2)
    return int(inode), path


class Stamps:
    """Taking one name stamps the ctime of the others, which must not pass for an arrival."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._ctimes = rules, Table[float]("d")

    def note(self, facts: os.stat_result, *, is_unlinked: bool) -> None:
        if facts.st_nlink > 1:
            key = _key(facts, facts.st_nlink - is_unlinked)
            self._ctimes[key] = self._ctime_before(facts) or facts.st_ctime

    def has(self, facts: os.stat_result) -> bool:
        """Whether another name of this file has been taken."""
        return bool(self._ctime_before(facts))

    def date(self, facts: os.stat_result) -> float:
        return min(self._rules.date(facts), self._ctime_before(facts) or math.inf)

    def dates(self, files: Sequence[os.stat_result]) -> list[float]:
        return list(map(self.date, files)) if self._ctimes else self._rules.dates(files)

    def _ctime_before(self, facts: os.stat_result) -> float:
        return self._ctimes[_key(facts, facts.st_nlink)] if self._ctimes else 0.0


def _key(facts: os.stat_result, links: int) -> int:
    """Differs once the file is written to, or a new upload is linked to it."""
    return hash((facts.st_ino, facts.st_size, facts.st_mtime_ns, links))
