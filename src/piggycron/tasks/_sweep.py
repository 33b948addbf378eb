"""The walk that deletes. Every name is resolved from an open folder, so no symlink diverts it."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from posix import close  # gevent patches os.close to put it off, which a long sweep cannot afford
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model.spec import check_ran
from .._store import DATABASE_FILE
from ._globs import Matcher

if TYPE_CHECKING:
    from pathlib import Path

_GUARD_FILES = frozenset({"index.html", "index.php", "web.config"})
_DEEPEST = 200  # each level holds two of the site's file descriptors
_BATCH = 64  # entries between looks at the clock


class Rules(NamedTuple):
    age: float
    by_arrival: bool
    wanted: Matcher | None
    excluded: Matcher | None
    keep: Callable[[Path], object] | None
    recursive: bool
    dry_run: bool


@dataclass
class CleanupResult:
    dry_run: bool
    deleted: int = 0
    bytes_freed: int = 0
    folders_removed: int = 0
    examined: int = 0
    arrived_lately: int = 0
    errors: int = 0
    first_errors: list[str] = field(default_factory=list)
    note: str = ""

    def __str__(self) -> str:
        if self.note:
            return self.note
        verb = "would delete" if self.dry_run else "deleted"
        text = f"{verb} {_count(self.deleted, 'file')} ({_size(self.bytes_freed)})"
        if self.folders_removed:
            text += f" and {_count(self.folders_removed, 'empty folder')}"
        text += f", {_count(self.errors, 'error')}"
        if self.errors:
            text += f" ({'; '.join(self.first_errors)})"
        if self.arrived_lately:
            text += (
                f"; kept {_count(self.arrived_lately, 'file')} that arrived lately with an old "
                'date (age_from="modified" goes by that date alone)'
            )
        return text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return _count(size, "byte")


class _Folder:
    def __init__(self, descriptor: int, names: tuple[str, ...], was_old: bool) -> None:
        self.descriptor = descriptor
        self.names = names
        self.was_old = was_old
        self.moved_in = False
        self.seen = 0
        self.gone = 0
        try:
            self.entries = os.scandir(descriptor)
        except OSError:
            close(descriptor)
            raise

    def close(self) -> None:
        self.entries.close()
        close(self.descriptor)


class Sweep:
    def __init__(
        self, root: str, rules: Rules, now: float, on_delete: Callable[[str], object] | None
    ) -> None:
        self.result = CleanupResult(rules.dry_run)
        self.finished = False
        self._root, self._rules, self._on_delete = root, rules, on_delete
        self._cutoff = now - rules.age
        self._open: list[_Folder] = []
        self._way_back: list[Any] = []
        self._device = 0

    def advance(self, seconds: float) -> dict[str, Any]:
        """Sweep for about so long, and return as JSON how far that got."""
        if not self._open:
            self._start()
        deadline = time.monotonic() + seconds
        while self._open:
            self._sweep_batch(self._open[-1])
            if time.monotonic() > deadline:
                break
        self.finished = not self._open
        way = [[f.names[-1:], f.was_old, f.seen, f.gone] for f in self._open]
        return {"result": asdict(self.result), "way": way}

    def adopt(self, state: dict[str, Any]) -> None:
        """Take over from what `advance` returned, perhaps in a process that has died."""
        if not self._open:
            self.result = CleanupResult(**state["result"])
            self._way_back = state["way"]
            self.finished = not self._way_back

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _start(self) -> None:
        try:
            descriptor = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise type(error)(f"cannot clean {self._root!r}: {error.strerror}") from None
        self._device = os.fstat(descriptor).st_dev
        self._open.append(_Folder(descriptor, (), was_old=False))
        # If the listing has changed meanwhile, a few entries wait for the next sweep.
        for name, was_old, seen, gone in self._way_back:
            parent = self._open[-1]
            # The way back was open under the rules of its day, and may be closed under today's.
            if name and not (self._may_enter(parent, name[0]) and self._enter(parent, name[0])):
                break
            folder = self._open[-1]
            folder.was_old, folder.seen, folder.gone = was_old, seen, gone
            deque(islice(folder.entries, seen if self._rules.dry_run else seen - gone), maxlen=0)

    def _may_enter(self, parent: _Folder, name: str) -> bool:
        excluded = self._rules.excluded
        return self._rules.recursive and not (excluded and excluded(parent.names, name))

    def _sweep_batch(self, folder: _Folder) -> None:
        rules, cutoff, seen = self._rules, self._cutoff, 0
        wanted, excluded = rules.wanted, rules.excluded
        try:
            for entry in islice(folder.entries, _BATCH):
                seen += 1
                name = entry.name
                if name[0] == "." or (excluded and excluded(folder.names, name)):
                    continue
                try:
                    if entry.is_dir(follow_symlinks=False):
                        if rules.recursive and self._enter(folder, name):
                            return
                    elif wanted is None or wanted(folder.names, name):
                        facts = entry.stat(follow_symlinks=False)
                        if facts.st_mtime < cutoff:
                            self._consider(folder, name, facts)
                            if rules.keep:  # it may be slow, so look at the clock
                                return
                except FileNotFoundError:
                    pass
                except OSError as error:
                    self._note(folder, name, error.strerror)
        except OSError as error:
            self._note(folder, "", error.strerror)
            folder.was_old, exhausted = False, True
        else:
            exhausted = seen < _BATCH
        finally:
            folder.seen += seen
            self.result.examined += seen
        if exhausted:
            self._leave()

    def _is_old(self, facts: os.stat_result) -> bool:
        arrived = facts.st_ctime if self._rules.by_arrival else 0
        return max(facts.st_mtime, arrived) < self._cutoff

    def _consider(self, folder: _Folder, name: str, facts: os.stat_result) -> None:
        if not stat.S_ISREG(facts.st_mode) or name.lower() in _GUARD_FILES:
            return
        if folder.moved_in or not self._is_old(facts):
            self.result.arrived_lately += 1
            return
        if self._rules.keep is not None and self._is_kept(folder, name, facts):
            return
        if not self._rules.dry_run:
            os.unlink(name, dir_fd=folder.descriptor)
        folder.gone += 1
        self.result.deleted += 1
        self.result.bytes_freed += facts.st_size
        if self._on_delete is not None:
            self._on_delete(os.path.join(*folder.names, name))

    def _is_kept(self, folder: _Folder, name: str, facts: os.stat_result) -> bool:
        from pathlib import Path

        assert self._rules.keep is not None
        try:
            if check_ran(self._rules.keep(Path(self._root, *folder.names, name))):
                return True
        except Exception as error:
            self._note(folder, name, f"kept, since keep= raised {error!r:.100}")
            return True
        # A new upload may have taken the name while we asked.
        again = os.lstat(name, dir_fd=folder.descriptor)
        return (again.st_ino, again.st_ctime_ns) != (facts.st_ino, facts.st_ctime_ns)

    def _enter(self, parent: _Folder, name: str) -> bool:
        if len(self._open) > _DEEPEST:
            self._note(parent, name, f"more than {_DEEPEST} folders deep")
            return False
        try:
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            descriptor = os.open(name, flags, dir_fd=parent.descriptor)
            facts = os.fstat(descriptor)
            if facts.st_dev != self._device or os.access(DATABASE_FILE, os.F_OK, dir_fd=descriptor):
                close(descriptor)
                return False
            was_old = self._is_old(facts) and not parent.moved_in
            self._open.append(folder := _Folder(descriptor, (*parent.names, name), was_old))
            # Moving a folder stamps its own ctime and nothing else; adding a file stamps both.
            moved = facts.st_ctime >= self._cutoff and facts.st_ctime_ns > facts.st_mtime_ns
            folder.moved_in = parent.moved_in or (moved and self._rules.by_arrival)
        except OSError as error:
            # These mean that it vanished, or was swapped for a link or a file.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                self._note(parent, name, error.strerror)
            return False
        return True

    def _leave(self) -> None:
        folder = self._open.pop()
        folder.close()
        if not (folder.was_old and folder.seen == folder.gone):
            return
        if self._rules.wanted is not None and not folder.gone:  # no business of these patterns
            return
        parent = self._open[-1]
        try:
            if not self._rules.dry_run:
                os.rmdir(folder.names[-1], dir_fd=parent.descriptor)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
                self._note(parent, folder.names[-1], error.strerror)
        else:
            parent.gone += 1
            self.result.folders_removed += 1

    def _note(self, folder: _Folder, name: str, cause: str | None) -> None:
        self.result.errors += 1
        if len(self.result.first_errors) < 5:
            self.result.first_errors.append(f"{os.path.join(*folder.names, name)!r:.80}: {cause}")
