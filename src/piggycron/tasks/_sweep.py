"""One sweep: empty the trash, apply the age rule, then fit the size. It can stop at any file."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from .._model.durations import describe_duration
from ._aliases import Aliases, Names
from ._arrivals import Arrivals
from ._disk import Descent, is_gone, lstat_at
from ._dispose import Disposer, OnFile
from ._hard_links import untag
from ._oldest import FIRST, Candidate
from ._result import CleanupResult
from ._rules import Rules
from ._sizes import describe_size
from ._stamps import Stamps
from ._survey import Survey
from ._table import Table
from ._trash import Place, Trash
from ._twins import Twins
from ._walk import Folder, Walk, open_root

if TYPE_CHECKING:
    from ._memory import Memory

_SURVEY_SECONDS = 1.0
"""A folder that can be measured in so long is measured in the very run that trims it."""


class Stage(StrEnum):
    TRASH = "trash"
    AGE = "age"
    SIZE = "size"


class Sweep:
    def __init__(self, rules: Rules, memory: Memory, on_file: OnFile | None) -> None:
        self._rules, self._memory = rules, memory
        self._now = self._began = time.time()
        self._cutoff = self._now - rules.older_than
        self.result = CleanupResult(dry_run=rules.dry_run, max_size=rules.max_size)
        with closing(open_root(rules.root)) as root:
            facts = root.stat()
        twins = Twins(rules, on_walked=self._renew_deadline)
        self._stamps = Stamps(rules, memory, f"stamps of {facts.st_ino}", twins)
        self._trash = self._arrivals = None
        if rules.trash is not None:
            self._trash = Trash(rules.trash, rules, memory, twins, self._stamps)
            self.result.trash_for = describe_duration(rules.trash_for)
        if rules.by_arrival and rules.recursive:
            self._arrivals = Arrivals(memory, facts, rules.exclude)
        aliases = Aliases(rules, on_walked=self._renew_deadline)
        self._disposer = Disposer(rules, self.result, self._trash, aliases, self._stamps, on_file)
        self._stuck = Table()
        """The inodes of expired files with hard links that could not be taken."""
        self._stage = Stage.TRASH
        self._place: list[Any] = []
        self._walk: Walk | None = None
        self._survey = Survey(rules, self._now, self._stamps)
        self._after = FIRST
        """The last file that was considered for the sake of the size."""
        self._seconds = self._deadline = 0.0
        self._work: Generator[None, None, None] | None = None

    @property
    def has_advanced(self) -> bool:
        """Whether it has done any work itself, beyond what it adopted."""
        return self._work is not None

    def advance(self, seconds: float) -> dict[str, Any]:
        """Sweep for about so long, and return as JSON how far that got."""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._work = self._work or self._stages()
        for _ in self._work:
            if time.monotonic() >= self._deadline:
                break
        if self._arrivals is not None:
            self._arrivals.save()
        return {
            "stage": self._stage.value,
            "began": self._began,
            "result": vars(self.result) | {"first_errors": list(self.result.first_errors)},
            "trash": self._trash and dict(vars(self._trash.place)),
            "place": self._walk.place() if self._walk else self._place,
            "size": self._survey.size,
            "after": None if self._after == FIRST else self._after,
        }

    def adopt(self, state: dict[str, Any]) -> None:
        """Take over from what `advance` returned, perhaps in a process that has died."""
        if not self.has_advanced:
            self._stage, self._began = Stage(state["stage"]), state["began"]
            vars(self.result).update(state["result"])
            self._place, self._survey.size = state["place"], state["size"]
            self._after = tuple(state["after"]) if state["after"] else FIRST
            if self._trash is not None:
                self._trash.place = Place(**state["trash"])

    def close(self) -> None:
        if self._work is not None:
            self._work.close()
        if self._trash is not None:
            self._trash.close()
        if self._arrivals is not None:
            self._arrivals.save()

    def _stages(self) -> Generator[None, None, None]:
        # Sizes from an earlier run are no ground for deleting: files may have gone since.
        is_measured = self._stage is not Stage.SIZE and not self._place
        if self._stage is Stage.TRASH:
            yield from self._disposer.empty_trash(self._now)
            self._stage = Stage.AGE
        if self._stage is Stage.AGE:
            yield from self._expire_all()
            self._stage = Stage.SIZE
        if self._rules.max_size is not None:
            yield from self._fit(self._rules.max_size, is_measured)
        self._stamps.settle()
        self._disposer.check_room()
        self.result.is_final = True

    def _renew_deadline(self) -> None:
        """After a walk that takes nothing, or a short run might do only that."""
        self._deadline = time.monotonic() + self._seconds

    # The age rule

    def _expire_all(self) -> Iterator[None]:
        walk = Walk(self._rules, self._arrivals, self.result.add_error, self._remove_if_empty)
        examined = self.result.examined
        with closing(walk):
            walk.go_to(self._place)
            self._walk = walk
            for folder in walk:
                self._expire_files(folder)
                self.result.examined = examined + walk.examined
                yield
        if self._arrivals is not None:
            self._arrivals.end_sweep(self._began, saw_all=not self._place)
        self._walk, self._place = None, []

    def _expire_files(self, folder: Folder) -> None:
        """Nearly all of a sweep's time is spent in this loop."""
        rules, pending, anchor = self._rules, iter(folder.files), folder.directory.anchor
        cutoff, is_capped = self._cutoff, rules.max_size is not None
        spares_by_name = not is_capped and (rules.wanted or rules.excluded)
        stamps, names, files = self._stamps, [], []
        for name in pending:
            if spares_by_name and rules.protects_file(folder.names, name):
                continue
            try:
                facts = lstat_at(name, dir_fd=anchor)
            except OSError as error:
                if not (is_gone(error) or folder.is_protected):
                    self.result.add_error(folder.prefix + name, error.strerror)
                continue
            if (
                facts.st_mtime < cutoff
                or facts.st_ctime < cutoff
                or (stamps.in_use and stamps.date(facts) < cutoff)
            ):
                self._expire(folder, name, facts)
                if time.monotonic() >= self._deadline:
                    break
            elif is_capped:
                names.append(name)
                files.append(facts)
        folder.files = list(pending)
        if names:
            self._survey.add(folder, names, files)

    def _expire(self, folder: Folder, name: str, facts: os.stat_result) -> None:
        if not stat.S_ISREG(facts.st_mode):
            return
        if folder.is_protected or self._rules.protects_file(folder.names, name):
            self._survey.add_kept(facts)
        elif not self._is_expired(folder, date := self._stamps.date(facts)):
            self.result.arrived_lately += 1
            self.result.in_doubt += max(date, folder.arrival.earliest) < self._cutoff
            if self._rules.max_size is not None:
                self._survey.add(folder, [name], [facts])
        elif self._take_expired(folder, name, facts):
            folder.gone += 1
        else:
            self._survey.add_kept(facts)

    def _take_expired(self, folder: Folder, name: str, facts: os.stat_result) -> bool:
        if self._arrivals is not None and not folder.gone:
            self._arrivals.save_early()
        bytes_stuck = self.result.bytes_stuck
        assert self._walk is not None
        paths, upcoming = [(*folder.names, name)], self._walk.upcoming()
        if self._disposer.take(lambda _: folder.directory, paths, facts, upcoming):
            return True
        if facts.st_nlink > 1 and self.result.bytes_stuck > bytes_stuck:
            if facts.st_ino in self._stuck:
                self.result.bytes_stuck = bytes_stuck
            self._stuck.put(facts.st_ino)
        return False

    def _is_expired(self, folder: Folder, date: float) -> bool:
        return date < self._cutoff and folder.arrival.latest < self._cutoff

    def _remove_if_empty(self, folder: Folder, parent: Folder) -> None:
        if folder.seen != folder.gone or folder.is_protected:
            return
        # With patterns, a folder that was empty already is none of this sweep's business.
        if self._is_expired(folder, folder.date) and (folder.gone or not self._rules.wanted):
            self._disposer.remove_folder(folder, parent)

    # The size rule

    def _fit(self, max_size: int, is_measured: bool) -> Iterator[None]:
        file: list[Candidate] = []  # the names of one file that have come up so far
        with closing(Descent(self._rules.root)) as descent:
            while True:
                if not is_measured or (self._survey.is_scattered and self._needs_more(max_size)):
                    yield from self._measure(file[-1] if file else self._after)
                survey, is_measured = self._survey, False
                for candidate in survey.oldest if self._needs_more(max_size) else ():
                    inode, _ = untag(candidate)
                    if file and inode != untag(file[0])[0]:  # one of its names must stay
                        self._after, file = file[-1], []
                        yield
                    file.append(candidate)
                    if inode is None or len(file) == survey.links.names(inode):
                        survey.size -= self._take_for_size(descent, file)
                        self._after, file = candidate, []
                        if not self._needs_more(max_size):
                            break
                        yield
                if survey.has_all or not self._needs_more(max_size):
                    break
        self.result.size = survey.size
        if survey.size > max_size:
            self.result.no_fit = self._why_no_fit(max_size)

    def _needs_more(self, max_size: int) -> bool:
        """A file that could not be taken may yet go, so no newer one is taken in its place."""
        return self._survey.size - self.result.bytes_stuck > max_size

    def _measure(self, after: Candidate) -> Iterator[None]:
        """Walk again, for today's size and the next oldest files.

        No figure outlives the run, since only a whole walk shows what has gone in a pause. So a
        measuring that was stopped begins again, and then does not stop, or it might never end.
        """
        rules, memory, survey = self._rules, self._memory, self._survey
        label = ascii((rules.fingerprint(), self._began))
        is_noted = memory.recall("measuring") == label
        must_finish = is_noted or after != self._after  # no place is saved among a file's names
        pause_at = math.inf if must_finish else time.monotonic() + _SURVEY_SECONDS
        while True:
            survey = survey.again(after)
            with closing(Walk(rules, self._arrivals, on_error=lambda path, cause: None)) as walk:
                for folder in walk:
                    self._measure_files(folder, survey)
                    if time.monotonic() >= pause_at:
                        # Stopping with nothing noted, as on a full disk, could repeat for ever.
                        if is_noted := is_noted or memory.remember("measuring", label):
                            yield
                        pause_at = time.monotonic() + _SURVEY_SECONDS
            if not survey.is_scattered:
                break
        if is_noted:
            memory.remember("measuring", None)
        if rules.dry_run and self._after != FIRST:  # what it has taken is still there
            survey.size = self._survey.size
        if not rules.dry_run and self._after == FIRST:  # what the age rule left is in line again
            self.result.bytes_stuck = 0
        self._survey = survey
        self._renew_deadline()

    def _measure_files(self, folder: Folder, survey: Survey) -> None:
        names, files = [], []
        for name in folder.files:
            try:
                facts = folder.directory.lstat(name)
            except OSError:  # the age rule has reported it
                continue
            if not (self._rules.dry_run and self._is_expired(folder, self._stamps.date(facts))):
                names.append(name)
                files.append(facts)
            elif self._would_stay(folder, (*folder.names, name)):
                survey.add_kept(facts)
        folder.files = []
        survey.add(folder, names, files)

    def _would_stay(self, folder: Folder, path: Names) -> bool:
        return folder.is_protected or self._is_protected(path) or bool(self._disposer.spares(path))

    def _is_protected(self, path: Names) -> bool:
        return self._rules.protects_file(path[:-1], path[-1])

    def _take_for_size(self, descent: Descent, file: list[Candidate]) -> int:
        """Takes all of a file's names or none. Returns by how much the folder has shrunk."""
        date, _, size = file[0]
        paths = [tuple(untag(candidate)[1].split("/")) for candidate in file]
        if not size or any(map(self._is_protected, paths)):
            return 0
        if any(path[:-1] in self._survey.doubtful for path in paths):
            if True not in map(self._disposer.spares, paths):
                self.result.bytes_stuck += size
            return 0
        found = []
        for path in paths:
            try:
                facts = descent.to(path[:-1]).lstat(path[-1])
                found.append(path)
            except OSError as error:
                if not is_gone(error):
                    self.result.add_error("/".join(path), error.strerror)
                    self.result.bytes_stuck += size
                    return 0
        if not found:
            return size
        is_newer = self._stamps.date(facts) > date
        if is_newer or facts.st_size != size or not stat.S_ISREG(facts.st_mode):
            return size - facts.st_size  # it is no longer the file that was chosen
        upcoming = (untag(candidate)[1] for candidate in self._survey.oldest.upcoming)
        since = date if len(found) > 1 else 0  # a name that a kill leaves keeps this place in line
        if not self._disposer.take(descent.to, found, facts, upcoming, since):
            return 0
        self.result.taken_for_size += len(found)
        return size

    def _why_no_fit(self, max_size: int) -> str:
        size = self._survey.size
        stuck, causes = min(self.result.bytes_stuck, size), []
        if stuck:
            why = ", perhaps as a folder that may have been moved in waits for min_age"
            causes.append(f"{describe_size(stuck)} could not be taken")
            causes[0] += why if self._survey.doubtful else ""
        if self._needs_more(max_size):
            if young := min(self._survey.young, size - stuck):
                age = describe_duration(self._rules.min_age)
                causes.append(f"{describe_size(young)} is younger than min_age ({age})")
            if protected := size - stuck - young:
                causes.append(f"{describe_size(protected)} is protected by the rules")
        return (
            f"the folder cannot be made to fit max_size ({describe_size(max_size)}): of the "
            f"{describe_size(size)} left, {' and '.join(causes)}"
        )
