"""A cleanup's rules, and what they say of one name or one file."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ._globs import Matcher

_GUARD_FILES = frozenset({"index.html", "index.php", "web.config"})
_VOLUME_FOLDERS = frozenset({"lost+found", "system volume information", "$recycle.bin"})


class Rules(NamedTuple):
    root: str
    older_than: float
    by_arrival: bool
    patterns: tuple[str, ...]
    exclude: tuple[str, ...]
    wanted: Matcher | None
    excluded: Matcher | None
    keep: Callable[..., Any] | None
    recursive: bool
    dry_run: bool
    max_size: int | None
    min_age: float
    trash: str | None
    trash_for: float

    def protects_folder(self, parents: tuple[str, ...], name: str) -> bool:
        if not self.recursive or name[0] == "." or name.lower() in _VOLUME_FOLDERS:
            return True
        return self.excluded is not None and self.excluded(parents, name)

    def protects_file(self, parents: tuple[str, ...], name: str) -> bool:
        if name[0] == "." or name.lower() in _GUARD_FILES:
            return True
        if self.wanted is not None and not self.wanted(parents, name):
            return True
        return self.excluded is not None and self.excluded(parents, name)

    def dates(self, files: Sequence[os.stat_result]) -> list[float]:
        """When the age of each begins. Anyone can set an mtime, even years ahead; not a ctime."""
        if self.by_arrival:
            return [facts.st_ctime for facts in files]
        return [f.st_mtime if f.st_mtime < f.st_ctime else f.st_ctime for f in files]

    def date(self, facts: os.stat_result) -> float:
        return facts.st_ctime if self.by_arrival else min(facts.st_mtime, facts.st_ctime)

    def fingerprint(self) -> str:
        """The same in every process, for as long as the rules are."""
        from hashlib import blake2b

        terms = self._replace(root=os.path.realpath(self.root), wanted=None, excluded=None)
        text = ascii((terms._replace(keep=None), _describe(self.keep)))
        return blake2b(text.encode(), digest_size=8).hexdigest()


def _describe(func: object) -> list[object]:
    words: list[object] = [getattr(func, "__qualname__", type(func).__qualname__)]
    if code := getattr(func, "__code__", None):
        words += [code.co_code, code.co_names]
        words += [value for value in code.co_consts if isinstance(value, str | int)]
    return words
