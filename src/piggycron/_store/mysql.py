"""MySQL and MariaDB, through PyMySQL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import pymysql
from pymysql.constants import ER

from .server import Server
from .url import DatabaseURL


class _Connection(pymysql.Connection):  # type: ignore[type-arg,unused-ignore]
    """PyMySQL loads every root certificate for each connection: 17 ms, where ours take 1."""

    _contexts: ClassVar[dict[str, Any]] = {}

    def _create_ssl_ctx(self, settings: Any) -> Any:
        if (key := repr(settings)) not in self._contexts:
            self._contexts[key] = super()._create_ssl_ctx(settings)  # type: ignore[misc]
        return self._contexts[key]


class Dialect(Server):
    # Keys are bytes, since even the binary text collations ignore trailing spaces.
    types: ClassVar = {"key": "VARBINARY(1020)", "text": "MEDIUMTEXT", "time": "DOUBLE"}
    table_options = "ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4"
    driver_error = pymysql.Error
    begin_sql = "BEGIN"
    now_sql = "SELECT UNIX_TIMESTAMP(NOW(6))"
    session_sql = "SELECT CONNECTION_ID(), DATABASE()"
    lock_sql = "SELECT GET_LOCK(CONCAT('piggycron', ?), 0)"
    unlock_sql = "SELECT RELEASE_LOCK(CONCAT('piggycron', ?))"

    def connect(self, url: DatabaseURL, patience: int) -> tuple[Any, int]:
        settings: dict[str, Any] = {
            "host": url.host,
            "port": url.port or 0,
            "user": url.user,
            "password": url.password.encode(),
            "database": url.database,
            "connect_timeout": min(patience, 10),
            "read_timeout": patience + 5,
            "write_timeout": patience + 5,
            **{name: _typed(value) for name, value in url.options.items()},
            "charset": "utf8mb4",
        }
        db: Any = _Connection(autocommit=True, **settings)
        return db, db.thread_id()

    def configure(self, patience: int) -> None:
        # Shared hosts drop idle connections within a minute, and ours idles while its task runs.
        self.execute(
            "SET SESSION wait_timeout = 31536000, time_zone = '+00:00',"
            " sql_mode = 'STRICT_ALL_TABLES', innodb_lock_wait_timeout = ?",
            (patience,),
        )

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        return [
            tuple(value.decode() if isinstance(value, bytes) else value for value in row)
            for row in super().execute(sql, values)
        ]

    def fileno(self) -> int:
        return int(self._db._sock.fileno())

    def is_missing_table(self, error: Exception) -> bool:
        return error.args[:1] == (ER.NO_SUCH_TABLE,)


def _typed(value: str) -> object:
    return int(value) if value.isdigit() else {"true": True, "false": False}.get(value, value)
