"""Log a fault once, however often it is met, and again after an hour or once it has cleared."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._store import StoreError
from .._system import hosts
from .._system.log import logger
from .markers import Marker

_EVERY = 3600.0


class Complaints:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._failing: set[str] = set()
        self._logged: dict[str, float] = {}

    def complain(self, topic: str, message: str, error: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._logged.get(topic, -math.inf) < _EVERY:
            return
        self._logged[topic] = now
        if hosts.is_short_lived():
            marker = Marker(f"{self._subject} {topic}")
            if marker.seconds_left(_EVERY):
                return
            marker.set(_EVERY)
        logger().error("%s", message, exc_info=error)

    def about_task(self, name: str, error: BaseException) -> None:
        if isinstance(error, StoreError):
            self._failing.add(name)
            self.complain("store", str(error))
        elif name:
            self.complain(f"task {name}", f"background work for task {name!r} failed", error)
        else:
            self.complain("unexpected", "background work failed", error)

    @contextmanager
    def contained(self, name: str = "") -> Iterator[None]:
        """Around the work for one task, or with no name for a look."""
        try:
            yield
        except BaseException as error:
            with suppress(Exception):  # memory may be too short even for a message
                self.about_task(name, error)
        else:
            if name in self._failing:
                self._failing.discard(name)
                if not self._failing:
                    self._logged.pop("store", None)

    def forget_all_but(self, names: set[str]) -> None:
        self._failing &= names
