"""Naming the items of an `each`, and counting what became of them."""

from __future__ import annotations

import re

from .._model.spec import ItemsFailed

_NAMED_FAILURES = 20


class Tally:
    def __init__(self, total: int | None) -> None:
        self.seen = self.in_doubt = self.repeats = 0
        self._total = total
        self._failed = 0
        self._failures: list[str] = []
        self._errors: dict[type, BaseException] = {}

    def add_failure(self, text: str, error: BaseException | None = None) -> None:
        self._failed += 1
        if len(self._failures) < _NAMED_FAILURES:
            self._failures.append(text)
        if error is not None:
            self._errors.setdefault(type(error), error)

    def __str__(self) -> str:
        text = f"{self.seen:,}{f' of {self._total:,}' if self._total else ''} items"
        text += f", {self._failed:,} failed" if self._failed else ""
        text += f", {self.repeats:,} skipped as repeats" if self.repeats else ""
        return text + (f", {self.in_doubt:,} in doubt" if self.in_doubt else "")

    def raise_failures(self) -> None:
        if self._failed:
            first, *others = self._failures
            if unnamed := self._failed - len(self._failures):
                others.append(f"and {unnamed:,} more")
            failure = ItemsFailed("\n".join([f"{self}: {first}", *others]))
            failure.errors = tuple(self._errors.values())
            raise failure from next(iter(failure.errors), None)


def check_label(label: str) -> None:
    if re.search(r" at 0x[0-9a-fA-F]+>$", label):
        raise ValueError(
            f"the item key {label:.80} is a memory address, which a resumed run would not "
            "recognise; pass key= to give each item a lasting one"
        )
