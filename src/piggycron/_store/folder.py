"""The files of a folder store: who owns them, and what keeps them private."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from .._system.disks import hand_over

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


def _digest(name: str) -> str:
    import hashlib

    return hashlib.sha256(name.encode()).hexdigest()[:16]


def lock_path(folder: str, name: str) -> str:
    return os.path.join(folder, f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)[:40]}-{_digest(name)}.lock")


def lock_place(name: str) -> int:
    """The lock's byte of the folder."""
    return int(_digest(name), 16) >> 2


def make_folder(path: str, mode: int = 0o700) -> None:
    if not os.path.lexists(path) and path != os.path.dirname(path):  # a drive may be missing
        make_folder(os.path.dirname(path), 0o777)
        with suppress(FileExistsError):
            os.mkdir(path, mode)
            hand_over(path)


def make_file(path: str, text: str = "", mode: int = 0o600) -> None:
    def create(path: str, flags: int) -> int:
        return os.open(path, flags, mode)

    with suppress(FileExistsError), open(path, "xb", buffering=0, opener=create) as file:
        hand_over(path)
        file.write(text.encode())


def add_guards(folder: str) -> None:
    """Keep the store out of git and out of Apache's reach."""
    for name, text in _GUARDS.items():
        path = os.path.join(folder, name)
        with suppress(OSError):
            if os.path.exists(path) and not os.path.getsize(path):  # the disk was full
                os.unlink(path)
            make_file(path, text, os.stat(folder).st_mode & 0o644)  # as readable as its folder
