"""A trash: files under the day and their own path, and a list of which ones this cleanup put there.

Each day's list is a hidden file at the top of the trash, with a line of JSON for each file.
Its name gives the task and folder, the day, the cleanup's rules, and its trash_for in milliseconds.
"""

from __future__ import annotations

import json
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, BinaryIO

from ._disk import Descent, Directory, is_gone, is_placeholder
from ._rules import Rules
from ._stamps import Stamps
from ._twins import Twins

if TYPE_CHECKING:
    from ._memory import Memory

_LONGEST_MOVE = 10
"""In seconds. A younger placeholder may belong to a sweep that is still running."""
_DAY = 86400
_GRACE = 7 * _DAY
"""In seconds. Another task that shares the trash gets so long to empty a day that is due."""
_LIST_NAME = re.compile(r"\.piggycron-\w{8}-(?P<day>\d{4}-\d\d-\d\d)-\w+-(?P<milliseconds>\d+)")


class Spared(Enum):
    """Why a listed file was not deleted."""

    ABSENT = auto()
    TOO_YOUNG = auto()
    CHANGED = auto()


class Place:
    """How far the emptying has come."""

    def __init__(self, name: str = "", offset: int = 0, is_needed: bool = False) -> None:
        self.name, self.offset = name, offset
        self.is_needed = is_needed
        """Whether this list still names a file that is to go later."""


class Trash:
    def __init__(
        self, path: str, rules: Rules, memory: Memory, twins: Twins, folder_stamps: Stamps
    ) -> None:
        self.path, self._folder_stamps = path, folder_stamps
        owner = zlib.crc32(ascii((memory.task, os.path.realpath(rules.root))).encode())
        self._prefix = f".piggycron-{owner:08x}-"
        self._cleanup = rules._replace(trash=None, trash_for=0, dry_run=False).fingerprint()
        self._trash_for = rules.trash_for
        self._descent = Descent(path)
        self._stamps = Stamps(
            rules._replace(root=path, by_arrival=True, trash=None), memory, self._prefix, twins
        )
        self._day = ""
        self._list: BinaryIO | None = None
        self.place = Place()

    @cached_property
    def entries(self) -> list[str]:
        """The names at its top, when the sweep first looked."""
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def close(self) -> None:
        self._descent.close()
        if self._list is not None:
            self._list.close()
        self._day, self._list = "", None

    def put(self, source: Directory, names: Sequence[str], facts: os.stat_result) -> None:
        """If the day already has something at that path, the file goes under DAY_2, and so on."""
        for number in count(1):
            try:
                target = self._prepare(number, names, facts)
            except OSError as error:
                cause = f"the trash cannot be written: {error.strerror}"
                raise OSError(error.errno, cause) from error
            if target is not None:
                with suppress(FileExistsError):
                    source.move(names[-1], target)
                    return

    def _prepare(
        self, number: int, names: Sequence[str], facts: os.stat_result
    ) -> Directory | None:
        """The folder to move the file to, or None if its path is taken under that number."""
        now = time.time()
        day = _day_of(now)
        listing = self._open_list(day)
        folders = [day if number == 1 else f"{day}_{number}", *names[:-1]]
        try:
            target = self._descent.to(folders, create=True)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not is_gone(error):
                raise
            return None  # a file or a link has the name of one of the folders
        name = names[-1]
        if target.has(name) and not _remove_placeholder(target, name, now - _LONGEST_MOVE):
            return None
        # Listed first, so that a kill cannot leave a file that nothing will empty.
        line = f"\n{json.dumps([now, _identity(facts), *folders, name])}".encode()
        while line:
            line = line[listing.write(line) :]
        return target

    def _open_list(self, day: str) -> BinaryIO:
        if self._list is None or day != self._day:
            self.close()
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            name = f"{self._prefix}{day}-{self._cleanup}-{round(self._trash_for * 1000)}"
            path = os.path.join(self.path, name)
            self._day, self._list = day, open(path, "ab", buffering=0)  # noqa: SIM115
        return self._list

    def empty(self, now: float, dry_run: bool) -> Iterator[tuple[str, int | OSError | Spared]]:
        """Delete what has been here for long enough.

        Yields each listed path with the bytes freed, the error met, or why it was spared.
        """
        with closing(self):
            for (listed_at, identity, *names), cutoff in self._due(now, dry_run):
                outcome: int | OSError | Spared
                try:
                    outcome = self._delete(listed_at, identity, names, cutoff, dry_run)
                except OSError as error:
                    outcome = Spared.ABSENT if is_gone(error) else error
                self.place.is_needed |= isinstance(outcome, OSError) or outcome is Spared.TOO_YOUNG
                if not dry_run:
                    self._remove_empty(names[:-1])
                yield "/".join(names), outcome
            self._stamps.settle()

    def abandoned_day(self, now: float) -> str | None:
        """The oldest that another task listed and should long since have emptied."""
        days = (
            listing["day"]
            for listing in self._all_lists()
            if not listing.string.startswith(self._prefix)
            and listing["day"] < _day_of(max(0, now - int(listing["milliseconds"]) / 1000 - _GRACE))
            and os.path.isdir(os.path.join(self.path, listing["day"]))
        )
        return min(days, default=None)

    def _due(self, now: float, dry_run: bool) -> Iterator[tuple[list[Any], float]]:
        for name in self._lists():
            cutoff = now - self._time_for(name)
            if name != self.place.name:
                self.place = Place(name)
            place, path = self.place, os.path.join(self.path, name)
            with open(path, "rb") as file:
                file.seek(place.offset)
                for line in file:
                    entry = _parse(line)
                    if entry and entry[0] >= cutoff:
                        place.is_needed = True
                        break
                    place.offset += len(line)
                    if entry:
                        yield entry, cutoff
            if not (place.is_needed or dry_run):
                with suppress(OSError):
                    os.unlink(path)

    def _time_for(self, name: str) -> float:
        """A cleanup may shorten the time of its own files, and of no other's."""
        _, cleanup, milliseconds = name.rsplit("-", 2)
        promised = 0 if cleanup == self._cleanup else int(milliseconds) / 1000
        return max(self._trash_for, promised)

    def _lists(self) -> list[str]:
        names = (listing.string for listing in self._all_lists())
        return sorted(n for n in names if n.startswith(self._prefix) and n >= self.place.name)

    def _all_lists(self) -> Iterator[re.Match[str]]:
        return filter(None, map(_LIST_NAME.fullmatch, self.entries))

    def _delete(
        self, listed_at: float, identity: object, names: list[str], cutoff: float, dry_run: bool
    ) -> int | Spared:
        directory = self._descent.to(names[:-1])
        facts = directory.lstat(names[-1])
        if _identity(facts) != identity or not stat.S_ISREG(facts.st_mode):
            if not is_placeholder(facts):
                return Spared.CHANGED
            is_removed = dry_run or _remove_placeholder(directory, names[-1], cutoff)
            return Spared.ABSENT if is_removed else Spared.TOO_YOUNG
        trashed_at = self._stamps.date(facts)  # it may have been put back, and trashed again
        if facts.st_nlink > 1:  # each backup may stamp it; but it came under its folder's day
            trashed_at = min(trashed_at, listed_at + _DAY)
        if trashed_at >= cutoff:
            return Spared.TOO_YOUNG
        self._stamps.announce(facts, self._next_in_list())
        self._folder_stamps.announce_outside(facts, self._next_in_list())
        if not dry_run:
            directory.unlink(names[-1])
        size = self._stamps.count(facts)
        self._stamps.note_taken(facts)
        return size

    def _next_in_list(self) -> Iterator[str]:
        with open(os.path.join(self.path, self.place.name), "rb") as file:
            file.seek(self.place.offset)
            yield from (os.path.join(self.path, *one[2:]) for one in map(_parse, file) if one)

    def _remove_empty(self, folders: list[str]) -> None:
        with suppress(OSError):  # at the first that is not empty
            for depth in reversed(range(len(folders))):
                with suppress(FileNotFoundError):
                    self._descent.to(folders[:depth]).rmdir(folders[depth])


def _remove_placeholder(directory: Directory, name: str, cutoff: float) -> bool:
    facts = directory.lstat(name)
    is_left_over = is_placeholder(facts) and facts.st_ctime < cutoff
    if is_left_over:
        directory.unlink(name)
    return is_left_over


def _identity(facts: os.stat_result) -> list[int]:
    """What a backup keeps of a file: not its inode, and not always fractions of a second."""
    return [facts.st_size, facts.st_mtime_ns // 10**9]


def _day_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def _parse(line: bytes) -> list[Any] | None:
    """None for a line that a full disk cut short, or that would lead out of the trash."""
    with suppress(ValueError, TypeError):
        at, _, *names = entry = json.loads(line)
        is_plain = (
            name not in ("", ".", "..") and os.path.basename(name) == name and "\0" not in name
            for name in names
        )
        if isinstance(at, int | float) and len(names) > 1 and all(is_plain):
            return list(entry)
    return None
