"""Durations and rates as people write them, and back."""

from __future__ import annotations

import re
import time
from datetime import datetime, timedelta
from typing import NamedTuple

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
_NUMBER = r"(\d+(?:\.\d+)?)"
_ISO = rf"p(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
_CLOCK = r"(?:(\d+) (?:days?,? )?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"
_HINTS = (
    (r"^[\d.]+$", "has no unit; write '90s', '15 min' or '2 days'"),
    (r"\d:\d", "could be hours or minutes; write '1h30m' or '1 min 30s'"),
    (r"\d,\d", "has a comma, which could mark decimals or thousands; write '1.5h' or '1500s'"),
    (
        r"mo|y(ea)?r|\d ?y|^p\d+m|annual",
        "is in months or years, whose length varies; write '30 days'",
    ),
    (r"", "is not a duration; write '90s', '15 min', '1h30m' or '2 days'"),
)


def parse_duration(option: str, value: object, *, allow_bare_m: bool = True) -> float:
    """Return the seconds in `value`, or raise ValueError naming `option` and the cause."""
    seconds = _parse(option, value, allow_bare_m)
    if seconds <= 0:
        raise ValueError(f"{option}={value!r:.120} must be more than zero, and not negative")
    return seconds


def parse_delay(option: str, value: object) -> float:
    """Like `parse_duration`, but zero or less means no delay, as when a deadline has passed."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value <= 0:
        return 0.0
    return max(0.0, _parse(option, value, allow_bare_m=True))


def _parse(option: str, value: object, allow_bare_m: bool) -> float:
    try:
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
        elif (text := " ".join(str(value).split())).startswith(("-", "\u2212")):
            seconds = -_parse_text(text[1:].lstrip(), allow_bare_m)
        else:
            seconds = _parse_text(text, allow_bare_m)
        if seconds > _LONGEST:
            raise ValueError("is longer than 100 years")
    except ValueError as error:
        raise ValueError(f"{option}={value!r:.120} {error}") from None
    return seconds


def _parse_text(text: str, allow_bare_m: bool) -> float:
    if len(text) > 100:
        raise ValueError("is longer than 100 characters")
    if text == "0":
        return 0.0
    for shape, sizes in ((_ISO, (604800, 86400, 3600, 60, 1)), (_CLOCK, (86400, 3600, 60, 1))):
        if (match := re.fullmatch(shape, text.lower(), re.ASCII)) and any(match.groups()):
            return sum(float(n or 0) * size for n, size in zip(match.groups(), sizes, strict=True))
    text = re.sub(r"^(@every |every |@)?(an? )?", "", text, flags=re.IGNORECASE)
    text = _WORDS.get(text.lower(), text)
    if text.lower() in _UNITS and f"{text.lower()}s" in _UNITS and len(text) > 1:
        text = f"1 {text}"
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


class Rate(NamedTuple):
    limit: int
    window: float

    def __str__(self) -> str:
        return f"{self.limit:,} per {describe_period(self.window)}"


def parse_rate(value: object) -> Rate:
    shape = r"(\d{1,7}|\d{1,3}(?:,\d{3}){1,2}) ?(?:/|per |an? |every ) ?(.+)"
    match = re.fullmatch(shape, " ".join(str(value)[:100].split()), re.ASCII | re.IGNORECASE)
    if not isinstance(value, str) or match is None:
        raise ValueError(f"rate={value!r:.120} is not a rate; write '200/hour' or '10/5 min'")
    limit, window = int(match[1].replace(",", "")), match[2]
    if not 1 <= limit <= 1_000_000:
        raise ValueError(f"rate={value!r} must allow from 1 to 1,000,000")
    try:
        return Rate(limit, parse_duration("per", f"1{window}" if window.isalpha() else window))
    except ValueError as error:
        raise ValueError(f"rate={value!r}: {error}") from None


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


def describe_period(seconds: float) -> str:
    """As it follows "every" or "per": 'hour', '5 minutes'."""
    return re.sub(r"^1 (\w+)$", r"\1", describe_duration(seconds))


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
