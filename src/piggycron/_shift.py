"""The terms on which due work is run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple


class Shift(NamedTuple):
    trigger: str
    cutoff: float = math.inf
    """Jobs due after this time wait, so that no task can keep a shift going for ever."""
    stopping: Callable[[], bool] = bool
    deadline: float = math.inf
    """When the time budget ends, on the monotonic clock."""
    by_hand: bool = False
    """Run the task once, due or not."""
    on_run: Callable[[bool], object] = bool
    """Called with True as a run starts, and with False as it ends."""

    def spent(self) -> bool:
        return time.monotonic() >= self.deadline
