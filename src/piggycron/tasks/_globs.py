"""Match a path below the swept folder against globs."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import islice

_Name = Callable[[str], object]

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


class _Place:
    """A node in the tree of globs. Those that begin alike share nodes, which keeps sets small."""

    def __init__(self, *, spans_folders: bool = False) -> None:
        self.spans_folders, self.is_end = spans_folders, False
        self.by_pattern: dict[str, tuple[_Name, _Place]] = {}
        self.spanning: _Place | None = None
        """The "**" that comes next."""

    def add_span(self) -> _Place:
        if self.spans_folders:
            return self
        self.spanning = self.spanning or _Place(spans_folders=True)
        return self.spanning

    def add_name(self, pattern: str, compile_name: Callable[[str], _Name]) -> _Place:
        if pattern not in self.by_pattern:
            self.by_pattern[pattern] = compile_name(pattern), _Place()
        return self.by_pattern[pattern][1]


Places = frozenset[_Place]
"""How far a path has got in each glob."""
MATCHED = _Place()
"""Among the places of a path that any glob matches."""


class Matcher:
    """A glob with no slash matches a name at any depth; one with a slash, a path from the top."""

    def __init__(self, globs: Collection[str], compile_name: Callable[[str], _Name]) -> None:
        names = "|".join(fnmatch.translate(glob) for glob in globs if "/" not in glob) or "(?!)"
        paths = [glob.split("/") for glob in globs if "/" in glob]
        self._by_name = None if paths else compile_name(names)
        top = _Place()
        top.add_span().add_name(names, compile_name).is_end = True
        for parts in paths:
            place = top
            for part in parts:
                if part == "**":
                    place = place.add_span()
                elif part not in ("", "."):
                    place = place.add_name(fnmatch.translate(part), compile_name)
            place.is_end = True
        self.start = _complete([top])
        self._places_in = lru_cache(1)(lambda folders: reduce(step, folders, self.start))

    def __call__(self, folders: tuple[str, ...], name: str) -> bool:
        """Takes the names of the folders on the way down, and an entry's own name."""
        if self._by_name is not None:
            return self._by_name(name) is not None
        return MATCHED in step(self._places_in(folders), name)


def step(places: Places, name: str) -> Places:
    reached = [place for place in places if place.spans_folders]
    for place in places:
        reached += [after for matches, after in place.by_pattern.values() if matches(name)]
    return _complete(reached)


def _complete(places: list[_Place]) -> Places:
    places += [place.spanning for place in places if place.spanning]  # "**" may stand for no name
    return frozenset(places + [MATCHED for place in places if place.is_end])


def compile_patterns(globs: Sequence[str]) -> Matcher | None:
    if not globs:
        raise ValueError("patterns is empty; leave it out to mean every file")
    for glob in globs:
        if re.fullmatch(r"\.[^/]*", glob):
            raise ValueError(f"patterns: {glob!r} names dotfiles, which are kept; try '*{glob}'")
    globs = [f"{glob}**/*" if glob.endswith("/") else glob for glob in globs]
    return Matcher(globs, lambda pattern: re.compile(pattern).match)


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
    return Matcher(readings, _in_any_form) if readings else None


def _in_any_form(pattern: str) -> _Name:
    """A name from a Mac may have its accents as characters of their own, and looks the same."""
    match = re.compile(pattern, re.IGNORECASE).match
    return lambda name: match(name) or (None if name.isascii() else match(_composed(name)))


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
