"""A mapping that is small enough to hold a row of numbers for each of a million files."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from struct import Struct
from typing import Any

KEYS = 2**64 - 59  # a prime, so that every bit of ReFS's longer inode numbers counts
_BUCKETS = 1021

Row = Sequence[Any]


class Table:
    """Rows by whole number, in a fraction of the memory of a dict. With no fields it is a set."""

    def __init__(self, fields: str = "") -> None:
        self._row = Struct(f"<{fields}")
        self._buckets: dict[int, tuple[array[int], bytearray]]
        self._buckets = defaultdict(lambda: (array("Q"), bytearray()))

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def __contains__(self, key: int) -> bool:
        return self.get(key) is not None

    def get(self, key: int) -> Row | None:
        key %= KEYS
        keys, rows = self._buckets.get(key % _BUCKETS, ((), b""))
        at = bisect_left(keys, key)
        if at < len(keys) and keys[at] == key:
            return self._row.unpack_from(rows, at * self._row.size)
        return None

    def put(self, key: int, *row: Any) -> None:
        key %= KEYS
        keys, rows = self._buckets[key % _BUCKETS]
        at = bisect_left(keys, key)
        start = at * self._row.size
        if at < len(keys) and keys[at] == key:
            self._row.pack_into(rows, start, *row)
        else:
            keys.insert(at, key)
            rows[start:start] = self._row.pack(*row)

    def rows(self) -> Iterator[Row]:
        for _, rows in self._buckets.values():
            yield from self._row.iter_unpack(rows)

    def drain(self) -> Iterator[tuple[int, Row]]:
        """Takes each row out, so that putting them back needs no more memory."""
        for bucket in list(self._buckets):
            keys, rows = self._buckets.pop(bucket)
            yield from zip(keys, self._row.iter_unpack(rows), strict=True)
