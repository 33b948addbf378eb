"""What a cleanup task would take now, by its own rules. For the command line and the page."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from ._scheduler import Scheduler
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
    with site.in_context():
        for result in cleanup.as_dry_run().legs(on_file):
            if time.monotonic() > deadline:
                return str(result), False
    return str(result), True
