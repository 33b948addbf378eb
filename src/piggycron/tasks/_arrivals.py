"""When each subfolder came to be where it is.

Moving a folder stamps its own ctime and its parent's, and none of its files'. The next upload or
chmod overwrites those stamps, so a cleanup remembers what they said when it first saw the folder.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ._saved_table import SavedTable
from ._table import Row

if TYPE_CHECKING:
    from ._memory import Memory

_SWEEP = 0
"""The key of the row that holds when the last sweep began."""
_MOST_MISSES = 8
"""A sweep with stops may pass a folder by, so only so many of them show that it has gone."""
_SAME_MOMENT = 0.02
_MOST_EARLY_SAVES = 32


class Arrival(NamedTuple):
    """Files are safe until `latest` is old enough, and `earliest` gives their place in line."""

    earliest: float = 0.0
    latest: float = 0.0


class Arrivals:
    def __init__(self, memory: Memory, root: os.stat_result, exclude: object) -> None:
        # By inode, since the path to one uploads folder may change with each release.
        self._folders = SavedTable("ddHB", memory, f"subfolders of {root.st_ino}")
        """The arrival, the scope, and the sweeps that have ended since the folder was seen."""
        # Cleanups that share a task and a folder must not forget what only the other one walks.
        self._scope = zlib.crc32(ascii(exclude).encode()) & 0xFFFF
        self._swept_at, *_ = self._folders.get(_SWEEP) or [0.0]
        self._early_saves = 0

    def of(self, path: str, folder: os.stat_result, parent: os.stat_result) -> Arrival:
        key = zlib.crc32(path.encode(errors="surrogatepass")) << 32 ^ folder.st_ino
        if row := self._folders.get(key):
            earliest, latest, _, misses = row
            if is_news := (moved_at := _moved_at(folder, parent)) > latest:
                earliest = latest = moved_at
            is_news |= misses >= _MOST_MISSES // 2
        else:
            (earliest, latest), is_news = self._estimate(folder, parent), True
        if is_news:  # another run will not have seen it itself
            self._folders.note(key, earliest, latest, self._scope, 1)
        self._folders.put(key, earliest, latest, self._scope, 0)
        return Arrival(earliest, latest)

    def _estimate(self, folder: os.stat_result, parent: os.stat_result) -> Arrival:
        # Not the parent's mtime, which rsync and cp -a set back.
        latest = min(folder.st_ctime, parent.st_ctime)
        moved_last = folder.st_ctime_ns > folder.st_mtime_ns
        if moved_last and folder.st_ctime - latest < _SAME_MOMENT:
            return Arrival(latest, latest)
        return Arrival(self._swept_at if latest > self._swept_at else 0.0, latest)

    def end_sweep(self, began: float, *, saw_all: bool) -> None:
        self._swept_at = began
        self._folders.put(_SWEEP, began, began, self._scope, 0)
        self._folders.save_only(self._still_there(1 if saw_all else _MOST_MISSES))

    def _still_there(self, most_misses: int) -> Iterator[tuple[int, Row]]:
        for key, (*arrival, scope, misses) in self._folders.drain():
            is_ours = scope == self._scope
            if not is_ours or misses < most_misses:
                yield key, (*arrival, scope, misses + is_ours)

    def save_early(self) -> None:
        """Before a folder is changed, or after a kill the sweep's own stamp would pass for a move.

        Each save is a commit, so past a few they wait for the end of the leg.
        """
        if self._folders.has_news and self._early_saves < _MOST_EARLY_SAVES:
            self._early_saves += 1
            self.save()

    def save(self) -> None:
        self._folders.save()


def _moved_at(folder: os.stat_result, parent: os.stat_result) -> float:
    """0 unless its last stamp came with a change of its parent's entries, and not of its own.

    Any other stamps are those of a busy folder too, which must not wait for ever.
    """
    since_written = abs(folder.st_ctime_ns - folder.st_mtime_ns) / 1e9
    apart = abs(folder.st_ctime_ns - parent.st_mtime_ns) / 1e9
    if apart < min(_SAME_MOMENT, since_written / 2):
        return min(folder.st_ctime, parent.st_mtime)
    return 0.0
