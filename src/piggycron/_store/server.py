"""What PostgreSQL and MySQL have in common: one session for a process, which holds its locks."""

from __future__ import annotations

import atexit
import hashlib
import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from .._system import hosts, threads
from .._system.locks import in_forked_child
from .connection import Access, Busy, Connection, StoreError
from .url import DatabaseURL

PATIENCE = 10
"""Seconds to wait for a connection, or for a row that is locked."""
LONGEST_SILENCE = 30
"""After so many seconds the server ends a transaction whose worker has frozen or vanished."""
_LINGER = 3.0
"""An unused connection waits so long for the look and the run that tend to follow."""
_POOLED = (
    "a pooler in between hands its session to other clients, and locks need one of their own. "
    "Use the pooler's session mode, or the database's direct host and port"
)

_servers: weakref.WeakSet[Server] = weakref.WeakSet()


@in_forked_child
def _disown_all() -> None:
    for server in list(_servers):
        server.disown()


@atexit.register
def _close_all() -> None:
    for server in list(_servers):
        server.close()


class ServerLock:
    def __init__(self, server: Server, key: int) -> None:
        self.lost = False
        self.key = key
        self._server = server

    def release(self) -> None:
        self._server.unlock(self)


class Server(Connection):
    site_lock = "FOR UPDATE"

    session_id: ClassVar[str]
    namespace: ClassVar[str]
    clock: ClassVar[str]
    lock_call: ClassVar[str]
    unlock_call: ClassVar[str]
    """These five are SQL expressions."""

    def __init__(self, url: DatabaseURL) -> None:
        self.label = str(url)
        self.url = url
        self.db: Any = None
        self._keeps_sessions = False
        self._start_afresh()
        _servers.add(self)

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._mutex = threads.real_lock()
        self._session: object = None
        self._namespace: object = None
        self._locks: dict[int, ServerLock] = {}
        self._users: set[object] = set()
        self._used_at = 0.0
        self._lingering = False

    @abstractmethod
    def connect(self) -> tuple[Any, int]:
        """An autocommit DB-API connection, and the session id in the server's greeting."""

    @abstractmethod
    def configure(self) -> None: ...

    @abstractmethod
    def begin(self, *, write: bool) -> None: ...

    def end(self, verb: str, *, write: bool) -> None:
        self.execute(verb)

    @abstractmethod
    def query(self, db: Any, sql: str, values: Sequence[object]) -> list[Any]: ...

    @abstractmethod
    def kind_of(self, error: Exception) -> type[StoreError]: ...

    @abstractmethod
    def fileno(self) -> int: ...

    def hang_up(self, db: Any) -> None:
        db.close()

    def failure(self, cause: object, kind: type[StoreError] = StoreError) -> StoreError:
        return super().failure(" ".join(self.url.scrub(str(cause)).split()), kind)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Drivers raise all sorts of errors, not only their own."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            raise self.failure(str(error) or repr(error), self.kind_of(error)) from None

    def render(self, sql: str) -> str:
        return sql.replace("piggycron_", self.url.prefix).replace("?", "%s")

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        with self.translating():
            return self.query(self.db, self.render(sql), values)

    # The connection

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        if self._pid != os.getpid():  # uWSGI and LiteSpeed fork without Python's hooks
            self.disown()
        self._users.add(user := object())
        try:
            yield
        finally:
            self._users.discard(user)
            self._used_at = time.monotonic()
            if self.db is not None and not (self._users or self._locks or self._lingering):
                self._linger()

    def _linger(self) -> None:
        if hosts.threads_run() and not hosts.is_forking_master():
            self._lingering = True
            with suppress(RuntimeError):
                threads.start_thread(self._close_when_idle)
                return
            self._lingering = False
        self.close()

    def _close_when_idle(self) -> None:
        try:
            while (left := self._used_at + _LINGER - time.monotonic()) > 0:
                time.sleep(left)
        finally:
            self._lingering = False
            self.close()

    @contextmanager
    def _turn(self, patience: float) -> Iterator[None]:
        with self.kept_open():
            mutex = self._mutex
            if not threads.acquire(mutex, patience):
                raise self.failure(f"it has not answered for {patience:g} s", Busy)
            try:
                yield
            finally:
                mutex.release()

    def _connected(self, first_statement: Any) -> Any:
        """Call this on a connection that works. One that was kept may have been dropped."""
        if self.db is not None:
            with suppress(StoreError):
                return first_statement()
            self._disconnect()
        try:
            self._open()
            return first_statement()
        except BaseException:
            self._disconnect()
            raise

    def _open(self) -> None:
        with self.translating():
            self.db, greeted_as = self.connect()
            [(self._session,)] = self.execute(f"SELECT {self.session_id}")
            # A pooler greets with an id of its own.
            if self._session != greeted_as and not self._keeps_sessions:
                self._refuse_shared_sessions()
                self._keeps_sessions = True
            self.configure()
        [(self._namespace,)] = self.execute(f"SELECT {self.namespace}")
        for lock in self._locks.values():
            lock.lost = lock.lost or not self._take(lock.key)

    def _refuse_shared_sessions(self) -> None:
        """Two clients must each stay in one session, and not in the same one."""
        ask = f"SELECT {self.session_id}"
        try:
            other, _ = self.connect()
        except Exception:  # no room for a second client: each transaction still checks its session
            return
        theirs: set[object] = set()
        try:
            for db in (self.db, other, self.db, other, other, self.db):
                [(session,)] = self.query(db, ask, ())
                theirs |= {session} if db is other else set()
                if (session == self._session) == (db is other) or len(theirs) > 1:
                    raise self.failure(_POOLED)
        finally:
            self.hang_up(other)

    def _disconnect(self) -> None:
        db, self.db = self.db, None
        if db is not None:
            with suppress(Exception):
                self.hang_up(db)

    def close(self) -> None:
        if self._pid == os.getpid() and self._mutex.acquire(blocking=False):
            try:
                if not (self._users or self._locks):
                    self._disconnect()
            finally:
                self._mutex.release()

    def disown(self) -> None:
        """A forked child must neither keep its parent's locks alive nor speak on its connection."""
        with suppress(Exception), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), self.fileno(), inheritable=False)
        self._disconnect()
        self._start_afresh()

    # Transactions

    @contextmanager
    def transaction(self, access: Access) -> Iterator[None]:
        with self._turn(access.patience + PATIENCE):
            self._connected(lambda: self.begin(write=access.write))
            try:
                yield
                self.end("COMMIT", write=access.write)
            except BaseException:
                try:
                    self.end("ROLLBACK", write=access.write)
                except StoreError:
                    self._disconnect()
                raise

    @contextmanager
    def changing_tables(self, access: Access) -> Iterator[None]:
        deadline = time.monotonic() + access.patience
        while (lock := self.try_lock("tables")) is None:
            if time.monotonic() > deadline:
                raise self.failure("another process is taking too long to make the tables", Busy)
            time.sleep(0.02)
        try:
            with self.transaction(access._replace(write=True)):
                yield
        finally:
            lock.release()

    def now(self) -> float:
        """The server's clock, so that hosts need not agree on the time."""
        [(now, session)] = self.execute(f"SELECT {self.clock}, {self.session_id}")
        if session != self._session:
            raise self.failure(_POOLED)
        return float(now)

    # Locks

    def try_lock(self, name: str) -> ServerLock | None:
        def take() -> ServerLock | None:
            # One 64-bit number suits both engines, whatever the length or letter case of the name.
            digest = hashlib.sha256(repr((self._namespace, self.url.prefix, name)).encode())
            key = int.from_bytes(digest.digest()[:8], signed=True)
            # A session may take its own lock again, so other threads are kept out here.
            if key in self._locks or not self._take(key):
                return None
            self._locks[key] = ServerLock(self, key)
            return self._locks[key]

        with self._turn(2 * PATIENCE):
            lock: ServerLock | None = self._connected(take)
        return lock

    def _take(self, key: int) -> bool:
        sql = f"SELECT CASE WHEN {self.session_id} = ? THEN {self.lock_call} END"
        [(taken,)] = self.execute(sql, (self._session, key))
        if taken is None:
            raise self.failure(_POOLED)
        return bool(taken)

    def unlock(self, lock: ServerLock) -> None:
        with self._turn(24 * 3600):
            if self._locks.get(lock.key) is not lock:  # it is our parent's
                return
            del self._locks[lock.key]
            try:
                if self.db is not None and not lock.lost:
                    self.execute(f"SELECT {self.unlock_call}", (lock.key,))
            except StoreError:
                self._disconnect()  # which frees it
