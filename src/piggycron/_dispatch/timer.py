"""A thread that stands in for requests."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial

from .._system.threads import start_thread

_PRESUMED_DEAD = 5.0


class Timer:
    def __init__(self, tick: Callable[[], float]) -> None:
        """`tick` says how many seconds may pass until it is next called."""
        self.is_wanted = False
        self._tick = tick
        self._thread: object = None
        self._last_sign = (0, 0.0)

    def keep(self) -> None:
        """Start it unless it runs in this process. Raises RuntimeError if the host refuses."""
        pid, at = self._last_sign
        if self._thread is None or pid != os.getpid() or time.monotonic() - at > _PRESUMED_DEAD:
            self._thread, self._last_sign = object(), (os.getpid(), time.monotonic())
            start_thread(partial(self._run, self._thread))

    def stop(self) -> None:
        self.is_wanted, self._thread = False, None

    def _run(self, thread: object) -> None:
        while self._thread is thread:
            self._last_sign = (os.getpid(), time.monotonic())
            try:
                time.sleep(min(0.1, max(0.005, self._tick())))
            except MemoryError:
                time.sleep(0.1)
