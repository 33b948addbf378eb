"""A second hold on a file lock, in case its file is deleted: a locked byte of the file's folder.

A folder takes only shared locks, but Linux says who else has one. Windows needs none of this,
since it does not delete a file that is open.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

if sys.platform == "linux":
    import fcntl
    import struct

    def _request(descriptor: int, command: int, kind: int, place: int, length: int = 1) -> int:
        lock = struct.pack("hhqqi0q", kind, os.SEEK_SET, place, length, 0)
        return int(struct.unpack_from("h", fcntl.fcntl(descriptor, command, lock))[0])

    def mark(folder: int, place: int) -> bool:
        """False if another has marked this place. Where the system cannot tell, nobody has."""
        with suppress(OSError, AttributeError):
            if _request(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, place) != fcntl.F_UNLCK:
                return False
            _request(folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, place)
        return True

    def unmark(folder: int) -> None:
        with suppress(OSError, AttributeError):
            _request(folder, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
else:

    def mark(folder: int, place: int) -> bool:
        return True

    def unmark(folder: int) -> None:
        pass
