"""Durations as people write them, and back."""

from __future__ import annotations

import re
import time
from datetime import datetime, timedelta

Duration = timedelta | str

_LONGEST = 100 * 365 * 86400
_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w wk wks week weeks",
    }.items()
    for spelling in spellings.split()
}
_WORDS = {"minutely": "1 min", "hourly": "1h", "daily": "1d", "weekly": "1w"}
_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]+)\.?,? ?(?:and )?", re.ASCII | re.IGNORECASE)
_HINTS = (
    (r"^[-\u2212]", "is negative"),
    (r"^[\d.]+$", "has no unit; write '90s', '15 min' or '2 days'"),
    (r"\d:\d", "could be hours or minutes; write '1h30m' or '1 min 30s'"),
    (r"\d,\d", "has a comma, which could mark decimals or thousands; write '1.5h' or '1500s'"),
    (r"mo|y(ea)?r|\d ?y", "is in months or years, whose length varies; write '30 days'"),
    (r"", "is not a duration; write '90s', '15 min', '1h30m' or '2 days'"),
)


def parse_duration(option: str, value: object, *, allow_bare_m: bool = True) -> float:
    """Return the seconds in `value`, or raise ValueError naming `option` and the cause."""
    try:
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
        else:
            seconds = _parse_text(" ".join(str(value).split()), allow_bare_m)
        if seconds <= 0:
            raise ValueError("must be more than zero, and not negative")
        if seconds > _LONGEST:
            raise ValueError("is longer than 100 years")
    except ValueError as error:
        raise ValueError(f"{option}={value!r:.120} {error}") from None
    return seconds


def _parse_text(text: str, allow_bare_m: bool) -> float:
    if len(text) > 100:
        raise ValueError("is longer than 100 characters")
    text = _WORDS.get(text.lower(), text)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit.lower() not in _UNITS for _, unit in parts):
        raise ValueError(next(hint for shape, hint in _HINTS if re.search(shape, text.lower())))
    total, previous = 0.0, float("inf")
    for number, unit in parts:
        # Only after hours is it certain that "m" does not mean months.
        if previous != 3600 and (unit == "M" or (unit == "m" and not allow_bare_m)):
            raise ValueError(f"could mean minutes or months; write '{number} min' or give days")
        size = _UNITS[unit.lower()]
        if size >= previous:
            raise ValueError("must give each unit once, from large to small")
        total, previous = total + float(number) * size, size
    return total


def describe_duration(seconds: float, *, parts: int = 4) -> str:
    """Say a duration in words, with at most `parts` units: '1 hour 30 minutes'."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    words = []
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute"), (1, "second")):
        count = seconds // size if size > 1 or parts == 1 else round(seconds, 1)
        seconds -= count * size
        if count:
            words.append(f"{count:g} {unit}{'' if count == 1 else 's'}")
    return " ".join(words[:parts])


def describe_moment(moment: datetime | None) -> str:
    """Say how far off a time is: '5 minutes ago', 'in 2 days'."""
    if moment is None:
        return "-"
    ahead = moment.timestamp() - time.time()
    if abs(ahead) < 1:
        return "now"
    # Rounded, so that a task that has just run is next due "in 1 hour" and not in 59 minutes.
    unit = next(size for size in (86400, 3600, 60, 1) if abs(ahead) >= size * 0.99)
    words = describe_duration(round(abs(ahead) / unit) * unit, parts=1)
    return f"in {words}" if ahead > 0 else f"{words} ago"
