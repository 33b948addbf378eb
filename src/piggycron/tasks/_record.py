"""The names of what a sweep took, in its run's log."""

from __future__ import annotations

from collections.abc import Callable

from .._model.text import count, printable
from .._worker.runlog import LONGEST_LOG
from ._rules import Rules

_MOST_NAMES = 200


class _Section:
    def __init__(self, verb: str, room: int) -> None:
        self.verb, self.room = verb, room
        self.named = self.unnamed = 0


class Record:
    def __init__(self, log: Callable[[str], object], rules: Rules) -> None:
        self._log = log
        self._lines: list[str] = []
        delete, trash = ("would delete", "would trash") if rules.dry_run else ("deleted", "trashed")
        verbs = [trash, f"{delete} from the trash"] if rules.trash else [delete]
        # Within what a log holds, or it would drop names that the count takes for listed.
        self._sections = [_Section(verb, LONGEST_LOG * 9 // 10 // len(verbs)) for verb in verbs]

    def add(self, path: str, from_trash: bool) -> None:
        section = self._sections[from_trash]
        if section.named < _MOST_NAMES and not section.unnamed:
            line = f"{section.verb}: {printable(path)}"
            section.room -= len(line) + 1
            if section.room >= 0:
                section.named += 1
                self._lines.append(line)
                return
        section.unnamed += 1

    def flush(self) -> None:
        if self._lines:
            self._log("\n".join(self._lines))
            self._lines.clear()

    def close(self) -> None:
        for section in self._sections:
            if section.unnamed:
                more = count(section.unnamed, "more file")
                self._lines.append(f"{section.verb} {more}, not named here")
        self.flush()
