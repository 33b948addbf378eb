"""The oldest of any number of files, in order, in bounded memory."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Iterator, Sequence

Candidate = tuple[float, str, int]
"""A file's date, path and size. The path settles the order of files with one date."""

FIRST: Candidate = (-math.inf, "", 0)
LAST: Candidate = (math.inf, "", 0)

_MOST_BYTES = 12_000_000
_BLOCK = 2048
_SAMPLE_EVERY = 64
_LONGEST_SLICE = 192  # in samples


class _Block:
    """Columns take a fifth of the memory that tuples would."""

    def __init__(self, dates: Sequence[float], paths: Sequence[str], sizes: Sequence[int]) -> None:
        self._dates, self._sizes = array("d", dates), array("q", sizes)
        self._paths = "\0".join(paths).encode(errors="surrogatepass")
        self._span = min(dates), max(dates)
        every = slice(None, None, _SAMPLE_EVERY)
        self.samples = list(zip(dates[every], paths[every], sizes[every], strict=True))
        self.bytes = (len(self._paths) + 20 * len(dates)) * 65 // 64

    def between(self, after: Candidate, last: Candidate) -> list[Candidate]:
        low, high = after[0], last[0]
        if high < self._span[0] or self._span[1] < low:
            return []
        paths = self._paths.decode(errors="surrogatepass").split("\0")
        rows = zip(self._dates, paths, self._sizes, strict=True)
        return [row for row in rows if low <= row[0] <= high and after < row <= last]


class Oldest:
    """Holds every candidate from `after` up to `last`, and lowers `last` when it grows too big."""

    def __init__(self, after: Candidate = FIRST) -> None:
        self._after, self.last = after, LAST
        self._blocks: list[_Block] = []
        self._bytes = 0
        self._dates: list[float] = []
        self._paths: list[str] = []
        self._sizes: list[int] = []
        self.upcoming: deque[Candidate] = deque()
        """The next that iterating will give, as far as they are sorted."""

    def add(self, dates: Sequence[float], paths: Sequence[str], sizes: Sequence[int]) -> None:
        self._dates += dates
        self._paths += paths
        self._sizes += sizes
        if len(self._dates) >= _BLOCK:
            self._pack()
            if self._bytes > _MOST_BYTES:
                self._halve()

    def __iter__(self) -> Iterator[Candidate]:
        """Sorts a slice at a time, since most sweeps want only the first few."""
        self._pack()
        samples, after, at, length = self._samples(), self._after, 0, 16
        while after < self.last:
            at, length = at + length, min(2 * length, _LONGEST_SLICE)
            last = samples[at] if at < len(samples) else self.last
            rows = (row for block in self._blocks for row in block.between(after, last))
            self.upcoming = deque(sorted(rows))
            while self.upcoming:
                yield self.upcoming.popleft()
            after = last

    def _samples(self) -> list[Candidate]:
        rows = (row for block in self._blocks for row in block.samples)
        return sorted(row for row in rows if self._after < row <= self.last)

    def _pack(self) -> None:
        dates, paths, sizes = self._dates, self._paths, self._sizes
        self._dates, self._paths, self._sizes = [], [], []
        if dates and min(dates) <= self.last[0] and max(dates) >= self._after[0]:
            self._append(_Block(dates, paths, sizes))

    def _append(self, block: _Block) -> None:
        self._blocks.append(block)
        self._bytes += block.bytes

    def _halve(self) -> None:
        """Blocks may hold rows that are out of range. This drops those too."""
        held = sum(len(block.samples) for block in self._blocks)
        if len(samples := self._samples()) > held // 2:
            self.last = samples[held // 2]
        blocks, self._blocks, self._bytes = self._blocks, [], 0
        while blocks:
            if rows := blocks.pop().between(self._after, self.last):
                self._append(_Block(*zip(*rows, strict=True)))
