"""The other paths that symlinks in the folder give a file: with `current -> v2`, v2/a has two."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import islice

from ._disk import MOST_LINKS
from ._rules import Rules
from ._table import Table
from ._walk import every_folder

Names = tuple[str, ...]

_MOST_INDIRECT_PATHS = 10_000
"""Of one file, through two links or more. Nine folders that link to each other give more."""


class TooManyPathsError(Exception):
    pass


class Aliases:
    """Takes a walk of its own when first asked, since a link may be listed after its target."""

    def __init__(self, rules: Rules, on_walked: Callable[[], object]) -> None:
        self._rules, self._on_walked = rules, on_walked
        self._links = bytearray(b"\0")
        """Each with the place of the one before it that has its target. Each file may have one."""
        self._has_too_many = lru_cache(1)(self._count_too_many)  # once for a folder's files

    def __bool__(self) -> bool:
        return bool(self._last_links)

    def of(self, names: Names) -> Iterator[Names]:
        """Raises `TooManyPathsError` instead of giving only some."""
        if not self:
            return
        if self._has_too_many(names if hash(names) in self._last_links else names[:-1]):
            raise TooManyPathsError(
                f"symlinks that lead to each other give it over {_MOST_INDIRECT_PATHS:,} paths"
            )
        yield from (path for path, _ in self._paths_to(names, ()))

    def _count_too_many(self, names: Names) -> bool:
        indirect = (True for _, links in self._paths_to(names, ()) if links > 1)
        return any(islice(indirect, _MOST_INDIRECT_PATHS, None))

    def _paths_to(self, names: Names, passed: tuple[Names, ...]) -> Iterator[tuple[Names, int]]:
        """Each with its number of links. None goes round in a circle, or is too long to open."""
        for depth in range(1, len(names) + 1) if len(passed) < MOST_LINKS else ():
            if (target := names[:depth]) not in passed:
                for link in self.links_to(target):
                    yield link + names[depth:], len(passed) + 1
                    for above, links in self._paths_to(link[:-1], (*passed, target)):
                        yield above + link[-1:] + names[depth:], links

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
    for folder in every_folder(rules):
        yield from [(*folder.names, entry.name) for entry in folder.batch if entry.is_symlink()]
