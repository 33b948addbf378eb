"""What PostgreSQL and MySQL have in common."""

from __future__ import annotations

import hashlib
import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from .connection import Connection, NoTables, StoreError
from .url import DatabaseURL

_open: weakref.WeakSet[Server] = weakref.WeakSet()


def _disown_sockets() -> None:
    """A forked child must neither keep its parent's locks alive nor speak on its connections."""
    for server in list(_open):
        with suppress(Exception), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), server.fileno(), inheritable=False)
    _open.clear()


os.register_at_fork(after_in_child=_disown_sockets)


class Server(Connection):
    site_lock = "FOR UPDATE"

    driver_error: ClassVar[type[Exception]]
    begin_sql: ClassVar[str]
    now_sql: ClassVar[str]
    session_sql: ClassVar[str]
    """Selects the session's id, and the name space that holds the tables."""
    lock_sql: ClassVar[str]
    unlock_sql: ClassVar[str]

    def __init__(self, url: DatabaseURL, patience: float) -> None:
        self.label = str(url)
        self._url = url
        self._patience = patience = max(2, round(patience))
        try:
            self._db, greeted_as = self.connect(url, patience)
        except (self.driver_error, OSError, TypeError, ValueError) as error:
            raise self.failure(error) from None
        _open.add(self)
        try:
            [(session, self._namespace)] = self.execute(self.session_sql)
            # A pooler greets with an id of its own, and may hand our locks to another client.
            if session != greeted_as:
                raise self.failure(
                    "a connection pooler or proxy is in between, and locks need a session of "
                    "their own. Use the database's direct host and port"
                )
            self.configure(patience)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def connect(self, url: DatabaseURL, patience: int) -> tuple[Any, int]:
        """An autocommit DB-API connection, and the session id in the server's greeting."""

    @abstractmethod
    def configure(self, patience: int) -> None: ...

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def is_missing_table(self, error: Exception) -> bool: ...

    def failure(self, cause: object, kind: type[StoreError] = StoreError) -> StoreError:
        return super().failure(" ".join(self._url.scrub(str(cause)).split()), kind)

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        sql = sql.replace("piggycron_", self._url.prefix).replace("?", "%s")
        try:
            with self._db.cursor() as cursor:
                cursor.execute(sql, values or None)
                return list(cursor.fetchall()) if cursor.description else []
        except self.driver_error as error:
            kind = NoTables if self.is_missing_table(error) else StoreError
            raise self.failure(error, kind) from None

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        self.execute(self.begin_sql)
        try:
            yield
        except BaseException:
            with suppress(StoreError):
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")

    @contextmanager
    def creating(self) -> Iterator[None]:
        deadline = time.monotonic() + self._patience
        while (release := self.try_lock("tables")) is None:
            if time.monotonic() > deadline:
                raise self.failure("another process is taking too long to make the tables")
            time.sleep(0.02)
        try:
            with self.transaction(write=True):
                yield
        finally:
            release()

    def try_lock(self, name: str) -> Callable[[], None] | None:
        # One 64-bit number suits both engines, whatever the length or letter case of the name.
        digest = hashlib.sha256(repr((self._namespace, self._url.prefix, name)).encode()).digest()
        key = int.from_bytes(digest[:8], signed=True)

        def release() -> None:
            with suppress(StoreError):  # then it went with the connection
                self.execute(self.unlock_sql, (key,))

        return release if self.execute(self.lock_sql, (key,))[0][0] else None

    def now(self) -> float:
        """The server's clock, so that hosts need not agree on the time."""
        return float(self.execute(self.now_sql)[0][0])

    def close(self) -> None:
        _open.discard(self)
        with suppress(self.driver_error):
            self._db.close()
