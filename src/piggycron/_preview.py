"""What a cleanup task would take now, by its own rules. For the command line and the page."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import closing

from ._scheduler import Scheduler
from ._store import Store
from .tasks._cleanup import Cleanup


def can_preview(scheduler: Scheduler, task: str) -> bool:
    return isinstance(scheduler.dispatcher.site.spec(task).func, Cleanup)


def preview(
    scheduler: Scheduler, task: str, on_file: Callable[[str], object], seconds: float = math.inf
) -> tuple[str, bool]:
    """Call `on_file` with each path, relative to the folder. Changes nothing.

    Gives the result in words, and whether the whole folder was seen within `seconds`.
    Raises OSError or ValueError if the folder cannot be swept.
    """
    site, deadline = scheduler.dispatcher.site, time.monotonic() + seconds
    cleanup = site.spec(task).func
    assert isinstance(cleanup, Cleanup)
    legs = cleanup.as_dry_run().legs(on_file, _ReadOnlyMemory(site.store, task))
    with site.in_context(), closing(legs):
        for result in legs:
            if not result.is_final and time.monotonic() > deadline:
                break
    return str(result), result.is_final


class _ReadOnlyMemory:
    def __init__(self, store: Store, task: str) -> None:
        self._store, self.task = store, task

    def recall(self, name: str) -> str | None:
        with self._store.read() as db:
            return db.memo(self.task, name)

    def remember(self, name: str, text: str | None) -> bool:
        return True
