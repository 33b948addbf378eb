"""When each subfolder came to be where it is.

Moving a folder stamps its own ctime and its parent's, and none of its files'. The next upload or
chmod overwrites those stamps, so a cleanup remembers what they said when it first saw the folder.
"""

from __future__ import annotations

import binascii
import os
import struct
import zlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._memory import Memory

_MOST_FOLDERS = 20_000
_HEAD = struct.Struct(">d")
# The first two fields rank it: whether it has subfolders, and its ctime.
_ENTRY = struct.Struct(">?IQHdd")
_SAME_MOMENT = 0.02
_MOST_EARLY_SAVES = 32


class Arrival(NamedTuple):
    """Files are safe until `latest` is old enough, and `earliest` gives their place in line."""

    earliest: float = 0.0
    latest: float = 0.0


class Arrivals:
    def __init__(self, memory: Memory, root: os.stat_result, exclude: object) -> None:
        # By inode, since the path to one uploads folder may change with each release.
        self._memory, self._name = memory, f"folders of {root.st_ino}"
        # Cleanups that share a task and a folder must not forget what only the other one walks.
        self._scope = zlib.crc32(ascii(exclude).encode()) & 0xFFFF
        self._swept_at = 0.0
        self._known: dict[int, bytes] = {}
        self._seen: dict[int, bytes] = {}
        self._has_news = False
        self._early_saves = 0
        if text := memory.recall(self._name):
            data = binascii.a2b_base64(text)
            [self._swept_at] = _HEAD.unpack_from(data)
            for start in range(_HEAD.size, len(data), _ENTRY.size):
                entry = data[start : start + _ENTRY.size]
                self._known[_ENTRY.unpack(entry)[2]] = entry

    def of(self, path: str, folder: os.stat_result, parent: os.stat_result) -> Arrival:
        key = (zlib.crc32(path.encode(errors="surrogatepass")) << 32 ^ folder.st_ino) % 2**64
        if entry := self._seen.get(key) or self._known.get(key):
            arrival = Arrival(*_ENTRY.unpack(entry)[4:])
            if (moved_at := _moved_at(folder, parent)) > arrival.latest:
                arrival, self._has_news = Arrival(moved_at, moved_at), True
        else:
            arrival, self._has_news = self._estimate(folder, parent), True
        rank = folder.st_nlink > 2, int(folder.st_ctime) % 2**32
        self._seen[key] = _ENTRY.pack(*rank, key, self._scope, *arrival)
        if len(self._seen) > 2 * _MOST_FOLDERS:
            self._seen = _foremost(self._seen)
        return arrival

    def _estimate(self, folder: os.stat_result, parent: os.stat_result) -> Arrival:
        # Not the parent's mtime, which rsync and cp -a set back.
        latest = min(folder.st_ctime, parent.st_ctime)
        moved_last = folder.st_ctime_ns > folder.st_mtime_ns
        if moved_last and folder.st_ctime - latest < _SAME_MOMENT:
            return Arrival(latest, latest)
        return Arrival(self._swept_at if latest > self._swept_at else 0.0, latest)

    def end_sweep(self, began: float, *, saw_all: bool) -> None:
        if saw_all:
            entries = self._known.items()
            self._known = {k: e for k, e in entries if _ENTRY.unpack(e)[3] != self._scope}
        self._swept_at, self._has_news = began, True

    def save_early(self) -> None:
        """Before a folder is changed, or after a kill the sweep's own stamp would pass for a move.

        Each save writes every folder, so past a few they wait for the end of the leg.
        """
        if self._has_news and self._early_saves < _MOST_EARLY_SAVES:
            self._early_saves += 1
            self.save()

    def save(self) -> None:
        if self._has_news:
            entries = _foremost(self._known | self._seen).values()
            data = _HEAD.pack(self._swept_at) + b"".join(entries)
            self._memory.remember(self._name, binascii.b2a_base64(data).decode())
            self._has_news = False


def _moved_at(folder: os.stat_result, parent: os.stat_result) -> float:
    """0 unless its last stamp came with a change of its parent's entries, and not of its own.

    Any other stamps are those of a busy folder too, which must not wait for ever.
    """
    since_written = abs(folder.st_ctime_ns - folder.st_mtime_ns) / 1e9
    apart = abs(folder.st_ctime_ns - parent.st_mtime_ns) / 1e9
    if apart < min(_SAME_MOMENT, since_written / 2):
        return min(folder.st_ctime, parent.st_mtime)
    return 0.0


def _foremost(entries: dict[int, bytes]) -> dict[int, bytes]:
    """Those most worth remembering. A quiet folder's own ctime is a good enough answer."""
    if len(entries) <= _MOST_FOLDERS:
        return entries
    least = sorted(entries.values())[-_MOST_FOLDERS]
    return {key: entry for key, entry in entries.items() if entry >= least}
