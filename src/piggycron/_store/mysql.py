"""MySQL and MariaDB, through PyMySQL."""

from __future__ import annotations

import functools
import ssl
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import pymysql
from pymysql.constants import ER

from .._system import hosts, threads
from .connection import Busy, NoTables, StoreError, placeholders
from .server import LONGEST_SILENCE, PATIENCE, Server
from .tls import TLS

# Shared hosts drop idle connections within a minute, and ours idles while its task runs.
_NO_IDLE_LIMIT = "wait_timeout = 2147483"

_inherited_readers: list[object] = []


class Dialect(Server):
    # Keys are bytes, since even the binary text collations ignore trailing spaces.
    types: ClassVar = {
        "word": "VARBINARY(64)",
        "key": "VARBINARY(1020)",
        "text": "MEDIUMTEXT",
        "time": "DOUBLE",
    }
    table_options = "ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4"
    indexes_go_in_table = True
    session_id = "CONNECTION_ID()"
    namespace = "DATABASE()"
    clock = "UNIX_TIMESTAMP(NOW(6))"
    lock_call = "GET_LOCK(CONCAT('piggycron', ?), 0)"
    unlock_call = "RELEASE_LOCK(CONCAT('piggycron', ?))"

    _thread: threads.OwnThread | None = None

    def _call(self, work: Callable[[], Any]) -> Any:
        if self._thread is None and hosts.gevent_monkey():
            self._thread = threads.OwnThread()
        return work() if self._thread is None else self._thread.call(work)

    def disown(self) -> None:
        self._thread = None
        # A thread of the parent may have held the reader's lock, which closing would wait for.
        if (reader := getattr(self.db, "_rfile", None)) is not None:
            _inherited_readers.append(reader)
            self.db._rfile = None  # noqa: SLF001
        super().disown()

    def connect(self) -> tuple[Any, int]:
        url = self.url
        settings: dict[str, Any] = {
            "host": url.host,
            "port": url.port or 0,
            "user": url.user,
            "password": url.password.encode(),
            "database": url.database,
            "connect_timeout": PATIENCE,
            "read_timeout": PATIENCE + 5,
            "write_timeout": PATIENCE + 5,
            **url.options,
            **_tls_settings(url.tls),
            "charset": "utf8mb4",
        }
        db = self._call(lambda: pymysql.connect(autocommit=True, **settings))
        return db, db.thread_id()

    def configure(self) -> None:
        self.execute(
            f"SET SESSION {_NO_IDLE_LIMIT}, time_zone = '+00:00',"
            f" sql_mode = 'STRICT_ALL_TABLES,ANSI_QUOTES', innodb_lock_wait_timeout = {PATIENCE},"
            f" net_read_timeout = {LONGEST_SILENCE}, net_write_timeout = {LONGEST_SILENCE}"
        )

    def begin(self, *, write: bool) -> None:
        if write:  # MySQL has no limit of its own for a transaction that idles
            self.execute(f"SET SESSION wait_timeout = {LONGEST_SILENCE}")
        self.execute("BEGIN")

    def end(self, verb: str, *, write: bool) -> None:
        self.execute(verb)
        if write:
            self.execute(f"SET SESSION {_NO_IDLE_LIMIT}")

    def query(self, db: Any, sql: str, values: Sequence[object]) -> list[Any]:
        def run() -> list[Any]:
            with db.cursor() as cursor:
                cursor.execute(sql, values or None)
                return [
                    tuple([value.decode() if type(value) is bytes else value for value in row])
                    for row in cursor.fetchall()
                ]

        rows: list[Any] = self._call(run)
        return rows

    def insert_many(self, into: str, rows: Iterable[Sequence[object]]) -> None:
        def run() -> None:
            with self.db.cursor() as cursor:
                cursor.executemany(self.render(placeholders(into)), list(rows))

        with self.translating():
            self._call(run)

    def hang_up(self, db: Any) -> None:
        thread = self._thread
        try:
            db.close() if thread is None else thread.call(db.close)
        finally:
            if thread is not None and self.db is None:
                self._thread = None
                thread.end()

    def fileno(self) -> int:
        return int(self.db._sock.fileno())  # noqa: SLF001  (PyMySQL has no public way)

    def kind_of(self, error: Exception) -> type[StoreError]:
        kinds = {ER.NO_SUCH_TABLE: NoTables, ER.LOCK_WAIT_TIMEOUT: Busy}
        code = error.args[0] if isinstance(error, pymysql.Error) and error.args else 0
        return kinds.get(code, StoreError)


@functools.cache
def _tls_settings(tls: TLS) -> dict[str, Any]:
    if tls.mode in (None, "allow", "prefer"):
        return {}
    if tls.mode == "disable":
        return {"ssl_disabled": True}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = tls.mode == "verify-full"
    if tls.mode == "require":
        context.verify_mode = ssl.CERT_NONE
    elif tls.ca in (None, "system"):
        context.load_default_certs()
    else:
        context.load_verify_locations(tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key, tls.key_password)
    return {"ssl": context}
