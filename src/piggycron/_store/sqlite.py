"""The default store: a folder with one SQLite file, and a file for each lock."""

from __future__ import annotations

import _thread
import atexit
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, ClassVar

from . import DATABASE_FILE
from .connection import Busy, Connection, NoTables, StoreError

_PAGE = 4096
_RESERVE_PAGES = 64

# A child forked during a transaction would believe for ever that the file is locked, so forks
# wait for this. gevent leaves this kind of lock alone, and nothing sleeps while holding it.
_in_use: Any = _thread.RLock()

# Connecting costs half as much as a commit, so schedule() leaves its connection for the next call.
_spare: list[SQLite] = []


def _close_spare() -> None:
    with _in_use:
        while _spare:
            _spare.pop().close()


atexit.register(_close_spare)
os.register_at_fork(before=_close_spare)
os.register_at_fork(
    before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use._at_fork_reinit
)


def take_spare(folder: str) -> SQLite | None:
    with _in_use, suppress(OSError):
        if _spare and _spare[0].label == folder and _spare[0].is_current():
            return _spare.pop()
    return None


class SQLite(Connection):
    types: ClassVar = {"key": "TEXT", "text": "TEXT", "time": "REAL"}
    table_options = "WITHOUT ROWID"

    def __init__(self, folder: str, *, create: bool, patience: float, durable: bool) -> None:
        self.label = folder
        self._path = os.path.join(folder, DATABASE_FILE)
        self._pid = os.getpid()
        self._free_pages = 0  # followed once make_room has seen a reserve
        self._patience = patience
        # No WAL, which is unsafe on network storage. A kept journal needs no new disk space.
        self._settings = ["journal_mode = PERSIST", f"synchronous = {'FULL' if durable else 'OFF'}"]
        try:
            self._inode = self._find_file(create)
            with _in_use:
                self._db = sqlite3.connect(
                    self._path if self._inode else ":memory:",
                    timeout=0,
                    isolation_level=None,
                    check_same_thread=False,
                )
        except (OSError, sqlite3.Error) as error:
            raise self.failure(error) from None

    def _find_file(self, create: bool) -> int | None:
        with suppress(FileNotFoundError):
            return os.stat(self._path).st_ino
        if not create:  # so that asking for the status as root leaves no root-owned store
            return None
        os.makedirs(self.label, mode=0o700, exist_ok=True)
        with _in_use:  # closing any descriptor drops this whole process's locks on the file
            self._touch(self._path)
        return os.stat(self._path).st_ino

    def is_current(self) -> bool:
        return (self._pid, self._inode) == (os.getpid(), os.stat(self._path).st_ino)

    def _touch(self, path: str) -> None:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            if os.geteuid() == 0:  # root's command line must not lock the site out
                owner = os.stat(self.label)
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            kind = Busy if name.startswith("SQLITE_BUSY") else StoreError
            kind = NoTables if str(error) == "no such table: piggycron_site" else kind
            raise self.failure(error, kind) from None

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        # SQLite's own waiting backs off to 100 ms, and so starves beside a busy writer.
        deadline = time.monotonic() + self._patience
        while True:
            with _in_use:
                try:
                    if self._begin(write, deadline):
                        yield
                        if self._free_pages:
                            self._free_pages = self._count_free_pages()
                        self.execute("COMMIT")
                        return
                finally:
                    if self._db.in_transaction:
                        self.execute("ROLLBACK")
            time.sleep(0.0005 + os.urandom(1)[0] / 100_000)

    def _begin(self, write: bool, deadline: float) -> bool:
        try:
            if self._inode and not self.is_current():
                raise self.failure("its file was replaced")
            while self._settings:
                self.execute(f"PRAGMA {self._settings[0]}")
                del self._settings[0]
            self.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
            if not write:
                self.execute("PRAGMA user_version")  # takes the read lock now
        except OSError as error:
            raise self.failure(error) from None
        except Busy:
            if time.monotonic() >= deadline:
                raise
            return False
        return True

    def creating(self) -> AbstractContextManager[None]:
        return self.transaction(write=True)

    def _count_free_pages(self) -> int:
        return int(self.execute("PRAGMA freelist_count")[0][0])

    def make_room(self, *, urgent: bool = False) -> None:
        """Keep free pages in the file and its journal, so that tasks still run on a full disk."""
        size, least = _RESERVE_PAGES * _PAGE, _RESERVE_PAGES // (8 if urgent else 2)
        if not self._free_pages:
            with self.transaction(write=False), suppress(OSError):
                if os.stat(f"{self._path}-journal").st_size >= size:
                    self._free_pages = self._count_free_pages()
        if self._free_pages >= least:
            return
        # Writing a large row grows the file; wiping it grows the journal and frees the pages.
        self.execute("PRAGMA secure_delete = ON")
        with self.transaction(write=True):
            self.execute(
                "REPLACE INTO piggycron_progress VALUES ('', '', '', zeroblob(?))", (size,)
            )
        with self.transaction(write=True):
            self.execute("DELETE FROM piggycron_progress WHERE job = ''")

    def _lock_file(self, name: str) -> str:
        import hashlib

        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        path = os.path.join(self.label, f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)[:40]}-{digest}.lock")
        self._touch(path)
        return path

    def prepare_lock(self, name: str) -> None:
        with suppress(OSError):
            self._lock_file(name)

    def try_lock(self, name: str) -> Callable[[], None] | None:
        import filelock

        try:
            # preserve_lock_file also rules out marker files, which would outlive their holder.
            lock = filelock.FileLock(self._lock_file(name), blocking=False, preserve_lock_file=True)
            lock.acquire()
        except filelock.Timeout:
            return None
        except OSError as error:
            raise self.failure(f"cannot lock {name!r}, so nothing runs: {error}") from None
        return lock.release

    def close(self) -> None:
        with _in_use:
            self._db.close()

    def put_aside(self) -> None:
        with _in_use:
            _close_spare()
            _spare.append(self)
