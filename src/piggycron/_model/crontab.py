"""Cron expressions as people write them, turned into what cronsim reads."""

from __future__ import annotations

import functools
import re
from datetime import datetime, tzinfo

from .zones import parse_zone

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONG_NAMES = (
    r"\b(sunday|monday|tues(day)?|wednesday|thur(s|sday)?|friday|saturday|january|february|march"
    r"|april|june|july|august|sept(ember)?|october|november|december)\b"
)
_RANGES = {
    "minute": range(60),
    "hour": range(24),
    "day-of-month": range(1, 32),
    "month": range(1, 13),
    "day-of-week": range(7),
}
_NAMES = {
    "month": "- jan feb mar apr may jun jul aug sep oct nov dec",
    "day-of-week": "sun mon tue wed thu fri sat",
}


def parse_crontab(expression: object) -> tuple[tuple[str, ...], tzinfo | None]:
    """The five fields, and the zone if the expression names one."""
    try:
        if not isinstance(expression, str) or len(expression) > 1000:
            raise ValueError("must be text of at most 1,000 characters, such as '0 7 * * *'")
        if match := re.fullmatch(r"(?is)\s*(?:CRON_)?TZ=(\S+)\s(.*)", expression):
            return _fields(match[2]), parse_zone(match[1].strip("'\""))
        return _fields(expression), None
    except ValueError as error:
        raise ValueError(f"cron={expression!r:.120}: {error}") from None


@functools.lru_cache(maxsize=256)
def _fields(expression: str) -> tuple[str, ...]:
    from cronsim import CronSim, CronSimError

    text = expression.strip().lower()
    if text.startswith("@every"):
        raise ValueError(f"is an interval; write every={text[6:].strip() or '1h'!r}")
    if text.startswith("@") and text not in _ALIASES:
        raise ValueError(f"is none of {', '.join(_ALIASES)}")
    written = re.sub(_LONG_NAMES, lambda name: name[0][:3], _ALIASES.get(text, text)).split()
    if len(written) != 5:
        raise ValueError(
            f"needs 5 fields ({' '.join(_RANGES)}), not {len(written)}{_shorter(written)}"
        )
    fields = {name: _field(name, field) for name, field in zip(_RANGES, written, strict=True)}
    try:
        next(CronSim(" ".join(fields.values()), datetime(2000, 1, 1)))
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        raise ValueError(
            f"the {name} field {fields[name]!r} is malformed or out of range"
        ) from None
    except StopIteration:
        raise ValueError("its day and month fields never match") from None
    return tuple(fields.values())


def _shorter(written: list[str]) -> str:
    if len(written) not in (6, 7):
        return ""
    if not all(re.fullmatch(r"(?:[\d*?/,#lw-]|\b[a-z]{3}\b)+", field) for field in written):
        return f". Leave out the user or the command, and write {' '.join(written[:5])!r}"
    return (
        f". If the first is seconds, write {' '.join(written[1:6])!r}; if the last is a year, "
        f"write {' '.join(written[:5])!r}. For less than a minute, write every='30s'"
    )


def _field(name: str, field: str) -> str:
    if re.search(r"(^|,)h\b", field):
        raise ValueError(f"H in the {name} field is not supported; write a number, or * for any")
    if any(int(step) > len(_RANGES[name]) for step in re.findall(r"/(\d+)", field)):
        raise ValueError(f"the {name} field {field!r} steps past its range; use every=")
    if field == "?" and name.startswith("day"):
        return "*"
    if name == "day-of-week":
        field = re.sub(r"(?<!sun)(?<!0)-(sun|0)\b", "-7", field)
    return ",".join(_unwrap(name, part) for part in field.split(","))


def _unwrap(name: str, part: str) -> str:
    """Spell out a range that passes the end of its field, such as 22-2 or fri-mon."""
    if not (match := re.fullmatch(r"(\w+)-(\w+)(?:/([1-9]\d*))?", part, re.ASCII)):
        return part
    names = {word: str(number) for number, word in enumerate(_NAMES.get(name, "").split())}
    ends = [names.get(word, word) for word in match.group(1, 2)]
    if not all(end.isdigit() for end in ends) or int(ends[0]) <= int(ends[1]):
        return part
    first, last, values = int(ends[0]), int(ends[1]), _RANGES[name]
    if name == "day-of-week" and first == 7:
        return f"0{part[match.end(1) :]}"
    if first not in values or last not in values:
        return part
    spelt = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, spelt[:: int(match[3] or 1)]))
