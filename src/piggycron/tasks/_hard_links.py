"""Files with several names: what a survey must know of each, in a few bytes."""

from __future__ import annotations

import math
from array import array

from ._oldest import Candidate
from ._table import Row, Table

_TAG = "\x01//"
"""No real path starts so. It sorts first, so a name that loses its tag is still to come."""


class Links:
    """By inode: how many names a file has in the folder, and when the last was moved in."""

    def __init__(self) -> None:
        self._table = Table("II")
        self._arrivals = array("d", [-math.inf])
        """The table has a place in this list, which takes half the memory of a time."""

    def add_name(self, inode: int) -> int:
        names, place = self._row(inode)
        self._table.put(inode, names + 1, place)
        return int(names) + 1

    def names(self, inode: int) -> int:
        return int(self._row(inode)[0])

    def forget_names(self) -> None:
        for inode, (_, place) in self._table.drain():
            if place:
                self._table.put(inode, 0, place)

    def arrival(self, inode: int) -> float:
        return float(self._arrivals[self._row(inode)[1]])

    def set_arrival(self, inode: int, arrival: float) -> None:
        if arrival != self._arrivals[-1]:
            self._arrivals.append(arrival)
        self._table.put(inode, self.names(inode), len(self._arrivals) - 1)

    def _row(self, inode: int) -> Row:
        return self._table.get(inode) or (0, 0)


def tag(path: str, inode: int) -> str:
    """A path that sorts beside the file's other names."""
    return f"{_TAG}{inode}/{path}"


def untag(candidate: Candidate) -> tuple[int | None, str]:
    if not (path := candidate[1]).startswith(_TAG):
        return None, path
    inode, path = path.removeprefix(_TAG).split("/", 1)
    return int(inode), path
