"""What `exclude` protects by way of a symlink: with `current -> v2`, "current" covers v2."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing

from ._globs import Matcher
from ._rules import Rules
from ._table import Table
from ._walk import Walk

Names = tuple[str, ...]


class Aliases:
    """Takes a walk of its own, since a link may be listed long after its target."""

    def __init__(self, rules: Rules, excluded: Matcher) -> None:
        self._excluded = excluded
        self._top = os.path.join(os.path.realpath(rules.root), "")
        self._targets = Table[int]("B")
        """By hash, the paths that excluded links lead to. There may be a link for each file."""
        self._folder_links: dict[Names, set[Names]] = {}
        """The other links to each folder, through which a glob may match a part of it."""
        # A link to a folder may exclude links in there that the walk has passed.
        while sum(map(self._add, _links(rules))):
            pass

    def _add(self, link: Names) -> bool:
        """Whether that is news about a folder."""
        path = os.path.join(self._top, *link)
        is_excluded = self._matches(link) or self.protect(link)
        is_folder = os.path.isdir(path)
        if not (is_excluded or is_folder):
            return False
        if not (target := os.path.realpath(path)).startswith(self._top):
            return False
        names = tuple(target.removeprefix(self._top).split(os.sep))
        if is_excluded:
            is_new, self._targets[hash(names)] = not self._targets[hash(names)], 1
            return is_new and is_folder
        links = self._folder_links.setdefault(names, set())
        is_new = link not in links
        links.add(link)
        return is_new

    def protect(self, names: Names) -> bool:
        if not (self._targets or self._folder_links):
            return False
        paths: list[Names] = []
        for depth in range(1, len(names) + 1):
            if self._targets[hash(names[:depth])]:
                return True
            paths += [link + names[depth:] for link in self._folder_links.get(names[:depth], ())]
        return any(map(self._matches, paths))

    def _matches(self, path: Names) -> bool:
        return any(self._excluded(path[:at], path[at]) for at in range(len(path)))


def _links(rules: Rules) -> Iterator[Names]:
    # A walk for a size goes into protected folders too.
    rules = rules._replace(max_size=0 if rules.recursive else None)
    with closing(Walk(rules, None, lambda path, cause: None)) as walk:
        for folder in walk:
            folder.files.clear()
            while folder.links:
                yield (*folder.names, folder.links.pop())
