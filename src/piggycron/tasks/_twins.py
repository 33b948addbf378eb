"""Which files have several names in the folder and its trash. Most hard links are in a backup."""

from __future__ import annotations

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from ._rules import Rules
from ._table import Table
from ._walk import every_folder

_DIGESTS = 2**32 - 5
"""Inodes are kept in four bytes. The few that clash pass for twins, which only costs a write."""
_BUCKETS = 61
"""Only one is counted at a time, since that takes ten times its memory."""


class Twins:
    """Takes a walk of its own when first asked, which reads the listings alone."""

    def __init__(self, rules: Rules, on_walked: Callable[[], object]) -> None:
        self._rules, self._on_walked = rules, on_walked
        self._twins: Table | None = None
        self._are_listed = True
        """Whether listings give the files' inodes. Those of an overlay file system may not."""

    def include(self, facts: os.stat_result) -> bool:
        if facts.st_nlink == 1:
            return False
        if self._twins is None:
            self._twins = self._find(facts.st_ino % _DIGESTS)
            self._on_walked()
        return facts.st_ino % _DIGESTS in self._twins or not self._are_listed

    def _find(self, known: int) -> Table:
        buckets: dict[int, array[int]] = defaultdict(lambda: array("I"))
        for inode in self._listed():
            buckets[inode % _BUCKETS].append(inode)
        self._are_listed, twins = known in buckets[known % _BUCKETS], Table()
        while buckets:
            for inode, names in Counter(buckets.popitem()[1]).items():
                if names > 1:
                    twins.put(inode)
        return twins

    def _listed(self) -> Iterator[int]:
        for root in filter(os.path.isdir, filter(None, (self._rules.root, self._rules.trash))):
            for folder in every_folder(self._rules._replace(root=root)):
                yield from _inodes_of(folder.batch)


def _inodes_of(entries: list[os.DirEntry[str]]) -> list[int]:
    inodes = []
    for entry in entries:
        try:
            inodes.append(entry.inode() % _DIGESTS)
        except OSError:  # on Windows, which must ask for each
            continue
    return inodes
