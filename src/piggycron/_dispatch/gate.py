"""When this process next needs to look at the store."""

from __future__ import annotations

import time

from .._worker.look import Look

_FOLDER_PERIOD = 1.0
_SERVER_PERIOD = 59.0
"""Hosts ration a database's connections and queries by the hour."""
_SERVER_RETRY = 5.0


class Gate:
    __slots__ = ("_failures", "_hold_ups", "_retry", "opens_at", "period", "wakes")

    def __init__(self, *, is_folder: bool) -> None:
        self.opens_at = 0.0
        """Requests need do nothing until this time on the monotonic clock."""
        self.wakes = 0
        self.period = _FOLDER_PERIOD if is_folder else _SERVER_PERIOD
        self._retry = min(self.period, _SERVER_RETRY)
        self._failures = self._hold_ups = 0

    def wake(self) -> None:
        """Something changed in this process, so look again at the first chance."""
        self.opens_at = 0.0
        self.wakes += 1

    def close(self) -> None:
        self.opens_at = time.monotonic() + self.period

    def open_within(self, seconds: float) -> None:
        self.opens_at = min(self.opens_at, time.monotonic() + seconds)

    def after_look(self, found: Look) -> None:
        self._failures, self._hold_ups = 0, self._hold_ups + 1 if found.is_held_up else 0
        self.open_within(found.next_due - found.now)
        # What is due may go to another process, which may then fall quiet.
        if found.due:
            self.open_within(self._retry)
        elif found.is_held_up:  # less and less often, since a run may last for hours
            self.open_within(self._retry * 2 ** min(self._hold_ups - 1, 10))

    def after_failure(self) -> None:
        self.open_within(2 ** min(self._failures, 10))
        self._failures += 1
