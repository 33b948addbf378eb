"""Time zones. Each becomes a zone whose `str()` can be stored and read back."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import overload


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: float | None) -> datetime | None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


def parse_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        return _from_object(zone)
    name = str(zone).strip()[:100]
    if name.upper() in ("UTC", "Z"):
        return UTC
    if match := re.fullmatch(r"(?:UTC)?([+-])([01]\d|2[0-3]):([0-5]\d)", name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(offset if match[1] == "+" else -offset)
    if found := _load(name):
        return found
    import zoneinfo

    known = {key.lower(): key for key in sorted(zoneinfo.available_timezones())}
    if found := _load(known.get(name.lower().replace(" ", "_"), "")):
        return found
    hint = _hint(name, list(known.values())) if known else " Run: pip install tzdata"
    raise ValueError(f"timezone={zone!r:.120} is not a zone name such as 'Europe/Berlin'.{hint}")


def _load(key: str) -> tzinfo | None:
    import zoneinfo

    with suppress(ValueError, KeyError, OSError):
        return zoneinfo.ZoneInfo(key)
    return None


def _from_object(zone: tzinfo) -> tzinfo:
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, pytz
        return parse_zone(key)
    # Whatever a fixed offset is called, it has no daylight saving.
    if (offset := zone.utcoffset(None)) is not None and not offset % timedelta(minutes=1):
        return timezone(offset)
    if match := re.fullmatch(r"tzfile\('(.+)'\)", repr(zone)):  # dateutil
        parts = os.path.realpath(match[1]).split(os.sep)
        for length in (3, 2, 1):
            if found := _load("/".join(parts[-length:])):
                return found
    return parse_zone(str(zone))


def _hint(name: str, known: list[str]) -> str:
    """Only a place is ever suggested: codes that look alike can be hours apart."""
    import difflib

    if re.search(r"[+-]\d", name):
        return " For a fixed offset east of Greenwich write it as '+08:00', or west as '-05:00'."
    places = {key.rpartition("/")[2].lower(): key for key in known if "/" in key}
    place = name.rpartition("/")[2].lower()
    if len(place) <= 4 and place not in places:
        return " An abbreviation can mean several zones; name a city."
    matches = difflib.get_close_matches(place, places, n=1, cutoff=0.8)
    return f" Did you mean {places[matches[0]]!r}?" if matches else ""
