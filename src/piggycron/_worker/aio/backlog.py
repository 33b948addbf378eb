"""Log records of asyncio tasks that a run has started, held back until the run awaits them.

One that it never awaits may be working for visitors. Everything here happens in the loop's thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..runlog import Excerpt
from .factory import Child
from .waiters import is_awaited_by, waiters

_MOST_CHARACTERS = 1_000_000


class Backlog:
    def __init__(self, is_own: Callable[[Any], bool], log: Callable[[str], None]) -> None:
        self._is_own, self._log = is_own, log
        self._held: WeakKeyDictionary[Child, tuple[Excerpt, int]] = WeakKeyDictionary()
        """The text and the number of each task's records, with those of tasks that it awaited."""
        self._characters = self._left_out = 0

    def add(self, caller: object, text: str, records: int = 1) -> None:
        """The caller is an asyncio task, the future of a thread's call, or None."""
        if is_awaited_by(caller, self._is_own):
            return self._log(text)
        self._left_out += records
        if self._characters < _MOST_CHARACTERS and (task := _outermost_child(caller)):
            before, count = self._held.get(task, (Excerpt(), 0))
            after = before.add(text.removesuffix("\n") + "\n")
            self._held[task], task.on_join = (after, count + records), self._pass_on
            self._characters += after.size - before.size
        return None

    def close(self) -> None:
        for task in list(self._held):
            if self._is_own(task):
                self._log(self._take(task)[0])
            task.on_join = None
        self._held.clear()
        if self._left_out:
            self._log(f"[records left out, as they may not be this run's: {self._left_out:,}]")

    def _pass_on(self, task: Child, waiter: object) -> None:
        # A visitor's request may await it too, and the run after that.
        if is_awaited_by(waiter, self._is_own) or _outermost_child(waiter):
            self.add(waiter, *self._take(task))

    def _take(self, task: Child) -> tuple[str, int]:
        (text, records), task.on_join = self._held.pop(task), None
        self._characters -= text.size
        self._left_out -= records
        return str(text), records


def _outermost_child(caller: object) -> Child | None:
    """The queue of an `as_completed` has ended tasks in it, which wait for nothing."""
    children = [one for one in waiters(caller) if type(one) is Child]
    return next((one for one in reversed(children) if one is caller or not one.done()), None)
