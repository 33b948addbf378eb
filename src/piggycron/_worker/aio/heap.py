"""Which asyncio tasks can be reached from where. It reads the whole heap, so use it rarely."""

from __future__ import annotations

import asyncio
import gc
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from .waiters import is_task, running_frames

_MACHINERY = (
    *("asyncio.events", "asyncio.taskgroups", "asyncio.timeouts", "asyncio.tasks", "uvloop"),
    *("concurrent.futures", "anyio", "asgiref.sync", "asgiref.current_thread_executor"),
    *("aiohttp.helpers", "async_timeout", "piggycron._worker"),
)
"""These note a task so as to wake it or time it out, which is not to keep it."""


class Walk:
    """Visits each object once, so that it counts for the first roots that lead to it."""

    def __init__(self) -> None:
        modules = [m for name, m in sys.modules.copy().items() if name.startswith(_MACHINERY)]
        self._seen: dict[int, object] = {id(one): one for one in gc.get_referents(*modules)}
        self._is_barred: dict[int, bool] = {}

    def tasks_from(self, roots: Iterable[object], *, through_errors: bool) -> set[Any]:
        """The pending tasks, whose own variables it does not enter."""
        found, ahead, seen = set(), list(roots), self._seen
        while ahead:
            if id(one := ahead.pop()) in seen:
                continue
            kind = type(one)
            if kind is dict or kind is list or kind is tuple:  # most of a heap
                parts = gc.get_referents(one)
            elif issubclass(kind, asyncio.Future):
                if is_task(one) and not one.done():  # type: ignore[attr-defined]
                    found.add(one)
                    continue
                parts = _contents(one)
            elif (kind is TracebackType or kind is FrameType) and not through_errors:
                continue
            else:
                parts = [] if self._bars(one if kind is type else kind) else gc.get_referents(one)
            seen[id(one)] = one
            ahead += filter(gc.is_tracked, parts)
        return found

    def _bars(self, kind: Any) -> bool:
        if id(kind) not in self._is_barred:
            is_loop = issubclass(kind, asyncio.AbstractEventLoop)
            module = str(getattr(kind, "__module__", ""))
            is_machinery = module.startswith(_MACHINERY) and not issubclass(kind, BaseException)
            self._is_barred[id(kind)] = is_loop or is_machinery
        return self._is_barred[id(kind)]


def _contents(future: Any) -> list[object]:
    """Without its callbacks: to wake a task is not to keep it."""
    errors = [one for one in gc.get_referents(future) if issubclass(type(one), BaseException)]
    return [getattr(future, "_result", None), *getattr(future, "_children", ()), *errors]


def roots_of_app() -> Iterator[object]:
    """Its modules, and its threads' variables, short of the calls that a loop or pool makes."""
    yield sys.modules
    for innermost in running_frames():
        for frame, _ in reversed(list(traceback.walk_stack(innermost))):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_MACHINERY) or frame.f_code.co_flags & inspect.CO_COROUTINE:
                break
            yield from list(frame.f_locals.values())
