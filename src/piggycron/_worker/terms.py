"""The terms on which due work is run. Hosts differ only in these, and in the thread they use."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .._model.rows import RunRow
from .._store import StoreError
from .._system.log import logger

_LONGEST_PERSISTENCE = 600.0


class RunLog(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> str | None:
        """Gives the text, if that is still to be stored."""


class RunLost(StoreError):
    """The store no longer knows this run as running, so trying again would not help."""


class Terms(NamedTuple):
    trigger: str
    stop: threading.Event
    slots_by: float = math.inf
    jobs_by: float = math.inf
    """What falls due after these times waits, so that no task can keep a caller for ever."""
    deadline: float = math.inf
    """When the time budget ends, on the monotonic clock."""
    by_hand: bool = False
    """Run the task once, due or not."""
    loop: Any = None
    """The app's event loop, for async tasks."""
    on_backlog: Callable[[], object] | None = None
    """Called when another of the task's jobs could run alongside."""
    on_error: Callable[[BaseException], object] | None = None
    open_log: Callable[[RunRow], RunLog] | None = None

    @property
    def for_claims(self) -> tuple[object, ...]:
        """Where these are equal, a job that was claimed on one's terms may be run on another's."""
        return self.trigger, self.stop, self.slots_by, self.jobs_by, self.by_hand

    def is_spent(self) -> bool:
        return time.monotonic() >= self.deadline

    def is_over(self) -> bool:
        return self.stop.is_set() or self.is_spent()

    def persist(self, attempt: Callable[[], Any], *, unless: type[StoreError] = RunLost) -> Any:
        """Keep trying to record finished work, since giving up makes it look interrupted."""
        ends, pause = min(self.deadline, time.monotonic() + _LONGEST_PERSISTENCE), 0.0
        while True:
            try:
                return attempt()
            except (RunLost, unless):
                raise
            except (StoreError, MemoryError) as error:
                if time.monotonic() >= ends:
                    raise
                if not pause and isinstance(error, StoreError):
                    logger().warning("finished work is not recorded yet: %s", error)
            time.sleep(pause := min(2 * pause or 0.05, 5.0))
