"""Which run, if any, the calling code is a part of."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .run import Run

active_run: ContextVar[Run | None] = ContextVar("piggycron_run", default=None)


def current_run() -> Run:
    """The run in progress. Only a task that the scheduler called has one."""
    if (run := active_run.get()) is None:
        raise RuntimeError(
            "current_run() works only in the thread of a task that the scheduler is running; "
            "use task.schedule(), or piggycron.testing.sandbox in tests"
        )
    return run
