"""What `exclude` protects by way of a symlink: with `current -> v2`, "current" covers v2."""

from __future__ import annotations

import os
from contextlib import closing

from ._globs import Matcher
from ._rules import Rules
from ._walk import Walk

Names = tuple[str, ...]


class Aliases:
    """Takes a walk of its own, since a link may be listed long after its target."""

    def __init__(self, rules: Rules, excluded: Matcher) -> None:
        self._excluded = excluded
        self._top = os.path.join(os.path.realpath(rules.root), "")
        self._links: dict[Names, list[Names]] = {}
        with closing(Walk(rules._replace(max_size=None), None, lambda path, cause: None)) as walk:
            for folder in walk:
                folder.files.clear()
                while folder.links:
                    self._add((*folder.names, folder.links.pop()))

    def _add(self, link: Names) -> None:
        path = os.path.join(self._top, *link)
        if self._excluded(link[:-1], link[-1]) or os.path.isdir(path):
            target = os.path.realpath(path)
            if target.startswith(self._top):
                names = tuple(target.removeprefix(self._top).split(os.sep))
                self._links.setdefault(names, []).append(link)

    def protect(self, names: Names) -> bool:
        paths = (
            link + names[depth:]
            for depth in range(1, len(names) + 1)
            for link in self._links.get(names[:depth], ())
        )
        return any(self._excluded(path[:at], path[at]) for path in paths for at in range(len(path)))
