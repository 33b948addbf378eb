"""End the asyncio tasks that a run was awaiting as it was cut short, so that no run overlaps them.

It cancels only what a cancel of the run's function could reach, or what nobody else can hold. Any
other task may be the app's.
"""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from ..control import Control
from .branches import Branches
from .waiters import (
    all_futures,
    all_served,
    calls_given_up_in,
    frames_of,
    futures_awaited_by,
    is_awaited_by,
    is_future,
    stems_from,
    waiters,
)

_POLL_SECONDS = 0.05
_CLEANUP_SECONDS = 5.0


class Children:
    def __init__(self, control: Control, branches: Branches) -> None:
        self._control, self._branches = control, branches
        self.own: set[Any] = set()
        """Those that end with the run."""
        self._cancelled: set[Any] = set()
        self._awaited: dict[Any, set[FrameType]] = {}
        """Those that the run was awaiting as it was cut short, and their frames."""
        self._frames: set[FrameType] = set()
        """Those of the run's function and of its own tasks."""
        self.abandoned: list[Any] = []
        """The futures that the run or its tasks were waiting for when they were cancelled."""

    def is_own(self, task: object) -> bool:
        """Whether this asyncio task is known to work for the run."""
        return task in self.own or self._branches.includes(task)

    def note_awaited(self) -> None:
        """Before a cancel, which undoes the ties that show it."""
        for task in filter(None, [self._branches.base.branch, *self._pending()]):
            if is_awaited_by(task, self.is_own):
                self._awaited.setdefault(task, set()).update(frames_of(task))

    def _pending(self) -> set[Any]:
        """All that the run has started, however indirectly."""
        tasks = {one for one in asyncio.all_tasks() if stems_from(self._control, one)}
        return tasks - {self._branches.base.branch}

    async def end(self, error: BaseException | None) -> None:
        self._frames.update(_frames_in(error))
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while tasks := self._pending_own():
            # A second cancel would break off a cleanup, but a task may have swallowed the first.
            is_late = time.monotonic() > deadline
            self._cancel(
                {one for one in tasks - self._cancelled if is_late or not one.cancelling()}
            )
            await asyncio.wait(tasks, timeout=_POLL_SECONDS)
        if all_served():
            self.abandoned += calls_given_up_in(self._control)
            # Those of `run_in_executor` need no task.
            calls = [one for one in all_futures() if type(one) is Future and not one.done()]
            left = self._left_by_gathers(calls)
            calls = [call for call in calls if next(filter(is_future, waiters(call)), None) in left]
            self.abandoned += [call for call in calls if not call.cancel()]

    def _pending_own(self) -> set[Any]:
        # A cancel does not pass through `shield` or `wait`.
        reached = {task for task in self._awaited if task.cancelling()} | self._cancelled
        self._frames.update(*(self._awaited.get(task, ()) for task in reached))
        own = tasks = self._pending()
        if asyncio.get_running_loop() is self._control.terms.loop:  # any other ends with the run
            own = {one for one in tasks if getattr(one, "as_completed_in", None) in self._frames}
            own.update(tasks & (reached | self._left_by_gathers(tasks)))
        self.own |= own | reached
        return own

    def _cancel(self, tasks: set[Any]) -> None:
        if tasks:
            self.note_awaited()
            self.abandoned += futures_awaited_by(tasks.__contains__)
            self._cancelled |= tasks
        for task in tasks:
            task.cancel()

    def _left_by_gathers(self, futures: Iterable[Any]) -> set[Any]:
        """All in the gathers that wait for any of these, and whose error was raised in the run."""
        gathers = {one for future in futures for one in waiters(future) if _is_gather(one)}
        errors = {one: one._exception for one in gathers}  # noqa: SLF001
        ahead = [one for one in gathers if not self._frames.isdisjoint(_frames_in(errors[one]))]
        left = set()
        while ahead:
            left.add(one := ahead.pop())
            ahead += one._children if _is_gather(one) else ()  # noqa: SLF001
        return left


def _frames_in(error: BaseException | None) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))


def _is_gather(one: object) -> bool:
    return type(one).__name__ == "_GatheringFuture"
