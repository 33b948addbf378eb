"""What the system can tell about files: who owns them, and what kind of disk they are on."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress

NETWORK_DRIVE = "a network drive"

if sys.platform == "win32":
    HAS_MODES = False

    def user() -> int:
        return 0  # as os.stat gives for every file

    def set_time(path: str, moment: float) -> None:
        os.utime(path, (moment, moment))

    def hand_over(path: str) -> None:
        """A new file takes its folder's rights by itself."""

    def file_system(path: str) -> str | None:
        # A mapped drive's letter resolves to its share.
        return NETWORK_DRIVE if os.path.realpath(path).startswith("\\\\") else "on a local drive"
else:
    HAS_MODES = True
    """Whether a file's owner and mode say who may use it."""

    def user() -> int:
        return os.getuid()

    def set_time(path: str, moment: float) -> None:
        os.utime(path, (moment, moment), follow_symlinks=False)

    def hand_over(path: str) -> None:
        """What root's command line makes belongs to whoever could have made it in its place."""
        if os.geteuid() != 0:
            return
        parent = os.stat(os.path.dirname(path))
        with suppress(PermissionError):  # as on a network disk that does not trust root
            os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)
            if parent.st_uid == 0 and parent.st_gid != 0 and parent.st_mode & stat.S_IWGRP:
                mode = stat.S_IMODE(os.lstat(path).st_mode)
                os.chmod(path, mode | (mode & stat.S_IRWXU) >> 3)

    def file_system(path: str) -> str | None:
        path, kind, longest = os.path.realpath(path), None, -1
        with suppress(OSError), open("/proc/mounts", errors="replace") as mounts:
            for line in mounts:
                _, point, mounted, *_ = line.split()
                point = point.replace("\\040", " ").rstrip("/")
                if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
                    kind, longest = mounted, len(point)
        return kind
