"""The calls in threads that a run leaves behind when it is cut short, and must wait for."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .pools import all_served, running_frames, served_in, variables_of_pool
from .waiters import (
    WRAPPERS,
    has_origin,
    is_awaited_by,
    is_future,
    is_in_failed_gather,
    next_in_line,
    stems_from,
    waiters,
)

_POLL_SECONDS = 0.05


def futures_awaited_by(is_ours: Callable[[Any], bool]) -> list[Any]:
    return [future for future in _all_futures() if is_awaited_by(future, is_ours)]


def futures_in_threads_of(loop: asyncio.AbstractEventLoop) -> list[Any]:
    def is_of_loop(one: Any) -> bool:
        return is_future(one) and one.get_loop() is loop

    return [future for future in all_served() if any(map(is_of_loop, waiters(future)))]


def calls_given_up_in(run: object) -> Iterator[object]:
    """Those that go on in a pool after the run has cancelled them itself, as `wait_for` does."""
    for frame in running_frames():
        held = []
        for names in variables_of_pool(frame):
            held += [names.get("context"), *getattr(names.get("self"), "__dict__", {}).values()]
        for _ in range(4):  # as far as the `context.run` in the partial of a work item
            held += gc.get_referents(*(one for one in held if type(one) in WRAPPERS))
        if has_origin(run, held):
            yield from filter(_is_given_up, served_in(frame))


def calls_in_failed_gathers(run: object) -> Iterator[object]:
    """Those of the run's `run_in_executor`, which need no task."""
    for call in (one for one in _all_futures() if type(one) is Future and not one.done()):
        futures = filter(is_future, next_in_line(call))
        if is_in_failed_gather(call) and any(stems_from(run, one) for one in futures):
            yield call


def wait_for_threads(futures: list[Any]) -> None:
    """Until no pool is working on any of these. Cancelling a future does not end its thread."""
    while futures:
        served = set(map(id, all_served()))
        futures = [f for f in futures if id(f) in served or (type(f) is Future and not f.done())]
        time.sleep(_POLL_SECONDS * bool(futures))


def _all_futures() -> list[Any]:
    """Those of this loop and of any pool. It looks through the whole heap, so use it rarely."""
    # Not get_objects(): a tuple that another thread is still filling must have no second holder.
    referrers = gc.get_referrers(Future, asyncio.get_running_loop())
    return [one for one in referrers if type(one) in (Future, asyncio.Future)]


def _is_given_up(future: object) -> bool:
    """Whether asyncio was waiting for it, and is no longer. AnyIO's is an asyncio future itself."""
    futures = list(filter(is_future, waiters(future)))
    return bool(futures) and all(one is future or one.done() for one in futures)
