"""Find a run's own asyncio tasks, and end them if it is cut short, so that no run overlaps them.

A task is the run's own if the run started it, awaits it or holds it, and the app does neither.
"""

from __future__ import annotations

import asyncio
import dis
import gc
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any

from ..control import Control
from . import heap
from .branches import Branches
from .waiters import (
    all_futures,
    all_served,
    calls_given_up_in,
    frames_of,
    futures_awaited_by,
    is_task,
    name_of,
    stems_from,
    waiters,
)

_OffLoop = Callable[[Callable[[], Any]], Awaitable[Any]]

_POLL_SECONDS = 0.05
_CLEANUP_SECONDS = 5.0
_SHIELD = ("shield.", "_log_on_exception")
_AS_COMPLETED = ("as_completed.", "_AsCompletedIterator.")


class Children:
    def __init__(self, control: Control, branches: Branches) -> None:
        self._control, self._branches = control, branches
        self.own: set[Any] = set()
        self._apps: set[Any] = set()
        self._frames: dict[Any, set[FrameType]] = {}
        self._awaited: dict[Any, set[Any]] = {}
        self.abandoned: list[Any] = []
        """The futures that the run or its tasks were waiting for when they were cancelled."""

    @property
    def _main(self) -> Any:
        return self._branches.base.branch

    def note(self) -> set[Any]:
        """Give the run's pending tasks, and keep the ties between them that a cancel undoes."""
        tasks = {one for one in asyncio.all_tasks() if stems_from(self._control, one)}
        tasks.discard(self._main)
        for task in filter(None, [*tasks, self._main]):
            self._frames.setdefault(task, set()).update(frames_of(task))
        for task in tasks:
            for waiter in waiters(task):
                if is_task(waiter) and waiter is not task:
                    self._awaited.setdefault(waiter, set()).add(task)
                elif name_of(waiter).startswith(_SHIELD):
                    self._apps.add(task)
        return tasks

    async def end(self, off_loop: _OffLoop) -> None:
        self._frames.setdefault(self._main, set()).update(_frames_in(self._branches.error))
        ended: list[object] = [self._branches.error]
        while own := await self.sort(off_loop, ended):
            self.own |= own
            ended += own
            await self._cancel(own)
        if all_served():
            self.abandoned += calls_given_up_in(self._control)
            self._abandon_calls()

    def _abandon_calls(self) -> None:
        """Those of `run_in_executor`, which need no task, in a failed gather or in a variable."""
        values = [value for frame in self._own_frames() for value in frame.f_locals.values()]
        lists = [value for value in values if type(value) in (list, tuple, set, dict)]
        held = {id(one) for one in values + gc.get_referents(*lists) if type(one) is asyncio.Future}
        calls = [one for one in all_futures() if type(one) is Future and not one.done()]
        self.abandoned += [call for call in self._left_by_own_gathers(calls) if not call.cancel()]
        # The app may want one that is in a variable, so that is only waited for.
        self.abandoned += [call for call in calls if not held.isdisjoint(map(id, waiters(call)))]

    async def sort(self, off_loop: _OffLoop, ended: list[object]) -> set[Any]:
        """Give pending tasks that are the run's own. What `ended` holds counts as the run's."""
        self.own.add(self._main)
        tasks = self.note() - self._apps
        if not tasks or asyncio.get_running_loop() is not self._control.terms.loop:
            return tasks
        # What a gather has made of a coroutine is that gather's alone, so the heap can wait.
        if ended and (left := self._left_by_own_gathers(filter(_is_made_by_gather, tasks))):
            return left
        others = asyncio.all_tasks() - tasks - {self._main, self._branches.supervisor}
        own: set[Any] = await off_loop(partial(self._sort_by_heap, tasks, others, ended))
        self.note()  # the loop has gone on meanwhile, and the app may have begun to await one
        is_outdated = any(own & self._awaited.get(other, set()) for other in others)
        return await self.sort(off_loop, ended) if is_outdated else own

    def _sort_by_heap(self, tasks: set[Any], others: set[Any], ended: list[object]) -> set[Any]:
        # One that has ended since it was noted may have left some of its own behind.
        walk, left = heap.Walk(), set(self._frames) - self._apps - self.own

        def take(roots: Iterable[object], holders: Iterable[Any], *, is_run: bool) -> set[Any]:
            """What the roots and holders hold or await, however indirectly."""
            taken, roots, holders = set(), list(roots), set(holders)
            while roots or holders:
                taken |= holders & left
                left.difference_update(holders)
                roots += [part for task in holders for part in self._variables(task)]
                found = walk.tasks_from(roots, through_errors=is_run)
                found.update(*(self._awaited.get(task, ()) for task in holders))
                roots, holders = [], found & left
            return taken

        shielded = [one for frame in self._own_frames() for one in _shielded_in(frame)]
        roots = [*heap.roots_of_app(), self._control.spec.func, *shielded]
        self._apps |= take(roots, others, is_run=False) & tasks
        own = take(ended, self.own, is_run=True)
        left &= tasks
        awaited = set().union(*(self._awaited.get(task, ()) for task in left))
        loners = {task for task in left - awaited if not _is_result_unwanted(task)}
        take([], loners, is_run=False)
        # A gather that failed, or an as_completed that was broken off, may show nobody's name.
        orphans = set(left)
        if loners or self._apps:
            orphans = self._left_by_own_gathers(left) | set(filter(_is_in_as_completed, left))
        return (own | take([], orphans, is_run=True)) & tasks

    def _variables(self, task: Any) -> list[object]:
        is_in_end = task is self._main and self._branches.has_returned
        return [None if is_in_end else task.get_coro(), *self._frames.get(task, ())]

    def _own_frames(self) -> set[FrameType]:
        return set().union(*(self._frames.get(task, ()) for task in self.own))

    def _left_by_own_gathers(self, tasks: Iterable[Any]) -> set[Any]:
        """Those in a gather whose error was raised in the run."""
        frames = self._own_frames()
        return {one for one in tasks if not frames.isdisjoint(_frames_in(_error_of_gather(one)))}

    async def _cancel(self, tasks: set[Any]) -> None:
        self.abandoned += futures_awaited_by(tasks.__contains__)
        uncancelled, deadline = set(tasks), time.monotonic() + _CLEANUP_SECONDS
        while tasks:
            # A second cancel would break off a cleanup, but a task may have swallowed the first.
            due = {t for t in uncancelled if not t.cancelling() or time.monotonic() > deadline}
            for task in due:
                task.cancel()
            uncancelled -= due
            _, tasks = await asyncio.wait(tasks, timeout=_POLL_SECONDS)


def _frames_in(error: BaseException | None) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))


def _shielded_in(frame: FrameType) -> list[object]:
    """Before Python 3.13 a shield leaves no trace once its wait is given up, except in the code."""
    if "shield" not in frame.f_code.co_names:
        return []
    loads = [one.argval for one in dis.get_instructions(frame.f_code) if "LOAD" in one.opname]
    return [frame.f_locals.get(name) for call, name in pairwise(loads) if call == "shield"]


def _is_made_by_gather(task: Any) -> bool:
    return not task._log_destroy_pending  # noqa: SLF001


def _error_of_gather(task: Any) -> BaseException | None:
    gathers = (one for one in waiters(task) if type(one).__name__ == "_GatheringFuture")
    return getattr(next(gathers, None), "_exception", None)


def _is_in_as_completed(task: Any) -> bool:
    return any(name_of(one).startswith(_AS_COMPLETED) for one in waiters(task))


def _is_result_unwanted(task: Any) -> bool:
    return _error_of_gather(task) is not None or _is_in_as_completed(task)
