"""What a run has started through asyncio and has not waited for.

Asyncio keeps no list of that, but each of its tasks and `to_thread` calls holds a copy of the
context that it was started in.
"""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Iterator
from contextvars import Context
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from .scopes import inherited_run

OUR_TASK = "piggycron"
"""The name of the asyncio tasks that carry a run."""

_POLL_SECONDS = 0.05
_STRAGGLER_SECONDS = 2.0
"""When one branch of a `gather` fails, the others go on for a while."""


def has_lasting_tasks(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether an asyncio task that the current run started goes on after it."""
    ends = time.monotonic() + _STRAGGLER_SECONDS
    while (has_any := _has_tasks(loop)) and time.monotonic() < ends:
        time.sleep(_POLL_SECONDS)
    return has_any


def _has_tasks(loop: asyncio.AbstractEventLoop) -> bool:
    # Task.get_context() came with Python 3.12.
    tasks = (task for task in asyncio.all_tasks(loop) if task.get_name() != OUR_TASK)
    return any(True for task in tasks for _ in _contexts_in(task))


def thread_calls() -> dict[int, Context]:
    """The contexts of the `to_thread` calls that the current run is awaiting on this loop."""
    found: dict[int, Context] = {}
    for task in asyncio.all_tasks():
        innermost = awaited = task.get_coro()
        while awaited := _awaited_by(awaited):
            innermost = awaited
        found |= {id(context): context for context in _contexts_in(innermost)}
    return found


def _awaited_by(outer: Any) -> Any:
    """The coroutine or async generator that this one waits for, if it waits for one."""
    inner = getattr(outer, "cr_await", None) or getattr(outer, "ag_await", None)
    # A generator is awaited through a wrapper that does not say which.
    found = (inner, *gc.get_referents(inner))
    return next((one for one in found if isinstance(one, CoroutineType | AsyncGeneratorType)), None)


def wait_for_thread(call: Context) -> None:
    """A context cannot be entered while a thread is in it."""
    while True:
        time.sleep(_POLL_SECONDS)  # first, since its thread may be just about to enter
        try:
            call.run(int)
        except RuntimeError:
            continue
        return


def _contexts_in(holder: object) -> Iterator[Context]:
    run = inherited_run.get()
    for held in gc.get_referents(holder):
        if isinstance(held, Context) and held.get(inherited_run) is run:
            yield held
