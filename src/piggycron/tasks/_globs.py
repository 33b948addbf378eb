"""Match a path below the swept folder against globs."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

Matcher = Callable[[Sequence[str], str], bool]
"""Takes the names of the folders on the way down, and an entry's own name."""

_Segment = Callable[[str], object] | None  # None stands for "**"


def compile_globs(option: str, globs: str | Iterable[str], *, ignore_case: bool) -> Matcher | None:
    """A glob with no slash matches a name at any depth; one with a slash, a path from the top."""
    flags = re.IGNORECASE if ignore_case else 0
    names: list[str] = []
    paths: list[list[_Segment]] = []
    for glob in [globs] if isinstance(globs, str) else globs:
        if not isinstance(glob, str) or not glob.strip(" /") or glob.startswith(("/", "~/", "../")):
            raise ValueError(f"{option}: {glob!r} must be a relative glob, such as '*.zip'")
        if re.search(r"\{.*,.*\}|[,;] ?\*", glob):
            raise ValueError(f"{option}: {glob!r} looks like several globs; give them as a list")
        glob = glob.strip().rstrip("/")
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
