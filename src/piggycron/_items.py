"""Naming the items of an `each`, and counting what became of them."""

from __future__ import annotations

import re

from ._store.rows import Mark


class ItemsFailed(Exception):
    pass


class Tally:
    def __init__(self, total: int | None) -> None:
        self.first_error: Exception | None = None
        self._total = total
        self._seen = self._failed = self._in_doubt = self._repeats = 0
        self._failures: list[str] = []

    def add(self, mark: Mark) -> None:
        self._seen += 1
        self._in_doubt += mark.state == "in doubt"
        if mark.state == "failed":
            self._failed += 1
            if len(self._failures) < 20:
                self._failures.append(mark.value or "")

    def add_repeat(self, label: str, *, unclear: bool) -> None:
        if unclear:
            self.add(Mark("", "failed", f"{label!r:.200} is the key of two items; pass key="))
        else:
            self._seen += 1
            self._repeats += 1

    def __str__(self) -> str:
        text = f"{self._seen:,}{f' of {self._total:,}' if self._total else ''} items"
        text += f", {self._failed:,} failed" if self._failed else ""
        text += f", {self._repeats:,} skipped as repeats" if self._repeats else ""
        return text + (f", {self._in_doubt:,} in doubt" if self._in_doubt else "")

    def raise_failures(self) -> None:
        if self._failed:
            first, *others = self._failures
            raise ItemsFailed("\n".join([f"{self}: {first}", *others])) from self.first_error


def item_label(key: object) -> str:
    label = str(key)
    if label.endswith(">") and re.search(r" at 0x[0-9a-f]+>$", label):
        raise ValueError(
            f"the item key {label:.80} is a memory address, which a resumed run would not "
            "recognise; pass key= to give each item a lasting one"
        )
    return label
