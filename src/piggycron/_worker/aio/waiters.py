"""Who is waiting for what in asyncio.

Asyncio has no call for this. But whoever waits for a future leaves a callback on it, and that
callback holds the next future in line.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import Context, ContextVar
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any

_POLL_SECONDS = 0.05
_WRAPPERS = (BuiltinMethodType, partial, tuple)
_LINKS = (*_WRAPPERS, MethodType, deque)
_LIBRARIES = ("asyncio.", "anyio.", "asgiref.")
_LOOSE_TIES = ("shield.", "_wait.", "as_completed.", "_AsCompletedIterator.")
"""The callbacks of those ways to wait that pass no cancel on."""
_POOLS = ("concurrent.futures.", "anyio.", "asgiref.")

origin: ContextVar[object] = ContextVar("piggycron_origin")
"""Marks a run's coroutine, and so every asyncio task that it starts."""


def all_futures() -> list[Any]:
    """Those of this loop and of any pool. It looks through the whole heap, so use it rarely."""
    # Not get_objects(): a tuple that another thread is still filling must have no second holder.
    referrers = gc.get_referrers(Future, asyncio.get_running_loop())
    return [one for one in referrers if type(one) in (Future, asyncio.Future)]


def futures_awaited_by(is_ours: Callable[[Any], bool]) -> list[Any]:
    return [future for future in all_futures() if is_awaited_by(future, is_ours)]


def futures_in_threads_of(loop: asyncio.AbstractEventLoop) -> list[Any]:
    def is_of_loop(one: Any) -> bool:
        return is_future(one) and one.get_loop() is loop

    return [future for future in all_served() if any(map(is_of_loop, waiters(future)))]


def wait_for_threads(futures: list[Any]) -> None:
    """Until no pool is working on any of these. Cancelling a future does not end its thread."""
    while futures:
        served = set(map(id, all_served()))
        futures = [f for f in futures if id(f) in served or (type(f) is Future and not f.done())]
        time.sleep(_POLL_SECONDS * bool(futures))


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


def served_in(frame: FrameType) -> Iterator[object]:
    """The futures that a pool's thread is working on, innermost first."""
    for names in _variables_of_pool(frame):
        if future := names.get("future") or getattr(names.get("self"), "future", None):
            yield future


def calls_given_up_in(run: object) -> Iterator[object]:
    """Those that go on in a pool after the run has cancelled them itself, as `wait_for` does."""
    for frame in running_frames():
        held = []
        for names in _variables_of_pool(frame):
            held += [names.get("context"), *getattr(names.get("self"), "__dict__", {}).values()]
        for _ in range(4):  # as far as the `context.run` in the partial of a work item
            held += gc.get_referents(*(one for one in held if type(one) in _WRAPPERS))
        if _has_origin(run, held):
            yield from filter(_is_given_up, served_in(frame))


def calls_in_failed_gathers(run: object) -> Iterator[object]:
    """Those of the run's `run_in_executor`, which need no task."""
    for call in (one for one in all_futures() if type(one) is Future and not one.done()):
        futures = filter(is_future, next_in_line(call))
        if is_in_failed_gather(call) and any(stems_from(run, one) for one in futures):
            yield call


def _is_given_up(future: object) -> bool:
    """Whether asyncio was waiting for it, and is no longer. AnyIO's is an asyncio future itself."""
    futures = list(filter(is_future, waiters(future)))
    return bool(futures) and all(one is future or one.done() for one in futures)


def _variables_of_pool(frame: FrameType) -> Iterator[Any]:
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_globals.get("__name__", "").startswith(_POOLS):
            yield outer.f_locals


def is_future(one: object) -> bool:
    return issubclass(type(one), asyncio.Future)


def is_in_failed_gather(future: object) -> bool:
    return any(type(f).__name__ == "_GatheringFuture" and f.done() for f in next_in_line(future))


def all_served() -> list[object]:
    return [future for frame in running_frames() for future in served_in(frame)]


def running_frames() -> Iterable[FrameType]:
    """The innermost of each thread."""
    return sys._current_frames().values()  # noqa: SLF001


def is_task(one: object) -> bool:
    return issubclass(type(one), asyncio.Task)


def stems_from(run: object, task: object) -> bool:
    return _has_origin(run, gc.get_referents(task))  # Task.get_context() came with Python 3.12


def _has_origin(run: object, things: list[Any]) -> bool:
    return any(type(one) is Context and one.get(origin) is run for one in things)
