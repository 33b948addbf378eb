"""Whether a trash has room, and what to tell the owner if not. Trashing a file frees nothing."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from contextlib import suppress

from ._sizes import describe_size

_LEAST_ROOM = 1_000_000
"""With less left, uploads fail already."""


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def why_no_room(trash: str, *, was_refused: bool, dry_run: bool) -> str:
    """Empty unless the disk is full, and the trash holds space or could not take a file."""
    if not (was_refused or _is_full(trash, dry_run)):
        return ""
    held, causes = _bytes_in(trash), []
    if was_refused:
        causes.append("cannot be written")
    if held:
        causes.append(f"holds {describe_size(held)}")
    if not causes:
        return ""
    way_out = (
        "delete its oldest day folders with a file manager"
        if held
        else "delete a few large files with a file manager, and after the next run, the day "
        "folders in the trash"
    )
    return (
        f"the disk or quota is full, and the trash {trash!r} {' and '.join(causes)}. "
        f"To make room, {way_out}"
    )


def _is_full(trash: str, dry_run: bool) -> bool:
    """Only a write shows a quota. Its bytes are random, since a file system may compress."""
    try:
        if shutil.disk_usage(trash).free < _LEAST_ROOM:
            return True
        if not dry_run:
            with tempfile.TemporaryFile(dir=trash) as probe:
                probe.write(os.urandom(_LEAST_ROOM))
    except OSError as error:
        return is_out_of_room(error)
    return False


def _bytes_in(trash: str) -> int:
    """The files at its top are only its lists."""
    total = 0
    for folder, _, names in os.walk(trash):
        for name in names if folder != trash else ():
            with suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
