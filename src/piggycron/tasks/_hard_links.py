"""Counting a file once toward `max_size`, however many names it has."""

from __future__ import annotations

import os

_MOST_LINKED_FILES = 100_000
_PINNED = 0


class HardLinks:
    """How many names each file has in the folder. It takes up room until the last has gone."""

    def __init__(self) -> None:
        self._names: dict[int, int] = {}

    def add(self, facts: os.stat_result) -> int:
        """Returns by how much this name makes the folder grow."""
        if (names := self._names.get(facts.st_ino)) is not None:
            self._names[facts.st_ino] += names != _PINNED
            return 0
        if facts.st_nlink > 1 and len(self._names) < _MOST_LINKED_FILES:
            self._names[facts.st_ino] = 1
        return facts.st_size

    def remove(self, facts: os.stat_result) -> int:
        """Returns by how much the folder shrinks without this name."""
        if (names := self._names.pop(facts.st_ino, 1)) == 1:
            return facts.st_size
        self._names[facts.st_ino] = names - 1
        return 0

    def pin(self, facts: os.stat_result) -> None:
        """One name stays, so taking the others would free nothing."""
        if facts.st_ino in self._names:
            self._names[facts.st_ino] = _PINNED

    def is_pinned(self, facts: os.stat_result) -> bool:
        return self._names.get(facts.st_ino) == _PINNED
