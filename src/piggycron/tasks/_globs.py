"""Match a path below the swept folder against globs."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

Matcher = Callable[[Sequence[str], str], bool]
"""Takes the names of the folders on the way down, and an entry's own name."""

_Segment = Callable[[str], object] | None  # None stands for "**"

_LONGEST_GLOB = 1000
_MOST_GLOBS = 10_000
_MOST_TEXT = 200_000
_MISTAKES = (
    (r"^[\s/]*$|^(/|~/|\.\./|[A-Za-z]:/)", "must be a relative glob, such as '*.zip'"),
    (r"[,;|]|\*.*\s\*", "looks like several globs; give a list, or write ? for that character"),
    (r"\\", "has a backslash; separate folders with /"),
    (r"\[\^", "has [^...], which does not negate in a glob; write [!...]"),
    (r"\[:[a-z]+:\]", "has a named class, which globs lack; write a range, such as [0-9]"),
    (r"^!", "cannot be negated; use patterns and exclude together"),
)


def compile_patterns(globs: Sequence[str]) -> Matcher | None:
    if not globs:
        raise ValueError("patterns is empty; leave it out to mean every file")
    for glob in globs:
        if re.fullmatch(r"\.[^/]*", glob):
            raise ValueError(f"patterns: {glob!r} names dotfiles, which are kept; try '*{glob}'")
    return _compile([f"{glob}**/*" if glob.endswith("/") else glob for glob in globs], 0)


def compile_exclude(globs: Sequence[str], root_name: str) -> Matcher | None:
    """Protects under every likely reading, since a miss here loses files."""
    readings = set()
    for glob in {*globs, *map(_composed, globs)}:
        glob = glob.rstrip("/")
        readings |= {glob, glob.replace("[", "[[]")}
        top, slash, rest = glob.partition("/")
        if slash and _composed(top) == _composed(root_name):
            readings.add(f"./{rest}")
        if re.fullmatch(r"(\.[\w-]+)+", glob):
            readings.add(f"*{glob}")
    matches = _compile(readings, re.IGNORECASE)
    return matches and _in_either_form(matches)


def _in_either_form(matches: Matcher) -> Matcher:
    """A name from a Mac may have its accents as characters of their own, and looks the same."""

    def either(folders: Sequence[str], name: str) -> bool:
        if matches(folders, name):
            return True
        if name.isascii() and "".join(folders).isascii():
            return False
        return matches([_composed(folder) for folder in folders], _composed(name))

    return either


def _composed(text: str) -> str:
    if text.isascii():
        return text
    from unicodedata import normalize

    return normalize("NFC", text)


def check_globs(option: str, globs: object) -> tuple[str, ...]:
    many = globs if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    given = list(islice(many, _MOST_GLOBS + 1))
    if len(given) > _MOST_GLOBS or sum(len(g) for g in given if isinstance(g, str)) > _MOST_TEXT:
        raise ValueError(
            f"{option} is too long: the limits are {_MOST_GLOBS:,} globs and {_MOST_TEXT:,} "
            "characters. Use keep= for a long list"
        )
    for glob in given:
        if not isinstance(glob, str):
            raise TypeError(f"{option}: {glob!r:.80} must be text, such as '*.zip'")
        if len(glob) > _LONGEST_GLOB:
            raise ValueError(
                f"{option}: {glob!r:.40}... is too long: a glob may have {_LONGEST_GLOB:,} "
                f"characters, not {len(glob):,}"
            )
        for shape, cause in _MISTAKES:
            if re.search(shape, glob):
                raise ValueError(f"{option}: {glob!r} {cause}")
    return tuple(sorted(str(glob).strip() for glob in given))


def _compile(globs: Iterable[str], flags: int) -> Matcher | None:
    """A glob with no slash matches a name at any depth; one with a slash, a path from the top."""
    names: list[str] = []
    paths: list[list[_Segment]] = []
    for glob in globs:
        if "/" not in glob:
            names.append(fnmatch.translate(glob))
            continue
        paths.append(
            [
                None if part == "**" else re.compile(fnmatch.translate(part), flags).match
                for part in glob.split("/")
                if part not in ("", ".")
            ]
        )
    if not names and not paths:
        return None
    by_name = re.compile("|".join(names) or "(?!)", flags).match
    if not paths:
        return lambda folders, name: by_name(name) is not None
    return lambda folders, name: (
        by_name(name) is not None or any(_matches(segments, (*folders, name)) for segments in paths)
    )


def _matches(segments: list[_Segment], parts: Sequence[str]) -> bool:
    reached = {0}  # how many parts the segments so far can account for
    for segment in segments:
        if segment is None:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and segment(parts[at])}
        if not reached:
            return False
    return len(parts) in reached
