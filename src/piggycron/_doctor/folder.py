"""The checks of a folder store's place on the disk."""

from __future__ import annotations

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._store import DATABASE_FILE
from .._system import disks
from .finding import USE_A_SERVER, Finding

_NETWORK = ("nfs", "cifs", "smb", "9p", "ceph", "glusterfs", "lustre", "afs", "fuse")


def _nearest(folder: str) -> str:
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder


def check_permissions(folder: str) -> Finding:
    existing = _nearest(folder)
    if not os.path.isdir(existing):
        what = "is a file" if os.path.exists(existing) else "does not exist"
        return Finding("error", "permissions", f"{existing} {what}", "Name a folder as the store.")
    paths = [existing]
    if existing == folder:
        with suppress(OSError):
            paths += [entry.path for entry in os.scandir(folder) if entry.is_file()]
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK):
            fix = "In a file manager, let the site's user read and write it."
            if disks.HAS_MODES:
                fix += f" In a shell, as that user: chmod -R u+rwX {shlex.quote(existing)}"
            return Finding("error", "permissions", f"this user cannot write to {path}", fix)
    if existing != folder:
        return Finding("ok", "permissions", f"{folder} can be created")
    if not disks.HAS_MODES:
        return Finding("ok", "permissions", "this user can write to the store")
    return _check_privacy(folder, paths)


def _check_privacy(folder: str, paths: list[str]) -> Finding:
    owner, quoted = os.stat(folder).st_uid, shlex.quote(folder)
    if strays := [path for path in paths if os.stat(path).st_uid != owner]:
        message = f"{strays[0]} belongs to another user than its folder does"
        fix = f"Ask the host to give the folder to the site's user: chown -R SITE_USER {quoted}"
        return Finding("warning", "permissions", message, fix)
    for path in (path for path in paths if not os.path.basename(path).startswith(".")):
        facts = os.stat(path)
        if facts.st_mode & (0o022 if stat.S_ISDIR(facts.st_mode) else 0o066):
            fix = f"chmod -R go= {quoted} (or in a file manager, give it 700 and its files 600)"
            return Finding("warning", "permissions", f"{path} is open to other users", fix)
    return Finding("ok", "permissions", "the store is private to its owner")


def check_disk(folder: str) -> Iterator[Finding]:
    if not os.path.exists(path := _nearest(folder)):
        return
    kind = disks.file_system(path) or "of an unknown kind"
    if kind.startswith((*_NETWORK, disks.NETWORK_DRIVE)):
        message = f"the file system ({kind}) may not carry locks between machines"
        yield Finding("warning", "file system", message, USE_A_SERVER)
    elif kind in ("tmpfs", "ramfs"):
        message = f"the file system ({kind}) is emptied when the machine restarts"
        yield Finding("warning", "file system", message, USE_A_SERVER)
    else:
        yield Finding("ok", "file system", f"the file system is {kind}")
    if shutil.disk_usage(path).free < 5_000_000:
        fix = "Delete something. Tasks still run, but new jobs may be refused."
        yield Finding("warning", "space", "under 5 MB of disk space is left", fix)


def check_release(folder: str) -> Iterator[Finding]:
    """Only on evidence: another release of the site has a store of its own in the same place."""
    database = Path(os.path.realpath(folder), DATABASE_FILE)
    for release in filter(_is_release, database.parents):
        inside = database.relative_to(release)
        with suppress(OSError):
            for other in sorted(release.parent.iterdir(), reverse=True):
                if os.path.isfile(other / inside) and not database.samefile(other / inside):
                    message = (
                        f"each release has a store of its own, so the jobs and history in "
                        f"{(other / inside).parent} were left behind"
                    )
                    fix = "Set the store to a folder that deploys leave alone, or to a database."
                    yield Finding("warning", "deploys", message, fix)
                    return


def _is_release(folder: Path) -> bool:
    links = (place / "current" for place in folder.parents[:2] if place / "current" != folder)
    is_current = any(os.path.realpath(link) == str(folder) for link in links)
    return is_current or folder.parent.name == "releases"
