"""The paths that lead to a folder, or into it, through links outside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ._aliases import Names, names_below, target_of
from ._disk import home_folders
from ._places import code_folders


def spellings(root: str) -> dict[Names, list[Path]]:
    """Those of the folder itself, under no names, and those of what it holds.

    Nothing lists the links to a folder, so this looks where a site's paths start from.
    """
    given, real = Path(root), Path(os.path.realpath(root))
    # With only some of its links resolved, as in Path(__file__).resolve().parent / "uploads".
    in_part = [Path(os.path.realpath(above), given.relative_to(above)) for above in given.parents]
    found: dict[Names, list[Path]] = {(): [given, real, *in_part]}
    starts = [*home_folders(), *sorted(code_folders(root)), str(given.parent)]
    for link in _links_near([Path(start) for start in starts if os.path.isabs(start)]):
        if names := names_below(str(real), target := target_of(link)):
            found.setdefault(names, []).append(link)
        elif real.is_relative_to(target):
            found[()].append(link / real.relative_to(target))
    return {target: list(dict.fromkeys(paths)) for target, paths in found.items()}


def strange_spelling(root: str) -> Path:
    """One that leads there as `root` does, and that no site uses."""
    if os.name == "nt":
        return Path(f"\\\\?\\{root}")
    # To os.path.relpath(), a doubled slash is not strange.
    top = "/proc/self/root" if os.path.isdir("/proc/self/root") else "//."
    return Path(top + root)


def _links_near(folders: list[Path]) -> Iterator[Path]:
    """Those on the way to each folder, and those in it."""
    ways = dict.fromkeys(way for folder in folders for way in (folder, *folder.parents))
    yield from filter(os.path.islink, ways)
    for folder in dict.fromkeys(folders):
        with suppress(OSError), os.scandir(folder) as entries:
            yield from [Path(entry) for entry in entries if entry.is_symlink()]
