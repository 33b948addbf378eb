"""Which asyncio task has which other in its variables.

It enters an object only if it has found all references to it, and so never the app's. That makes
it cheap enough to use while a run goes on.
"""

from __future__ import annotations

import asyncio
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    TracebackType,
)
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from .waiters import callbacks_of, is_future, is_task, name_of, waiters

_LARGE = 200
_CALLS = (CoroutineType, FrameType, TracebackType, BaseException)
_PARTS_OF_A_JOIN = (CellType, GeneratorType, asyncio.Queue, deque, dict, list, set, tuple)


class Holding(NamedTuple):
    holder: ref[Any]
    references: int
    is_joined: bool
    """Whether the holder awaits it, or has it in a gather, an as_completed or a task group."""


class _Found:
    def __init__(self, thing: Any, holder: Any) -> None:
        self.thing, self.holder = thing, holder
        self.references = 0
        self.is_entered = self.is_joined = False


def count_references(box: Any) -> int:
    """To `box.thing`, besides the box's. As an argument it would have more, by Python's version."""
    return sys.getrefcount(box.thing) - 2


class Survey:
    def __init__(self, roots: Iterable[object], holder: Any) -> None:
        self.cost = 0
        self._found: dict[int, _Found] = {}
        ahead = deque(self._count(roots, holder))
        while ahead:
            if not (found := ahead.popleft()).is_entered and self._may_enter(found):
                found.is_entered = True
                ahead += self._enter(found)

    def holdings(self) -> WeakKeyDictionary[Any, Holding]:
        return WeakKeyDictionary(
            (one.thing, Holding(ref(one.holder), one.references, one.is_joined))
            for one in self._found.values()
            if is_task(one.thing)
        )

    def entered(self) -> set[int]:
        """The ids of what only the roots hold."""
        return {key for key, found in self._found.items() if found.is_entered}

    def _may_enter(self, found: _Found) -> bool:
        if issubclass(type(found.thing), (*_CALLS, asyncio.Future)) or _is_join(found):
            return True
        return count_references(found) <= found.references + _count_discards(found.thing)

    def _enter(self, found: _Found) -> list[_Found]:
        thing, holder = found.thing, found.holder
        if is_task(thing):
            return self._count([thing.get_coro()], thing)
        if _is_join(found):
            tasks = self._count(self._joined_in(thing), holder, references=0)
            for task in tasks:
                task.is_joined, task.holder = True, holder
            # Since Python 3.12, wait_for runs a coroutine in its caller's task.
            return tasks + self._count([getattr(thing, "cr_await", None)], holder)
        parts = [] if is_future(thing) else gc.get_referents(thing)
        if len(parts) > _LARGE and not any(map(is_task, parts[:8] + gc.get_referents(*parts[:8]))):
            self.cost += len(parts) // 50
            return []  # the run's data
        return self._count(parts, holder)

    def _count(self, things: Iterable[object], holder: Any, references: int = 1) -> list[_Found]:
        counted = []
        for thing in filter(gc.is_tracked, things):
            if (found := self._found.get(id(thing))) is None:
                found = self._found[id(thing)] = _Found(thing, holder)
            found.references += references
            counted.append(found)
        self.cost += len(counted)
        return counted

    def _joined_in(self, join: object) -> Iterator[object]:
        seen, ahead = {id(join)}, _parts_of(join)
        while ahead:
            if id(one := ahead.pop()) in seen:
                continue
            seen.add(id(one))
            if is_task(one):
                yield one
            elif issubclass(type(one), (*_PARTS_OF_A_JOIN, asyncio.Future)) or name_of(one):
                ahead += _parts_of(one)


def registry_of(task: Any) -> set[Any] | None:
    """The set that it will leave, as with `task.add_done_callback(tasks.discard)`."""
    owners = (one.__self__ for one in callbacks_of(task) if type(one) is BuiltinMethodType)
    return next((owner for owner in owners if type(owner) is set), None)


def _count_discards(thing: Any) -> int:
    """Each holds the set. That of a task that has just ended is on its way to the loop."""
    if type(thing) is not set or not is_task(next(iter(thing), None)):
        return 0
    tasks = list(filter(is_task, thing))
    pending = sum(registry_of(task) is thing for task in tasks)
    return pending and pending + sum(task.done() for task in tasks)


def _is_join(found: _Found) -> bool:
    kind = type(thing := found.thing)
    if kind.__name__ == "TaskGroup":  # which may be the app's
        return any(one is found.holder for one in waiters(thing))
    if kind is CoroutineType or kind is GeneratorType:
        code = thing.cr_code if kind is CoroutineType else thing.gi_code
        return bool(code.co_filename == asyncio.wait.__code__.co_filename)
    return kind.__name__ in ("FutureIter", "_GatheringFuture", "_AsCompletedIterator")


def _parts_of(one: Any) -> list[Any]:
    """Those that lead to what it waits for, and not to who waits for it."""
    kind = type(one)
    if kind is FunctionType:
        return [one.__closure__] if one.__qualname__.startswith("shield.") else []
    if is_future(one):
        return [*getattr(one, "_children", ()), *callbacks_of(one)]
    if kind.__name__ == "TaskGroup":
        return list(getattr(one, "_tasks", ()))
    if kind.__name__ == "_AsCompletedIterator":
        return [one._todo, one._done]  # noqa: SLF001
    if kind is CoroutineType or kind is GeneratorType:
        frame = one.cr_frame if kind is CoroutineType else one.gi_frame
        variables = frame.f_locals if frame else {}
        return [variables.get(name) for name in ("fs", "fut", "todo", "done")]
    return gc.get_referents(one)
