"""When a recurring task is next due. Pure arithmetic on Unix times."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from ._durations import describe_duration
from ._text import suggest


class Every:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.signature = f"every {seconds!r}"

    def __str__(self) -> str:
        return "every " + re.sub(r"^1 (\w+)$", r"\1", describe_duration(self.seconds))

    def first(self, now: float) -> float:
        return now

    def next(self, slot: float, started: float) -> float:
        # The first term prevents drift; the second keeps a late run from being followed at once.
        return max(slot + self.seconds, started + 0.9 * self.seconds)

    def latest(self, slot: float, now: float) -> float:
        """The last slot that has come, counting from `slot`."""
        return slot + max(0, now - slot) // self.seconds * self.seconds

    def adopt(self, due: float, planned_at: float, now: float) -> float:
        """The due time to use in place of one that another schedule planned."""
        return due if due <= planned_at else max(now, planned_at + self.seconds)

    def rewind(self, due: float, planned_at: float, now: float) -> float:
        """The due time to use after the clock went back from `planned_at` to `now`."""
        return now + min(self.seconds, due - planned_at)


_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {"minute": 60, "hour": 24, "day-of-month": 31, "month": 12, "day-of-week": 7}
_LONG_NAMES = (
    r"\b(sunday|monday|tues(day)?|wednesday|thur(s|sday)?|friday|saturday|january|february|march"
    r"|april|june|july|august|sept(ember)?|october|november|december)\b"
)
_EPOCH = datetime(1970, 1, 1)


class Cron:
    """The methods mean what those of `Every` do. cronsim sees wall-clock times only."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        try:
            self._fields = _normalise(expression)
        except ValueError as error:
            raise ValueError(f"cron={expression!r:.120}: {error}") from None
        self._zone = zone
        self.signature = f"cron {' '.join(self._fields)} {zone}"

    def __str__(self) -> str:
        from cronsim import CronSim

        words = CronSim(" ".join(self._fields), _EPOCH).explain()
        return f"{words[0].lower()}{words[1:]} ({self._zone})"

    def first(self, now: float) -> float:
        # Debian's rule: a wildcard follows elapsed time, a fixed time follows the calendar.
        if self._fields[0].startswith("*") or self._fields[1].startswith("*"):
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
        # Keeping a slot that both share lets old and new workers overlap during a deployment.
        shared = due <= now and self.first(due - 1) == due
        return due if shared else self.first(now)

    def rewind(self, due: float, planned_at: float, now: float) -> float:
        # A small step back must not repeat the slot that has just run.
        coming = self.first(now)
        return due if due <= self.first(coming) else coming

    def _wall_slots(self, wall_seconds: int) -> Iterator[datetime]:
        from cronsim import CronSim

        return CronSim(" ".join(self._fields), _EPOCH + timedelta(seconds=wall_seconds))

    def _offset(self, instant: int) -> int:
        offset = datetime.fromtimestamp(instant, self._zone).utcoffset() or timedelta()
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
            wall = next(slots).replace(tzinfo=self._zone)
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


def _normalise(expression: str) -> list[str]:
    from cronsim import CronSim, CronSimError

    if not isinstance(expression, str) or len(expression) > 1000:
        raise ValueError("must be text of at most 1,000 characters, such as '0 7 * * *'")
    text = expression.strip().lower()
    if text.startswith("@") and text not in _ALIASES:
        raise ValueError(f"is none of {', '.join(_ALIASES)}")
    fields = re.sub(_LONG_NAMES, lambda name: name[0][:3], _ALIASES.get(text, text)).split()
    if len(fields) != 5:
        raise ValueError(f"needs 5 fields ({' '.join(_FIELDS)}), not {len(fields)}")
    fields[4] = re.sub(r"(?<!sun)(?<!0)-(sun|0)\b", "-7", fields[4])
    for field, (name, size) in zip(fields, _FIELDS.items(), strict=True):
        if any(int(step) > size for step in re.findall(r"/(\d+)", field)):
            raise ValueError(f"the {name} field {field!r} steps past its range; use every=")
    try:
        next(CronSim(" ".join(fields), datetime(2000, 1, 1)))
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        field = dict(zip(_FIELDS, fields, strict=True))[name]
        raise ValueError(
            f"the {name} field {field!r} is malformed, out of range or runs backwards"
        ) from None
    except StopIteration:
        raise ValueError("its day and month fields never match") from None
    return fields


Schedule = Every | Cron


def parse_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        zone = zone if zone is UTC else str(zone)
    if zone is UTC or str(zone).strip().upper() == "UTC":
        return UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(str(zone).strip())
    except (ValueError, KeyError, OSError):
        known = zoneinfo.available_timezones()
    hint = suggest(str(zone), known) if known else " Run: pip install tzdata"
    raise ValueError(f"timezone={zone!r} is not a zone name such as 'Europe/Berlin'.{hint}")
