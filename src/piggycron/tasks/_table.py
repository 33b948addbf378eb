"""A mapping of numbers that is small enough to hold one for each of a million files."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

_KEYS = 2**64 - 59  # a prime, so that every bit of ReFS's longer inode numbers counts
_BUCKETS = 1021

Number = TypeVar("Number", int, float)


class Table(Generic[Number]):
    """Numbers by whole number, 0 unless set, in a fraction of the memory of a dict."""

    def __init__(self, typecode: str) -> None:
        self._buckets: dict[int, tuple[array[int], array[Number]]]
        self._buckets = defaultdict(lambda: (array("Q"), array(typecode)))

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def __getitem__(self, key: int) -> Number:
        key %= _KEYS
        keys, values = self._buckets.get(key % _BUCKETS, ((), ()))
        at = bisect_left(keys, key)
        return values[at] if at < len(keys) and keys[at] == key else 0

    def __setitem__(self, key: int, value: Number) -> None:
        key %= _KEYS
        keys, values = self._buckets[key % _BUCKETS]
        at = bisect_left(keys, key)
        if at < len(keys) and keys[at] == key:
            values[at] = value
        else:
            keys.insert(at, key)
            values.insert(at, value)

    def change_all(self, change: Callable[[Number], Number]) -> None:
        for _, values in self._buckets.values():
            values[:] = array(values.typecode, map(change, values))
