"""The paths that lead to one folder through links."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ._disk import home_folders
from ._places import code_folders


def other_spellings(root: str) -> list[Path]:
    """Nothing lists the links to a folder, so this looks where a site's paths start from."""
    given, real = Path(root), Path(os.path.realpath(root))
    # With only some of its links resolved, as in Path(__file__).resolve().parent / "uploads".
    found = [Path(os.path.realpath(above), given.relative_to(above)) for above in given.parents]
    starts = [*home_folders(), *sorted(code_folders(root)), str(given.parent)]
    for link in _links_near([Path(start) for start in starts if os.path.isabs(start)]):
        with suppress(ValueError):
            found.append(link / real.relative_to(os.path.realpath(link)))
    return [path for path in dict.fromkeys([real, *found]) if path != given]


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
