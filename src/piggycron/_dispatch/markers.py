"""Where work runs in forks, only a file can pass a time from one process to the next."""

from __future__ import annotations

import os
import time
import zlib
from contextlib import suppress

from .._system import disks


class Marker:
    """An empty file in the temporary folder, whose modification time is the time to recall."""

    def __init__(self, topic: str) -> None:
        import tempfile

        self._user = disks.user()
        self._path = ""
        with suppress(OSError):
            name = f"piggycron-{self._user}-{zlib.crc32(os.fsencode(topic)):08x}"
            self._path = os.path.join(tempfile.gettempdir(), name)

    def seconds_left(self, most: float) -> float:
        with suppress(OSError):
            facts = os.lstat(self._path)
            if facts.st_uid == self._user and 0 < (left := facts.st_mtime - time.time()) <= most:
                return left
        return 0.0

    def set(self, seconds: float) -> None:
        with suppress(OSError):
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            disks.set_time(self._path, time.time() + seconds)
