"""What a cleanup keeps from one sweep to the next: in its task's store, or else in a file."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from typing import Protocol

from .._system.testruns import outwards, test_run
from ._places import holds


class Memory(Protocol):
    task: str

    def recall(self, name: str) -> str | None: ...

    def remember(self, name: str, text: str | None) -> bool: ...


class FileMemory:
    """For sweeps outside a task. What is missing, damaged or out of date counts as never seen."""

    task = ""

    def __init__(self, root: str, *, read_only: bool) -> None:
        self._root, self._read_only = root, read_only
        self._unsaved: dict[str, str | None] = {}
        self.trouble = ""
        """Why the next process will remember nothing."""

    def recall(self, name: str) -> str | None:
        path = self._path(name)
        if path in self._unsaved:
            return self._unsaved[path]
        # A file that cannot be replaced may have missed a folder's absence.
        if os.path.isabs(path) and os.access(os.path.dirname(path), os.W_OK):
            with suppress(OSError, ValueError), open(path, "rb") as file:
                checksum, _, data = file.read().partition(b"\n")
                if int(checksum) == zlib.crc32(data):
                    return data.decode()
        return None

    def remember(self, name: str, text: str | None) -> bool:
        if self._read_only:
            return True
        path = self._path(name)
        folder = os.path.dirname(path)
        try:
            if not os.path.isabs(folder):
                raise OSError(0, "this user has no home folder")
            if holds(self._root, folder):
                raise OSError(0, "it is inside the swept folder")
            _replace(path, text)
        except OSError as error:
            self._unsaved[path] = text
            self.trouble = f"{folder!r} cannot be written: {error.strerror}"
        else:
            self._unsaved.pop(path, None)
            self.trouble = ""
        return True

    def _path(self, name: str) -> str:
        from hashlib import blake2b

        key = ascii((os.path.realpath(self._root), name)).encode()
        return os.path.join(_state_folder(), f"cleanup-{blake2b(key, digest_size=12).hexdigest()}")


def _state_folder() -> str:
    if not os.path.isabs(base := os.environ.get("XDG_STATE_HOME", "")):
        base = os.path.join(os.path.expanduser("~"), ".local", "state")
    folder = os.path.join(base, "piggycron")
    return test_run.scratch_folder(folder) if _is_under_test() else folder


def _is_under_test() -> bool:
    import inspect

    callers = (frame.f_globals.get("__name__") for frame in outwards(inspect.currentframe()))
    return test_run.is_active() or (not test_run.live and "unittest.case" in callers)


def _replace(path: str, text: str | None) -> None:
    """If that fails, the old text goes too, since it is no longer true."""
    import tempfile

    left_over = [path]
    try:
        if text is not None:
            folder, data = os.path.dirname(path), text.encode()
            os.makedirs(folder, mode=0o700, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=folder, suffix=".partial")
            left_over.append(partial)
            with open(descriptor, "wb") as file:
                file.write(b"%d\n%b" % (zlib.crc32(data), data))
            os.replace(partial, path)
            left_over.clear()
    finally:
        for name in left_over:
            with suppress(OSError):
                os.unlink(name)
