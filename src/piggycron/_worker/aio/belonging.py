"""Whether code on a shared event loop works for the run whose context it has.

The context cannot tell: an asyncio task that a run starts keeps it while it works for others.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType

from ..._system.threads import running_loop
from ..control import Control
from .pools import served_in
from .waiters import is_awaited_by, is_task, stems_from, waiters

_LONGEST_WAIT = 0.5
"""For a task to get from calling a thread to its await. It may be blocking on that thread."""


def log_if_own(control: Control, log: Callable[[str], None], line: str) -> None:
    """Log it if the run is waiting for the calling asyncio task or thread, or else hold it back."""
    app_loop, awaiter = control.terms.loop, control.awaiting
    if loop := running_loop():
        caller: object = asyncio.current_task()  # None in a callback, as of a connection
    else:
        if (caller := _caller_of_thread(control)) is None:
            return log(line)
        loop = next((one.get_loop() for one in waiters(caller) if is_task(one)), app_loop)
    if loop is not app_loop and any(map(_ends_its_loop, waiters(caller))):
        return log(line)
    if awaiter is None or awaiter.loop is None:
        return None
    if awaiter.is_on_loop():
        awaiter.hold_back(caller, line, log)
    elif is_awaited_by(caller, awaiter.is_own):
        log(line)
    else:
        with suppress(RuntimeError):  # the loop has ended
            caller = caller if loop is awaiter.loop else None
            awaiter.loop.call_soon_threadsafe(awaiter.hold_back, caller, line, log)
    return None


def _caller_of_thread(control: Control) -> object:
    """The future that a task awaits for this thread, or the task that has yet to get that far."""
    loop, awaiter, deadline = control.terms.loop, control.awaiting, time.monotonic() + _LONGEST_WAIT
    future = next(served_in(sys._getframe()), None)  # noqa: SLF001
    while True:
        running = asyncio.current_task(loop)  # read first, or it might await in between
        if any(map(is_task, waiters(future))):
            return future
        if not stems_from(control, running):
            return None
        # An eager task would end, and leave no trace of its starter, if this thread ended first.
        may_be_eager = awaiter and not is_awaited_by(running, awaiter.is_own)
        if not (future and may_be_eager) or time.monotonic() > deadline:
            return running
        time.sleep(0.001)


def _ends_its_loop(callback: object) -> bool:
    """A loop that runs for one call, as that of `async_to_sync` does."""
    return type(callback) is FunctionType and callback.__name__ == "_run_until_complete_cb"
