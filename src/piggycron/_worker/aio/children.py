"""End the asyncio tasks that a run was awaiting as it was cut short, so that no run overlaps them.

It cancels only what a cancel of the run's function could reach, or what nobody else can hold. Any
other task may be the app's.
"""

from __future__ import annotations

import asyncio
import time
from typing import Any

from ..control import Control
from .branches import Branches
from .calls import calls_given_up_in, calls_in_failed_gathers, futures_awaited_by
from .owners import is_left_behind, note_owner, owners_of
from .pools import all_served
from .waiters import stems_from

_POLL_SECONDS = 0.05
_CLEANUP_SECONDS = 5.0


class Children:
    def __init__(self, control: Control, branches: Branches) -> None:
        self._control, self._branches = control, branches
        self._ending: set[Any] = set()
        self.abandoned: list[Any] = []
        """The futures that the run or its tasks were waiting for when they were cancelled."""

    def is_own(self, task: object) -> bool:
        """Whether the run cannot end while this asyncio task goes on."""
        return task in self._ending or self._branches.includes(task)

    def note_owners(self) -> None:
        """Before a cancel."""
        for task in self._pending():
            note_owner(task)

    async def end(self) -> None:
        await asyncio.sleep(0)  # for the owners of those that the run's last step has joined
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while tasks := set(filter(self._must_end, self._pending())):
            self._ending |= tasks
            # A second cancel would break off a cleanup, but a task may have swallowed the first.
            is_late = time.monotonic() > deadline
            self._cancel({task for task in tasks if is_late or not task.cancelling()})
            await asyncio.wait(tasks, timeout=_POLL_SECONDS)
        if all_served():
            self.abandoned += calls_given_up_in(self._control)
            self.abandoned += calls_in_failed_gathers(self._control)

    def _pending(self) -> set[Any]:
        """All that the run has started, however indirectly."""
        tasks = {one for one in asyncio.all_tasks() if stems_from(self._control, one)}
        return tasks - {self._branches.base.branch}

    def _must_end(self, task: Any) -> bool:
        if task in self._ending or task.get_loop() is not self._control.terms.loop:
            return True  # any loop but the app's ends with the run
        for owner in owners_of(task):
            if not (task.done() or task.cancelling() or is_left_behind(task)):
                return False
            if self.is_own(task := owner):
                return True
        return False

    def _cancel(self, tasks: set[Any]) -> None:
        if tasks:
            self.note_owners()
            self.abandoned += futures_awaited_by(tasks.__contains__)
        for task in tasks:
            task.cancel()
