"""The default store: a folder with one SQLite file, and a file for each lock.

SQLite's own locks vanish when any code in the process closes the file, as a backup of the site's
folder does. So every transaction also holds a file lock of ours.
"""

from __future__ import annotations

import errno
import os
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, ClassVar

from .._system.locks import FileLock, ForkGuard, signer
from .connection import (
    Access,
    Busy,
    Connection,
    Full,
    NoTables,
    Room,
    StoreError,
    placeholders,
)
from .folder import DATABASE_FILE, add_guards, lock_path, lock_place, make_file, make_folder

_PAGE = 4096
_RESERVE_PAGES = 64
_RESERVE = _RESERVE_PAGES * _PAGE
_LEAST_JOURNAL = 40 * _PAGE
_SLACK_PAGES = 2
"""For what the file system and SQLite add to a row's own size."""
_LONGEST_COURTESY = 0.02
"""How long background work lets others go first."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_ERRORS = {
    "SQLITE_BUSY": Busy,
    "SQLITE_FULL": Full,
    "SQLITE_IOERR_WRITE": Full,  # a quota
    "SQLITE_CANTOPEN": Full,  # no inode for the journal
}

# A child forked during a transaction would believe for ever that the file is locked.
_guard = ForkGuard()


@contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise


class SQLite(Connection):
    types: ClassVar = {"word": "TEXT", "key": "TEXT", "text": "TEXT", "time": "REAL"}
    table_options = "WITHOUT ROWID"

    def __init__(self, folder: str, *, durable: bool) -> None:
        self.label = folder
        self._path = os.path.join(folder, DATABASE_FILE)
        self._turn_path = f"{self._path}-turn"
        self._queue_path = f"{self._path}-queue"
        self._journal_path = f"{self._path}-journal"
        self._durable = durable
        self._db: Any = None
        self._opened_as: tuple[int, int | None] | None = None  # the process and the inode
        self._close: Any = None

    @contextmanager
    def transaction(self, access: Access) -> Iterator[None]:
        with self._turn(access, "BEGIN EXCLUSIVE" if access.write else "BEGIN"):
            yield
            if access.write and access.room:
                self.keep_room(access.room)
            self.execute("COMMIT")

    def changing_tables(self, access: Access) -> AbstractContextManager[None]:
        return self.transaction(access._replace(room=Room.NONE))

    @contextmanager
    def _turn(self, access: Access, begin: str | None) -> Iterator[None]:
        """Have the file to ourselves, with a connection to it."""
        began = time.monotonic()
        while True:
            lock = self._wait_for_lock(access, began)
            try:
                with _guard.lock:
                    try:
                        if self._begin(access, begin, began, exists=lock is not None):
                            yield
                            return
                    except BaseException as error:
                        if not isinstance(error, NoTables):
                            self.close()  # which also rolls back
                        raise
                    finally:
                        if self._db is not None and self._db.in_transaction:
                            self.execute("ROLLBACK")
            finally:
                if lock is not None:
                    lock.release()
            time.sleep(0.002)

    def _wait_for_lock(self, access: Access, began: float) -> FileLock | None:
        """None if there is no store, and only reading was asked for."""
        # So that asking for the status leaves no store behind.
        if not access.write and not os.path.exists(self._path):
            return None
        queued = None
        try:
            while True:
                waited = time.monotonic() - began
                # Whoever holds the queue's lock goes next, or a busy worker would keep the turn.
                polite = access.background and waited < _LONGEST_COURTESY
                if not (polite and self._is_queued()) and (lock := self._lock_turn()):
                    return lock
                if waited > access.patience:
                    raise self.failure(
                        f"process {signer(self._turn_path)} has kept it locked for "
                        f"{access.patience:g} s. If that process is frozen, restart the site",
                        Busy,
                    )
                with _unless_full():
                    queued = queued or (None if polite else self._lock(self._queue_path))
                time.sleep(min(0.01, (0.0005 if polite else 0.00002) + waited / 20))
        except OSError as error:
            raise self.failure(f"cannot lock it, so nothing runs: {error}") from None
        finally:
            if queued is not None:
                queued.release()

    def _is_queued(self) -> bool:
        with _unless_full():
            if lock := self._lock(self._queue_path):
                lock.release()
            return lock is None
        return False

    def _lock_turn(self) -> FileLock | None:
        try:
            lock = FileLock.try_acquire(self._turn_path)
        except FileNotFoundError:
            return self._lock_first_turn()
        if lock:
            lock.sign()
        return lock

    def _lock_first_turn(self) -> FileLock | None:
        """Format 1 had no file for turns. Until the disk can take one, the journal stands in."""
        try:
            stand_in = FileLock.try_acquire(self._journal_path)
        except FileNotFoundError:
            return self._lock(self._turn_path)
        if stand_in is None:
            return None
        with ExitStack() as stack:
            stack.callback(stand_in.release)
            with _unless_full():
                return self._lock(self._turn_path)
            stack.pop_all()
        return stand_in

    def _lock(self, path: str) -> FileLock | None:
        try:
            return FileLock.try_acquire(path)
        except FileNotFoundError:
            make_folder(self.label)
            make_file(path)
        return FileLock.try_acquire(path)

    def _begin(self, access: Access, begin: str | None, began: float, *, exists: bool) -> bool:
        """False if another program, which knows only SQLite's locks, is in the way."""
        try:
            self._connect(exists)
            if exists and access.write:
                self._keep_journal(access.room)
            if begin:
                self.execute(begin)
            if not access.write:
                self.execute("PRAGMA user_version")  # takes the read lock now
        except Busy:
            if time.monotonic() - began > access.patience:
                raise
            return False
        except (OSError, sqlite3.Error) as error:
            raise self.failure(error) from None
        return True

    def _connect(self, exists: bool) -> None:
        try:
            identity = os.getpid(), os.stat(self._path).st_ino if exists else None
        except FileNotFoundError:
            make_file(self._path)
            identity = os.getpid(), os.stat(self._path).st_ino
        if identity == self._opened_as:
            return
        self.close()
        if exists:
            add_guards(self.label)
            with _unless_full():
                make_file(self._queue_path)
        self._db = sqlite3.connect(
            self._path if exists else ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
        )
        self._close = weakref.finalize(self, self._db.close)
        self._close.atexit = False  # runs that stop at exit still have to be recorded
        # The first read rolls back what a kill left. In the default mode it would then delete the
        # journal, which Windows refuses while another process has that open.
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        # No WAL, which is unsafe on network storage. A kept journal needs no new disk space.
        self.execute("PRAGMA journal_mode = PERSIST")
        self.execute("PRAGMA locking_mode = NORMAL")  # the read below lets go of the lock
        self.execute(f"PRAGMA journal_size_limit = {2 * _RESERVE}")
        self.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'OFF'}")
        self.execute("PRAGMA secure_delete = OFF")  # wiping freed pages would take journal space
        # The system caches the file, once for all workers. A large write may still hold 2 MB.
        self.execute("PRAGMA cache_size = 64")
        self.execute("PRAGMA cache_spill = 500")
        if not self._pragma("page_count"):
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._opened_as, self.exists = identity, exists

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            rows: list[Any] = self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._translate(error) from None
        return rows

    def insert_many(self, into: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            self._db.executemany(placeholders(into), rows)
        except sqlite3.Error as error:
            raise self._translate(error) from None

    def _translate(self, error: sqlite3.Error) -> StoreError:
        if str(error).startswith("no such table"):
            return self.failure(error, NoTables)
        return self.failure(error, _ERRORS.get(getattr(error, "sqlite_errorname", ""), StoreError))

    def now(self) -> float:
        return time.time()

    def _pragma(self, name: str) -> int:
        return int(self.execute(f"PRAGMA {name}")[0][0])

    # The reserve: space in the file and its journal, so that tasks still run on a full disk.

    def keep_room(self, room: Room) -> None:
        if self._pragma("freelist_count") < room:
            self._free_pages(_RESERVE)

    def _free_pages(self, size: int) -> None:
        # Freed pages reach the disk only if they are wiped.
        self.execute("PRAGMA secure_delete = ON")
        self.execute("REPLACE INTO piggycron_progress VALUES ('', '', '', zeroblob(?))", (size,))
        self.execute("DELETE FROM piggycron_progress WHERE job = ''")
        self.execute("PRAGMA secure_delete = OFF")

    def favour_rows(self, access: Access) -> None:
        # The journal holds nothing until this transaction first writes.
        with suppress(Full, OSError), self.transaction(access):
            spare = (os.stat(self._journal_path).st_size - _LEAST_JOURNAL) // _PAGE
            if spare > _SLACK_PAGES:
                os.truncate(self._journal_path, _LEAST_JOURNAL)
                self._free_pages((self._pragma("freelist_count") + spare - _SLACK_PAGES) * _PAGE)

    def _keep_journal(self, room: Room) -> None:
        path = self._journal_path
        with suppress(OSError):
            if room >= Room.PLENTY and (missing := _RESERVE - os.stat(path).st_size) > 0:
                with open(path, "ab", buffering=0) as journal:
                    journal.write(bytes(missing))

    def can_shrink(self) -> bool:
        return self._pragma("freelist_count") > 4 * _RESERVE_PAGES

    def shrink(self, access: Access) -> None:
        while True:
            with self._turn(access, None):
                if not self.can_shrink():
                    return
                if self._pragma("auto_vacuum"):
                    spare = self._pragma("freelist_count") - _RESERVE_PAGES
                    self._script(f"PRAGMA incremental_vacuum({min(spare, 2000)})")
                else:  # a file from format 1 is rewritten once
                    self._script("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
                    self.execute("BEGIN EXCLUSIVE")
                    self.keep_room(Room.PLENTY)
                    self.execute("COMMIT")

    def _script(self, sql: str) -> None:
        try:
            self._db.executescript(sql)
        except sqlite3.Error as error:
            raise self._translate(error) from None

    def prepare_lock(self, name: str) -> None:
        with suppress(OSError):
            make_file(lock_path(self.label, name))

    def is_held(self, name: str) -> bool:
        return os.path.exists(lock_path(self.label, name)) and super().is_held(name)

    def try_lock(self, name: str) -> FileLock | None:
        try:
            lock = self._lock(lock_path(self.label, name))
        except OSError as error:
            kind = Full if error.errno in _NO_ROOM else StoreError
            raise self.failure(f"cannot lock {name!r}, so nothing runs: {error}", kind) from None
        if lock and not lock.outlast_file(self.label, lock_place(name)):
            lock.release()
            return None
        return lock

    def close(self) -> None:
        with _guard.lock:
            if self._close is not None:
                self._close()
            self._db = self._opened_as = self._close = None
