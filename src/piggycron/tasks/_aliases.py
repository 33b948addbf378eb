"""The other paths that symlinks in the folder give a file: with `current -> v2`, v2/a has two."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property

from ._rules import Rules
from ._table import Table
from ._walk import Walk

Names = tuple[str, ...]

_MOST_LINKS = 4
"""In one path. Folders that link to each other would give a file a vast number of longer ones."""


class Aliases:
    """Takes a walk of its own when first asked, since a link may be listed after its target."""

    def __init__(self, rules: Rules, on_walked: Callable[[], object]) -> None:
        self._rules, self._on_walked = rules, on_walked
        self._links = bytearray(b"\0")
        """Each with the place of the one before it that has its target. Each file may have one."""

    def of(self, names: Names, passed: tuple[Names, ...] = ()) -> Iterator[Names]:
        """Links may form a circle, so no path takes two that have one target."""
        if not self._last_links or len(passed) == _MOST_LINKS:
            return
        for depth in range(1, len(names) + 1):
            if (target := names[:depth]) not in passed:
                for link in self.links_to(target):
                    yield link + names[depth:]
                    for above in self.of(link[:-1], (*passed, target)):
                        yield above + link[-1:] + names[depth:]

    def are_excluded(self, names: Names) -> bool:
        if (excluded := self._rules.excluded) is None:
            return False
        paths = self.of(names)
        return any(excluded(path[:at], path[at]) for path in paths for at in range(len(path)))

    def links_to(self, target: Names) -> Iterator[Names]:
        [at] = self._last_links.get(hash(target)) or [0]
        while at:
            entry = self._links[at : self._links.index(0, at)].decode(errors="surrogatepass")
            before, *link = entry.split("/")
            yield tuple(link)
            at = int(before)

    @cached_property
    def _last_links(self) -> Table:
        """By the hash of a target, the place of the last link to it."""
        last_links, top = Table("Q"), os.path.realpath(self._rules.root)
        for link in _all_links(self._rules):
            if (target := names_below(top, target_of(os.path.join(top, *link)))) is not None:
                [before] = last_links.get(hash(target)) or [0]
                last_links.put(hash(target), len(self._links))
                self._links += f"{before}/{'/'.join(link)}\0".encode(errors="surrogatepass")
        self._on_walked()
        return last_links


def target_of(link: str | os.PathLike[str]) -> str:
    try:
        return os.path.realpath(link)
    except OSError:  # it has just been removed, and so leads nowhere else
        return os.fspath(link)


def names_below(top: str, path: str) -> Names | None:
    """None unless the path is `top`, or lies in it."""
    path, top = os.path.join(path, ""), os.path.join(top, "")
    return tuple(path.removeprefix(top).split(os.sep)[:-1]) if path.startswith(top) else None


def _all_links(rules: Rules) -> Iterator[Names]:
    # A walk for a size goes into protected folders too.
    with closing(Walk(rules._replace(max_size=0), None, lambda path, cause: None)) as walk:
        for folder in walk:
            folder.files.clear()
            while folder.links:
                yield (*folder.names, folder.links.pop())
