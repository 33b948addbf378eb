"""Naming the items of an `each`, and counting what became of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from .._model.spec import ItemsFailed

_NAMED_FAILURES = 20
_ADDRESS = r" at 0x[0-9a-fA-F]+>"
_HAS_ADDRESS = "holds a memory address"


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


def check_identity(identity: object) -> None:
    """Its text has to be the same in the next process."""
    for part in _parts(identity):
        if isinstance(part, set | frozenset):
            is_ordered = len(part) < 2 or all(isinstance(member, int) for member in part)
            fault = None if is_ordered else "holds a set, whose order changes"
        elif isinstance(part, str):  # which a key function may have made from an object
            fault = _HAS_ADDRESS if part is identity and re.search(f"{_ADDRESS}$", part) else None
        else:
            text = str(part) if part is identity else repr(part)
            fault = _HAS_ADDRESS if re.search(_ADDRESS, text) else None
        if fault:
            raise ValueError(
                f"the item key {identity!s:.80} {fault}, so a resumed run would not "
                "recognise it; pass key= to give each item a lasting one"
            )


def is_plain_value(item: object) -> bool:
    """Whether its text says all that there is to it."""
    from datetime import date, time, timedelta
    from enum import Enum
    from numbers import Number
    from uuid import UUID

    plain = (str, bytes, Number, type(None), os.PathLike, date, time, timedelta, UUID, Enum)
    return all(isinstance(part, (*plain, set, frozenset)) for part in _parts(item))


def _parts(value: object) -> Iterator[object]:
    """What is in its tuples, lists and dicts, at any depth."""
    pending, met = [value], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, tuple | list | dict):
            yield part
        elif id(part) not in met:
            met.add(id(part))
            pending += [*part, *part.values()] if isinstance(part, dict) else part
