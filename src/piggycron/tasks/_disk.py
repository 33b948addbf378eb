"""Work on a folder's entries without following a link. All that differs on Windows is here."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

if sys.platform != "win32":
    from posix import close as _close  # gevent's puts closing off, which a sweep cannot afford

    MOST_LINKS = 40
    """That the system follows in one path."""

    lstat_at = os.lstat
    """`Directory.lstat` for a hot loop, with no call of ours in between. Takes its `anchor`."""

    class Directory:
        """An open folder. Names are resolved from its descriptor, so no symlink diverts them."""

        def __init__(self, name: str, parent: Directory | None = None) -> None:
            """Only a folder with no parent may be named by a link."""
            flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if parent else 0)
            self.anchor: int = os.open(name, flags, dir_fd=parent.anchor if parent else None)

        def close(self) -> None:
            _close(self.anchor)

        def stat(self) -> os.stat_result:
            return os.fstat(self.anchor)

        def scan(self) -> Any:
            return os.scandir(self.anchor)

        def has(self, name: str) -> bool:
            return os.access(name, os.F_OK, dir_fd=self.anchor)

        def is_writable(self) -> bool:
            return os.access(".", os.W_OK, dir_fd=self.anchor)

        def lstat(self, name: str) -> os.stat_result:
            return os.lstat(name, dir_fd=self.anchor)

        def unlink(self, name: str) -> None:
            os.unlink(name, dir_fd=self.anchor)

        def mkdir(self, name: str) -> None:
            os.mkdir(name, dir_fd=self.anchor)

        def rmdir(self, name: str) -> None:
            os.rmdir(name, dir_fd=self.anchor)

        def move(self, name: str, to: Directory) -> None:
            """Raises FileExistsError rather than replace anything."""
            # rename() always replaces, so first take the name with an empty file of our own.
            _close(os.open(name, os.O_CREAT | os.O_EXCL, 0, dir_fd=to.anchor))
            try:
                os.rename(name, name, src_dir_fd=self.anchor, dst_dir_fd=to.anchor)
            except OSError:
                to.unlink(name)
                raise

    def is_in_use(error: OSError) -> bool:
        return False

    def sync_folder(path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            _close(descriptor)

    def home_folders() -> list[str]:
        import pwd

        homes = [os.path.expanduser("~")]
        with suppress(KeyError):
            homes.append(pwd.getpwuid(os.getuid()).pw_dir)
        return homes

else:
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE

    MOST_LINKS = 63

    _LIST, _READ_ATTRIBUTES = 0x1, 0x80
    _SHARE_READ_WRITE, _SHARE_ALL = 0x3, 0x7
    _OPEN_EXISTING = 3
    _FOLDERS_TOO, _THE_LINK_ITSELF = 0x02000000, 0x00200000
    _SHARING_VIOLATION, _LOCK_VIOLATION = 32, 33
    _TICKS_BEFORE_1970 = 116_444_736_000_000_000

    def _open(path: str, access: int, share: int) -> int:
        flags = _FOLDERS_TOO | _THE_LINK_ITSELF
        handle = _kernel.CreateFileW(path, access, share, None, _OPEN_EXISTING, flags, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def _lstat(path: str) -> os.stat_result:
        """As on POSIX: a junction is a link, and st_ctime is the last change, such as a move."""
        facts, info = os.lstat(path), (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
        descriptor = _open(path, _READ_ATTRIBUTES, _SHARE_ALL)
        try:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
            if not _kernel.GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info)):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            os.close(descriptor)
        created, _, written, changed, _ = info
        # FAT keeps no time of change.
        ctime_ns = ((changed or max(created, written)) - _TICKS_BEFORE_1970) * 100
        # Wine follows a Unix symlink, and reports no reparse point.
        leads_elsewhere = os.path.normcase(os.path.realpath(path)) != os.path.normcase(path)
        is_link = leads_elsewhere or facts.st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT
        times = {"st_mtime": facts.st_mtime, "st_mtime_ns": facts.st_mtime_ns}
        times |= {"st_ctime": ctime_ns / 1e9, "st_ctime_ns": ctime_ns}
        return os.stat_result((stat.S_IFLNK if is_link else facts.st_mode, *facts[1:]), times)

    def lstat_at(name: str, *, dir_fd: str) -> os.stat_result:
        return _lstat(os.path.join(dir_fd, name))

    class Directory:
        """An open folder. While it is open, Windows lets nobody swap it for a junction."""

        def __init__(self, name: str, parent: Directory | None = None) -> None:
            """Only a folder with no parent may be named by a link."""
            self.anchor: str = (
                os.path.join(parent.anchor, name) if parent else os.path.realpath(name)
            )
            self._descriptor = _open(self.anchor, _LIST, _SHARE_READ_WRITE)
            try:
                if not stat.S_ISDIR(self.stat().st_mode):
                    raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
            except OSError:
                self.close()
                raise

        def close(self) -> None:
            os.close(self._descriptor)

        def stat(self) -> os.stat_result:
            return _lstat(self.anchor)

        def scan(self) -> Any:
            return os.scandir(self.anchor)

        def has(self, name: str) -> bool:
            return os.path.exists(os.path.join(self.anchor, name))

        def is_writable(self) -> bool:
            return True  # Windows goes by the file, whose permissions all of its names share

        def lstat(self, name: str) -> os.stat_result:
            return lstat_at(name, dir_fd=self.anchor)

        def unlink(self, name: str) -> None:
            os.unlink(os.path.join(self.anchor, name))

        def mkdir(self, name: str) -> None:
            os.mkdir(os.path.join(self.anchor, name))

        def rmdir(self, name: str) -> None:
            os.rmdir(os.path.join(self.anchor, name))

        def move(self, name: str, to: Directory) -> None:
            """Raises FileExistsError rather than replace anything."""
            os.rename(os.path.join(self.anchor, name), os.path.join(to.anchor, name))

    def is_in_use(error: OSError) -> bool:
        return error.winerror in (_SHARING_VIOLATION, _LOCK_VIOLATION)

    def sync_folder(path: str) -> None:
        """Windows has no such call; NTFS journals a rename in order."""

    def home_folders() -> list[str]:
        return [os.path.expanduser("~")]


def is_gone(error: OSError) -> bool:
    """Whether the entry has vanished, or a folder has been swapped for a link or a file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def is_placeholder(facts: os.stat_result) -> bool:
    """What a kill in the middle of `Directory.move` leaves: an empty file with no permissions."""
    is_unmoved = facts.st_mtime_ns == facts.st_ctime_ns  # unlike such a file that was trashed
    return facts.st_mode == stat.S_IFREG and not facts.st_size and is_unmoved


def is_same_file(one: os.stat_result, other: os.stat_result) -> bool:
    unchanged = (one.st_ino, one.st_ctime_ns) == (other.st_ino, other.st_ctime_ns)
    return unchanged and one.st_size == other.st_size and stat.S_ISREG(other.st_mode)


class Descent:
    """Opens folders below one root, and keeps the way to the last of them open."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._names: list[str] = []
        self._open: list[Directory] = []

    def to(self, names: Sequence[str], *, create: bool = False) -> Directory:
        if not self._open:
            self._open.append(Directory(self._root))
        while self._names != list(names[: len(self._names)]):
            self._names.pop()
            self._open.pop().close()
        for name in names[len(self._names) :]:
            if create:
                with suppress(FileExistsError):
                    self._open[-1].mkdir(name)
            self._open.append(Directory(name, self._open[-1]))
            self._names.append(name)
        return self._open[-1]

    def close(self) -> None:
        self._names.clear()
        while self._open:
            self._open.pop().close()
