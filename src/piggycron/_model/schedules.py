"""When a schedule's next slot comes. Pure arithmetic on Unix times."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo

from .crontab import parse_crontab
from .durations import Duration, describe_period, parse_duration
from .zones import parse_zone

_EPOCH = datetime(1970, 1, 1)


class Every:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.text = f"every {float(seconds)!r}"

    def __str__(self) -> str:
        return f"every {describe_period(self.seconds)}"

    def first(self, now: float) -> float:
        return now

    def next(self, slot: float, started: float) -> float:
        # The first term prevents drift; the second keeps a late run from being followed at once.
        return max(slot + self.seconds, started + 0.9 * self.seconds)

    def latest(self, slot: float, now: float) -> float:
        """The last slot that has come, counting from `slot`."""
        return slot + max(0, now - slot) // self.seconds * self.seconds

    def adopt(self, due: float, planned_at: float, now: float) -> float:
        """The slot to use in place of one that another rule planned."""
        # Not `due` itself: if the clock has gone back, that may be a cron slot which has run.
        return planned_at if due <= planned_at else max(now, planned_at + self.seconds)

    def rewind(self, due: float, now: float) -> float:
        """The due time to use while the clock is behind the time at which `due` was planned."""
        return min(due, now + self.seconds)


class Cron:
    """The methods mean what those of `Every` do. cronsim sees wall-clock times only."""

    def __init__(self, fields: tuple[str, ...], zone: tzinfo) -> None:
        self.fields = fields
        self.zone = zone
        self.text = f"cron {' '.join(fields)} {zone}"

    def __str__(self) -> str:
        from cronsim import CronSim

        words = CronSim(" ".join(self.fields), _EPOCH).explain()
        return f"{words[0].lower()}{words[1:]} ({self.zone})"

    def first(self, now: float) -> float:
        # Debian's rule: a wildcard follows elapsed time, a fixed time follows the calendar.
        if self.fields[0].startswith("*") or self.fields[1].startswith("*"):
            return self._next_elapsed(int(now))
        return self._next_fixed(int(now))

    def next(self, slot: float, started: float) -> float:
        return self.first(max(slot, started))

    def latest(self, slot: float, now: float) -> float:
        while (following := self.first(slot)) <= now:
            middle = (following + now) / 2
            later = self.first(middle)
            slot, now = (later, now) if later <= now else (following, middle)
        return slot

    def adopt(self, due: float, planned_at: float, now: float) -> float:
        return due if due <= now and self.is_slot(due) else self.first(now)

    def is_slot(self, time: float) -> bool:
        return self.first(time - 1) == time

    def rewind(self, due: float, now: float) -> float:
        # A small step back must not repeat the slot that has just run.
        coming = self.first(now)
        return due if due <= self.first(coming) else coming

    def _wall_slots(self, wall_seconds: int) -> Iterator[datetime]:
        from cronsim import CronSim

        return CronSim(" ".join(self.fields), _EPOCH + timedelta(seconds=wall_seconds))

    def _offset(self, instant: int) -> int:
        offset = datetime.fromtimestamp(instant, self.zone).utcoffset() or timedelta()
        return int(offset.total_seconds())

    def _offset_change(self, low: int, high: int) -> int:
        """The first instant after `low` with another offset, given that `high` has one."""
        before = self._offset(low)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._offset(middle) == before else (low, middle)
        return high

    def _next_fixed(self, after: int) -> int:
        slots = self._wall_slots(after + self._offset(after))
        while True:
            wall = next(slots).replace(tzinfo=self.zone)
            instant, other = int(wall.timestamp()), int(wall.replace(fold=1).timestamp())
            if other < instant:  # this time was skipped: run as the gap ends
                instant = self._offset_change(other, instant)
            if instant > after:
                return instant

    def _next_elapsed(self, after: int) -> int:
        while True:
            offset = self._offset(after + 1)
            wall = next(self._wall_slots(after + offset))
            instant = int((wall - _EPOCH).total_seconds()) - offset
            if self._offset(instant) == offset:
                return instant
            after = self._offset_change(after + 1, instant) - 1


Rule = Every | Cron


def make_rule(
    every: Duration | None, cron: str | None, timezone: str | tzinfo | None, site_zone: tzinfo
) -> Rule | None:
    """The rule that these options describe, if they describe one."""
    zone = site_zone if timezone is None else parse_zone(timezone)
    if cron is None:
        return None if every is None else Every(parse_duration("every", every))
    if every is not None:
        raise ValueError("give every= or cron=, not both")
    fields, own_zone = parse_crontab(cron)
    if own_zone is not None and timezone is not None and str(own_zone) != str(zone):
        raise ValueError(f"cron={cron!r} and timezone={str(zone)!r} name different zones")
    return Cron(fields, own_zone or zone)


@functools.lru_cache(maxsize=256)
def read_rule(text: str) -> Rule:
    """The rule whose `text` was stored."""
    kind, *words = text.split()
    if kind == "every":
        return Every(float(words[0]))
    return Cron(parse_crontab(" ".join(words[:5]))[0], parse_zone(" ".join(words[5:])))
