"""Times as the page shows them: exact, and in the site's zone."""

from __future__ import annotations

import time
from datetime import datetime, tzinfo
from typing import NamedTuple

from .._model.durations import describe_moment
from .._model.zones import moment

Time = datetime | float


class Clock(NamedTuple):
    zone: tzinfo
    now: float
    """By the store's clock, which is the one that decides what is due."""

    def local(self, when: Time) -> datetime:
        instant = when if isinstance(when, datetime) else moment(when)
        try:
            return instant.astimezone(self.zone)
        except OverflowError:  # the last hours of the year 9999
            return instant

    def exact(self, when: Time) -> str:
        return f"{self.local(when):%Y-%m-%d %H:%M:%S %Z}"

    def relative(self, when: Time) -> str:
        ahead = self.local(when).timestamp() - self.now
        return describe_moment(moment(min(time.time() + ahead, 253402300799)))
