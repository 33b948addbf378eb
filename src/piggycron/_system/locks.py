"""File locks that belong to one open file, and die with their process.

Unlike a POSIX record lock, such a lock excludes other threads too, and is not dropped when other
code in the process opens and closes the same file.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from . import folder_marks

if sys.platform == "win32":
    import ctypes
    import msvcrt

    # msvcrt.locking would be shorter, but under Wine its errors do not say what went wrong.
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _HELD_BY_ANOTHER = 33

    def _locked_byte(descriptor: int) -> tuple[object, ...]:
        """Windows keeps readers out of a locked range, so ours lies far past the file's end."""
        return ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), 1 << 30, 0, 1, 0

    def _lock(descriptor: int) -> bool:
        if _kernel.LockFile(*_locked_byte(descriptor)):
            return True
        if (code := ctypes.get_last_error()) != _HELD_BY_ANOTHER:
            raise ctypes.WinError(code)
        return False

    def _unlock(descriptor: int) -> None:
        _kernel.UnlockFile(*_locked_byte(descriptor))

    _close = os.close
else:
    import fcntl
    from posix import close as _close  # gevent's os.close may put the closing off

    def _lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def in_forked_child(callback: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


class ForkGuard:
    """Its lock is held around work that a forked child must not inherit half done.

    gevent leaves this kind of lock alone, and nothing may sleep while holding it.
    """

    def __init__(self) -> None:
        self._renew()
        if sys.platform != "win32":
            os.register_at_fork(
                before=lambda: self.lock.acquire(),
                after_in_parent=lambda: self.lock.release(),
                after_in_child=self._renew,
            )

    def _renew(self) -> None:
        self.lock = _thread.RLock()


_guard = ForkGuard()
_held: set[FileLock] = set()


@in_forked_child
def _drop_inherited_locks() -> None:
    """Or the child would keep them alive after its parent was killed."""
    while _held:
        _held.pop().forget()


class FileLock:
    lost = False

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._folder: int | None = None

    @classmethod
    def try_acquire(cls, path: str) -> FileLock | None:
        """Lock a file that exists. Never waits."""
        with _guard.lock:
            descriptor = os.open(path, os.O_RDWR)
            try:
                if _lock(descriptor):
                    _held.add(lock := cls(descriptor))
                    return lock
            except BaseException:
                _close(descriptor)
                raise
            _close(descriptor)
            return None

    def outlast_file(self, folder: str, place: int) -> bool:
        """Hold on even if the file is deleted. False if a deleted file's holder is still there."""
        with _guard.lock:
            try:
                self._folder = os.open(folder, os.O_RDONLY)
            except OSError:  # as under Windows
                return True
            return folder_marks.mark(self._folder, place)

    def sign(self) -> None:
        """Leave our process id in the file, for those who wait to name."""
        signature = b"%10d" % os.getpid()
        with suppress(OSError):
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            if os.read(self._descriptor, 10) != signature:
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                os.write(self._descriptor, signature)

    def release(self) -> None:
        with _guard.lock:
            if self in _held:
                _held.remove(self)
                try:
                    if self._folder is not None:
                        folder_marks.unmark(self._folder)
                    _unlock(self._descriptor)
                finally:
                    self.forget()

    def forget(self) -> None:
        if self._folder is not None:
            _close(self._folder)
        _close(self._descriptor)


def signer(path: str) -> int | None:
    """The id of the process that last signed a lock file."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return int(file.read(10))
    return None
