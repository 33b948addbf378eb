"""Checks and conversions for the names, paths and text that users hand us."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

PathLike = str | os.PathLike[str]

LONGEST_NAME = 255
LARGEST_COUNT = 1_000_000_000


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""


def check_name(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{option} must be text, not {type(value).__name__}; use str()")
    if not 0 < len(value) <= LONGEST_NAME:
        raise ValueError(f"{option} must have 1 to {LONGEST_NAME} characters, not {len(value)}")
    if re.search("[\x00\ud800-\udfff]", value):
        raise ValueError(f"{option}={value!r} holds a NUL or an undecodable character")
    return str.__str__(value)  # plain text, also from an enum


def check_count(option: str, value: object, *, least: int, most: int = LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        shown = "a huge number" if isinstance(value, int) and abs(value) > 1e50 else repr(value)
        raise ValueError(f"{option}={shown:.80} must be a whole number from {least:,} to {most:,}")
    return value


def check_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option}={value!r} must be true or false")
    return value


def check_url(option: str, value: object) -> str:
    from urllib.parse import urlsplit

    # The value is never shown: the path of a monitor's URL is its password.
    with suppress(ValueError):
        url = urlsplit(text := value.strip() if isinstance(value, str) else "")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    raise ValueError(f"{option} must start with http:// or https:// and name a host")


def absolute_path(option: str, value: object) -> str:
    """A value that is no path may be a database's address, so it is shown only if it cannot be."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {type(value).__name__}")
    path = os.path.expanduser(os.fsdecode(value))
    if not path.strip():
        raise ValueError(f"{option} is empty; give an absolute path")
    if not os.path.isabs(path) or "\x00" in path:
        named = option if re.search("[@=]", path) else f"{option}={path!r}"
        raise ValueError(
            f"{named} must be an absolute path, since servers differ in their working "
            "directory; start it from Path(__file__).resolve().parent"
        )
    drive, rest = os.path.splitdrive(path)
    return drive + (rest.rstrip(os.sep + (os.altsep or "")) or os.sep)


def printable(text: str) -> str:
    """Escape line breaks and terminal codes, so that the text stays one line of text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def storable(text: str, limit: int) -> str:
    """Shorten from the middle and escape what a database would refuse."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\x00", "\\x00")


def summarise(detail: str) -> str:
    """A run's detail leads with its gist, and any traceback follows."""
    return printable(detail.partition("\n")[0][:300])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
