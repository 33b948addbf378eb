"""Whether code on a shared event loop works for the run whose context it has.

The context cannot tell: an asyncio task that a run starts keeps it while it works for others.
"""

from __future__ import annotations

import asyncio
import gc
import sys
from contextvars import Context
from types import FunctionType
from typing import Any

from .._system.threads import running_loop
from .control import Control
from .current import active_run
from .waiters import is_awaited_by, is_task, served_in, waiters


def is_awaited_by_run(control: Control) -> bool:
    """Whether the run is waiting for the calling asyncio task, or for the calling thread."""
    app_loop = control.terms.loop
    if loop := running_loop():
        caller: object = asyncio.current_task()  # None in a callback, as of a connection
    else:
        # Read first: the task that has called this thread may not have got to its await yet.
        running, loop = asyncio.current_task(app_loop), app_loop
        served = next(served_in(sys._getframe()), None)  # noqa: SLF001
        caller = served if any(map(is_task, waiters(served))) else _if_in_run(running)
        if caller is None:
            return True
    if loop is not app_loop and any(map(_ends_its_loop, waiters(caller))):
        return True
    awaiter = control.awaiting
    return awaiter is not None and is_awaited_by(caller, awaiter.branches.includes)


def _ends_its_loop(callback: object) -> bool:
    """A loop that runs for one call, as that of `async_to_sync` does."""
    return type(callback) is FunctionType and callback.__name__ == "_run_until_complete_cb"


def _if_in_run(task: Any) -> Any:
    # Task.get_context() came with Python 3.12.
    contexts = [held for held in gc.get_referents(task) if type(held) is Context]
    return task if any(c.get(active_run) is active_run.get() for c in contexts) else None
