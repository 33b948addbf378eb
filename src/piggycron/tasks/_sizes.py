"""Sizes as people write them, and back."""

from __future__ import annotations

import re

from .._model.text import count

_LARGEST = 10**18
_SMALLEST_BARE_NUMBER = 1_000_000
_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    # A lone letter means what it does to du and quota.
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power, _letter: 1024**_power}


def parse_size(option: str, value: object) -> int:
    """Return the bytes in `value`, or raise ValueError naming `option` and the cause."""
    if isinstance(value, int) and not isinstance(value, bool):
        if abs(value) > _LARGEST:
            raise ValueError(f"{option} is a huge number; write '500 MB' or '2 GB'")
        if value >= _SMALLEST_BARE_NUMBER:  # a smaller one was more likely meant as megabytes
            return value
    text = str(value)[:100].strip().lower()
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?|\.\d+)\s*([a-z]*)", text, re.ASCII)
    if re.search(r"\d,\d", text):
        cause = "has a comma, which could mark decimals or thousands; write '1.5 GB' or '1500 MB'"
    elif match and not match[2]:
        cause = "has no unit; write '500 MB' or '2 GB'"
    elif not match or match[2] not in _UNITS:
        cause = "is not a size; write '500 MB', '2 GB' or '1.5 GiB'"
    elif not 1 <= (size := round(float(match[1]) * _UNITS[match[2]])) <= _LARGEST:
        cause = "must be from 1 byte to a million TB"
    else:
        return size
    raise ValueError(f"{option}={value!r:.120} {cause}")


def describe_size(size: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return count(size, "byte")
