"""Whether a folder store's .gitignore and .htaccess cover it. The site's own are never changed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from .._store import DATABASE_FILE
from .finding import Finding

_PRIVATE_FILES = (DATABASE_FILE, f"{DATABASE_FILE}-journal")
_OWN_FOLDER = "Or give the store a folder of its own, where piggycron writes this file itself."
_LONGEST_GUARD = 100_000


def check_guards(folder: str) -> Iterator[Finding]:
    faults = []
    path = os.path.join(folder, ".gitignore")
    if not all(_is_ignored(name, _lines(path)) for name in _PRIVATE_FILES):
        message = f"{path} does not cover the store, so git may commit it or a deploy replace it"
        fix = f'Add the line "{DATABASE_FILE}*" at the end of that file.'
        faults.append(Finding("warning", "guards", message, f"{fix} {_OWN_FOLDER}"))
    path = os.path.join(folder, ".htaccess")
    if not all(_is_denied(name, _lines(path)) for name in _PRIVATE_FILES):
        message = f"{path} does not cover the store, so Apache may let visitors download it"
        lines = f'<Files "{DATABASE_FILE}*">, then Require all denied, then </Files>.'
        fix = f"Add three lines at the end of that file: {lines}"
        faults.append(Finding("warning", "guards", message, f"{fix} {_OWN_FOLDER}"))
    yield from faults or [Finding("ok", "guards", "git and Apache are told to leave the store be")]


def _lines(path: str) -> list[str]:
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        return [line.strip() for line in file.read(_LONGEST_GUARD).splitlines()]
    return []


def _is_ignored(name: str, lines: list[str]) -> bool:
    """The last line that matches decides."""
    for line in reversed(lines):
        if fnmatchcase(name, line.removeprefix("!").removeprefix("/").removeprefix("**/")):
            return not line.startswith("!")
    return False


def _is_denied(name: str, lines: list[str]) -> bool:
    applies = [True]  # for each section that we are inside
    for line in lines:
        if line.startswith("</"):
            applies = applies[:-1] or [True]
        elif line.startswith("<"):
            applies.append(_section_applies(line.strip("<>"), name))
        elif all(applies) and re.fullmatch(r"(?i)require\s+all\s+denied|deny\s+from\s+all", line):
            return True
    return False


def _section_applies(section: str, name: str) -> bool:
    match [word.strip("\"'") for word in section.split()]:
        case [kind, glob] if kind.lower() == "files":
            return fnmatchcase(name, glob)
        case [kind, *_, pattern] if kind.lower() in ("files", "filesmatch"):
            with suppress(re.error):
                return bool(re.search(pattern, name))
        case [kind, *_]:
            return kind.lower() in ("ifmodule", "ifversion", "requireall")
    return False
