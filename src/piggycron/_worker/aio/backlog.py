"""Log records of asyncio tasks that a run has started, held back until the run awaits them.

One that it never awaits may be working for visitors. Everything here happens in the loop's thread.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from .factory import Child
from .waiters import is_task, waiters

_MOST_CHARACTERS = 1_000_000
_MOST_OF_A_TASK = 1000
"""In records, so that a task that the run never awaits leaves room for the others."""


class _Record:
    """It counts toward the limit for as long as any task that might be awaited has it."""

    def __init__(self, text: str, backlog: Backlog) -> None:
        self.text, self.is_logged, self._backlog = text, False, backlog
        backlog.characters += len(text)

    def __del__(self) -> None:
        self._backlog.characters -= len(self.text)


class Backlog:
    def __init__(self, is_own: Callable[[Any], bool], log: Callable[[str], None]) -> None:
        self._is_own, self._log = is_own, log
        self._held: WeakKeyDictionary[Child, deque[_Record]] = WeakKeyDictionary()
        """Each task's records, with those of the tasks that it has awaited."""
        self.characters = self._left_out = 0

    def add(self, caller: object, text: str) -> None:
        """The caller is an asyncio task, the future of a thread's call, or None."""
        self._left_out += 1
        self._pass_to(caller, [_Record(text, self)])

    def close(self) -> None:
        for task, records in list(self._held.items()):
            if self._is_own(task):
                self._release(records)
            task.on_join = None
        self._held.clear()
        if self._left_out:
            self._log(f"[records left out, as they may not be this run's: {self._left_out:,}]")

    def _pass_to(self, waiter: object, records: Iterable[_Record]) -> None:
        tasks = list(filter(is_task, waiters(waiter)))
        if any(map(self._is_own, tasks)):
            for task in reversed(tasks):  # what they logged earlier comes first
                self._release(self._held.pop(task, ()))
            self._release(records)
        elif self.characters <= _MOST_CHARACTERS:
            for task in (one for one in tasks if type(one) is Child):
                held = self._held.setdefault(task, deque(maxlen=_MOST_OF_A_TASK))
                held.extend(() if held is records else records)
                task.on_join = self._on_join

    def _on_join(self, task: Child, waiter: object) -> None:
        if task.done():
            self._pass_to(waiter, self._held.get(task, ()))
        else:  # nobody may go on to await the gather that it is given to
            task.get_loop().call_soon(self._after_join, task, waiter)

    def _after_join(self, task: Child, waiter: object) -> None:
        if records := self._held.get(task):
            self._pass_to(waiter if task.done() else task, records)

    def _release(self, records: Iterable[_Record]) -> None:
        for record in records:
            if not record.is_logged:
                record.is_logged = True
                self._left_out -= 1
                self._log(record.text)
