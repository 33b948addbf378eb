"""The files of a folder store: who owns them, and what keeps them private."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress

DATABASE_FILE = "piggycron.sqlite3"

# These name our own files only, since the folder may hold the site's files too.
_GUARDS = {
    ".gitignore": f"/.gitignore\n/.htaccess\n/{DATABASE_FILE}*\n/*-{'[0-9a-f]' * 16}.lock\n",
    ".htaccess": """\
<FilesMatch "^piggycron\\.sqlite3|-[0-9a-f]{16}\\.lock$">
  <IfModule mod_authz_core.c>
    Require all denied
  </IfModule>
  <IfModule !mod_authz_core.c>
    Deny from all
  </IfModule>
</FilesMatch>
""",
}


def lock_path(folder: str, name: str) -> str:
    import hashlib

    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return os.path.join(folder, f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)[:40]}-{digest}.lock")


def make_folder(path: str, mode: int = 0o700) -> None:
    if not os.path.lexists(path):
        make_folder(os.path.dirname(path), 0o777)
        with suppress(FileExistsError):
            os.mkdir(path, mode)
            _hand_over(path)


def make_file(path: str, text: str = "", mode: int = 0o600) -> None:
    def create(path: str, flags: int) -> int:
        return os.open(path, flags, mode)

    with suppress(FileExistsError), open(path, "xb", buffering=0, opener=create) as file:
        _hand_over(path)
        file.write(text.encode())


def add_guards(folder: str) -> None:
    """Keep the store out of git and out of Apache's reach."""
    for name, text in _GUARDS.items():
        path = os.path.join(folder, name)
        with suppress(OSError):
            if os.path.exists(path) and not os.path.getsize(path):  # the disk was full
                os.unlink(path)
            make_file(path, text, os.stat(folder).st_mode & 0o644)  # as readable as its folder


def _hand_over(path: str) -> None:
    """What root's command line makes belongs to whoever could have made it in its place."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return
    parent = os.stat(os.path.dirname(path))
    with suppress(PermissionError):  # as on a network disk that does not trust root
        os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)
        if parent.st_uid == 0 and parent.st_gid != 0 and parent.st_mode & stat.S_IWGRP:
            mode = stat.S_IMODE(os.lstat(path).st_mode)
            os.chmod(path, mode | (mode & stat.S_IRWXU) >> 3)
