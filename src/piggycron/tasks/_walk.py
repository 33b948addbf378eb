"""Walking: through the folders under the root, in flat memory, from where another walk stopped."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from .._store import DATABASE_FILE
from ._arrivals import Arrival, Arrivals
from ._disk import Directory, is_gone
from ._rules import Rules

_DEEPEST = 200  # each level holds two of the site's file descriptors
_BATCH = 128
_ALWAYS_THERE = Arrival()


class Folder:
    def __init__(self, directory: Directory, facts: os.stat_result, names: tuple[str, ...]) -> None:
        self.directory, self.facts, self.names = directory, facts, names
        self.prefix = "/".join((*names, ""))
        self.is_protected = False
        """If so, it is walked only for its size."""
        self.arrival = _ALWAYS_THERE
        self.date = 0.0
        """When its own age begins, as that was before the sweep took anything from it."""
        self.seen = self.gone = 0
        self.files: list[str] = []
        self.subfolders: list[str] = []
        """Like `files`, those that have been listed and not yet dealt with."""
        self.batch: list[os.DirEntry[str]] = []
        """All the entries that were listed last."""
        self.is_listed = False
        self._entries = directory.scan()

    def list_more(self) -> None:
        self.batch = batch = list(islice(self._entries, _BATCH))
        self.seen += len(batch)
        self.is_listed = len(batch) < _BATCH
        self.files = [entry.name for entry in batch if entry.is_file(follow_symlinks=False)]
        if len(self.files) < len(batch):
            batch.reverse()  # these are taken from the end, and the listing's order is the fastest
            self.subfolders = [entry.name for entry in batch if entry.is_dir(follow_symlinks=False)]
            self.facts = self.directory.stat()  # one of them may have been moved in just now

    def skip(self, count: int) -> None:
        deque(islice(self._entries, count), maxlen=0)

    def close(self) -> None:
        self._entries.close()
        self.directory.close()


def open_root(root: str) -> Directory:
    try:
        return Directory(root)
    except OSError as error:
        raise type(error)(f"cannot clean {root!r}: {error.strerror}") from None


def every_folder(rules: Rules) -> Iterator[Folder]:
    """Protected ones too, as in a walk for a size. Each comes with a batch of its entries."""
    with closing(Walk(rules._replace(max_size=0), None, lambda path, cause: None)) as walk:
        for folder in walk:
            yield folder
            folder.files, folder.batch = [], []


class Walk:
    def __init__(
        self,
        rules: Rules,
        arrivals: Arrivals | None,
        on_error: Callable[[str, str | None], object],
        on_leave: Callable[[Folder, Folder], object] | None = None,
    ) -> None:
        self._rules, self._arrivals = rules, arrivals
        self._on_error, self._on_leave = on_error, on_leave
        root = open_root(rules.root)
        try:
            self._open = [Folder(root, root.stat(), ())]
        except OSError:
            root.close()
            raise
        self._device = self._open[0].facts.st_dev
        self.examined = 0

    def __iter__(self) -> Iterator[Folder]:
        """Gives a folder again and again, until its `files` have been taken out of their list."""
        while self._open:
            folder = self._open[-1]
            if folder.files:
                pass
            elif folder.subfolders:
                self._enter(folder, folder.subfolders.pop())
                continue
            elif folder.is_listed:
                self._leave()
                continue
            else:
                self._list_more(folder)
            yield folder

    def place(self) -> list[Any]:
        """As JSON, for `go_to`."""
        return [[f.names[-1:], f.date, f.seen, f.gone, f.files, f.subfolders] for f in self._open]

    def go_to(self, place: list[Any]) -> None:
        """If the listing has changed meanwhile, a few entries wait for the next sweep."""
        for name, date, seen, gone, files, subfolders in place:
            if name and not self._enter(self._open[-1], name[0]):
                break
            folder = self._open[-1]
            folder.date, folder.seen, folder.gone = date, seen, gone
            folder.files, folder.subfolders = files, subfolders
            folder.skip(seen if self._rules.dry_run else seen - gone)

    def upcoming(self) -> Iterator[str]:
        """The paths that it will come to next, as far as it has listed them or their folders."""
        for folder in reversed(self._open):
            yield from (folder.prefix + name for name in folder.files)
            for name in reversed(folder.subfolders):
                yield from self._paths_in(folder.prefix + name)

    def _paths_in(self, path: str) -> Iterator[str]:
        with suppress(OSError), os.scandir(os.path.join(self._rules.root, path)) as entries:
            for entry in entries:
                yield (below := f"{path}/{entry.name}")
                if entry.is_dir(follow_symlinks=False):
                    yield from self._paths_in(below)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _list_more(self, folder: Folder) -> None:
        before = folder.seen
        try:
            folder.list_more()
        except OSError as error:
            folder.is_listed = True
            folder.seen += 1  # so that it does not pass for empty
            if not (folder.is_protected or is_gone(error)):
                self._on_error(folder.prefix, error.strerror)
        self.examined += folder.seen - before

    def _enter(self, parent: Folder, name: str) -> bool:
        rules = self._rules
        is_protected = parent.is_protected or rules.protects_folder(parent.names, name)
        if is_protected and rules.max_size is None:
            return False
        try:
            folder = self._open_below(parent, name)
        except OSError as error:
            if not (is_protected or is_gone(error) or self._is_mount(parent, name)):
                self._on_error(parent.prefix + name, error.strerror)
            return False
        if folder is None:
            return False
        self._open.append(folder)
        folder.is_protected = is_protected or folder.directory.has(DATABASE_FILE)
        folder.date = rules.date(folder.facts)
        if self._arrivals is not None and not folder.is_protected:
            own = self._arrivals.of(folder.prefix, folder.facts, parent.facts)
            folder.arrival = Arrival(*map(max, own, parent.arrival)) if parent.names else own
        return True

    def _open_below(self, parent: Folder, name: str) -> Folder | None:
        if len(self._open) > _DEEPEST:
            raise OSError(0, f"more than {_DEEPEST} folders deep")
        directory, folder = Directory(name, parent.directory), None
        try:
            if (facts := directory.stat()).st_dev == self._device:
                folder = Folder(directory, facts, (*parent.names, name))
        finally:
            if folder is None:
                directory.close()
        return folder

    def _is_mount(self, parent: Folder, name: str) -> bool:
        with suppress(OSError):
            return parent.directory.lstat(name).st_dev != self._device
        return False

    def _leave(self) -> None:
        folder = self._open.pop()
        folder.close()
        if self._open and self._on_leave is not None:
            self._on_leave(folder, self._open[-1])
