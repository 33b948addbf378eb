"""A table that a cleanup remembers, as a log of its rows in pages. A later row wins.

The log ends at the first page that is not full. Its first page says on which of two sides the
others are, so one write replaces a whole log.
"""

from __future__ import annotations

import binascii
from collections.abc import Iterable, Iterator
from itertools import count, islice, takewhile
from struct import Struct
from typing import TYPE_CHECKING, Any

from ._table import KEYS, Row, Table

if TYPE_CHECKING:
    from ._memory import Memory

_ROWS_IN_PAGE = 1024
_OTHER_SIDE = {"a": "b", "b": "a"}


class SavedTable(Table):
    def __init__(self, fields: str, memory: Memory, name: str) -> None:
        super().__init__(fields)
        self._memory, self._name = memory, name
        self._entry = Struct(f"<Q{fields}")
        self._page_size = _ROWS_IN_PAGE * self._entry.size
        self._side, self._full_pages = "a", 0
        self.has_news = False
        while len(page := self._read_page()) == self._page_size:
            self._full_pages += 1
        self._tail = bytearray(page)

    def note(self, key: int, *row: Any) -> None:
        """Like `put`, and the next `save` stores it."""
        self._tail += self._put_and_pack(key, row)
        self.has_news = True

    def save(self) -> None:
        """What a full disk refuses waits for the next time."""
        size = self._page_size
        while self.has_news and self._write(self._side, self._full_pages, self._tail[:size]):
            self.has_news = len(self._tail) > size
            if self.has_news:
                del self._tail[:size]
                self._full_pages += 1

    def save_only(self, rows: Iterable[tuple[int, Row]]) -> None:
        """Replace the log with these, which may come from `drain`."""
        side, pages = _OTHER_SIDE[self._side], self._pages(rows)
        first = last = next(pages, b"")
        is_whole, number = self._clear(side), 0
        for number, last in enumerate(pages, 1):
            is_whole = is_whole and self._write(side, number, last)
        if is_whole and self._write(side, 0, first):
            self._side, self._full_pages, self._tail = side, number, bytearray(last)
            self.has_news = False
        self._clear(_OTHER_SIDE[self._side])

    def _put_and_pack(self, key: int, row: Row) -> bytes:
        self.put(key, *row)
        return self._entry.pack(key % KEYS, *row)

    def _pages(self, rows: Iterable[tuple[int, Row]]) -> Iterator[bytes]:
        entries = (self._put_and_pack(key, row) for key, row in rows)
        while page := b"".join(islice(entries, _ROWS_IN_PAGE)):
            yield page

    def _read_page(self) -> bytes:
        if not (text := self._memory.recall(self._page_name(self._side, self._full_pages))):
            return b""
        self._side, page = text[0], binascii.a2b_base64(text[1:])
        for entry in self._entry.iter_unpack(page):
            self.put(*entry)
        return page

    def _write(self, side: str, number: int, page: bytes | bytearray) -> bool:
        text = side + binascii.b2a_base64(page).decode() if page else None
        return self._memory.remember(self._page_name(side, number), text)

    def _clear(self, side: str) -> bool:
        """From the end, so that a kill leaves no page that cannot be found."""
        names = list(takewhile(self._memory.recall, (self._page_name(side, n) for n in count(1))))
        return all(self._memory.remember(name, None) for name in reversed(names))

    def _page_name(self, side: str, number: int) -> str:
        return f"{self._name} {side}{number}" if number else self._name
