"""Who is waiting for what in asyncio.

Asyncio has no call for this. But whoever waits for a future leaves a callback on it, and that
callback holds the next future in line.
"""

from __future__ import annotations

import asyncio
import gc
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import Context, ContextVar
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from .pools import running_frames, served_in

WRAPPERS = (BuiltinMethodType, partial, tuple)
_LINKS = (*WRAPPERS, MethodType, deque)
_LIBRARIES = ("asyncio.", "anyio.", "asgiref.")
_LOOSE_TIES = ("shield.", "_wait.", "as_completed.", "_AsCompletedIterator.")
"""The callbacks of those ways to wait that pass no cancel on."""

origin: ContextVar[object] = ContextVar("piggycron_origin")
"""Marks a run's coroutine, and so every asyncio task that it starts."""


def is_awaited_by(future: object, is_ours: Callable[[Any], bool]) -> bool:
    return any(map(is_ours, filter(is_task, waiters(future))))


def waiters(future: object) -> Iterator[Any]:
    """The future itself, and all that waits for it, however indirectly."""
    return _walk(future, _held_by)


def next_in_line(future: object) -> Iterator[Any]:
    """What waits for it and would cancel it, as far as the first task on each way."""

    def held_firmly_by(one: Any) -> Iterable[object]:
        is_loose = type(one) in (FunctionType, MethodType) and _name(one).startswith(_LOOSE_TIES)
        return () if is_loose or (is_task(one) and one is not future) else _held_by(one)

    return islice(_walk(future, held_firmly_by), 1, None)


def _name(callback: Any) -> str:
    return str(getattr(callback, "__qualname__", ""))


def _walk(start: object, onward: Callable[[Any], Iterable[object]]) -> Iterator[Any]:
    seen, ahead = {}, [start]
    while ahead:
        if id(one := ahead.pop()) not in seen:
            seen[id(one)] = one
            yield one
            ahead += onward(one)


def _held_by(one: Any) -> Iterable[object]:
    """It goes by type, since asking a proxy for its class would run a site's code."""
    kind = type(one)
    if is_future(one):
        callbacks = [callback for callback, _ in one._callbacks or ()]  # noqa: SLF001
        return callbacks + _blocked_by(one) if is_task(one) else callbacks
    if kind is Future:
        return getattr(one, "_done_callbacks", ())
    # A site's own callback may hold anything, such as a queue that the run happens to await.
    if kind is FunctionType:
        variables = gc.get_referents(*one.__closure__ or ()) if _is_librarys(one) else ()
        # Since Python 3.14, a shield has its caller here even after that has stopped waiting.
        return [variable for variable in variables if not is_task(variable)]
    if kind in _LINKS:
        return gc.get_referents(one) if kind is not partial or _is_librarys(one.func) else ()
    if issubclass(kind, asyncio.Queue):  # not its items, which may be thousands of ended tasks
        return [one._getters]  # noqa: SLF001
    is_loop = issubclass(kind, asyncio.AbstractEventLoop)
    if str(kind.__module__).startswith(("asyncio.", "anyio.")) and not is_loop:  # as a task group
        held = gc.get_referents(one)
        return held + gc.get_referents(*(part for part in held if type(part) is dict))
    return ()


def _is_librarys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES)


def _blocked_by(task: Any) -> list[object]:
    """The future of the thread that waits for this task in `async_to_sync`, with no callback."""
    coroutine = task.get_coro()
    if getattr(coroutine, "__qualname__", "") != "AsyncToSync.main_wrap":
        return []
    frame = coroutine.cr_frame
    result = frame.f_locals.get("call_result") if frame else None
    for innermost in running_frames():
        for outer, _ in traceback.walk_stack(innermost):
            is_call = outer.f_code.co_qualname == "AsyncToSync.__call__"
            if result and is_call and outer.f_locals.get("call_result") is result:
                return list(islice(served_in(outer), 1))
    return []


def is_future(one: object) -> bool:
    return issubclass(type(one), asyncio.Future)


def is_in_failed_gather(future: object) -> bool:
    return any(type(f).__name__ == "_GatheringFuture" and f.done() for f in next_in_line(future))


def is_task(one: object) -> bool:
    return issubclass(type(one), asyncio.Task)


def stems_from(run: object, task: object) -> bool:
    return has_origin(run, gc.get_referents(task))  # Task.get_context() came with Python 3.12


def has_origin(run: object, things: list[Any]) -> bool:
    return any(type(one) is Context and one.get(origin) is run for one in things)
