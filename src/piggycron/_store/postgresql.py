"""PostgreSQL, through psycopg."""

from __future__ import annotations

from typing import Any, ClassVar

import psycopg

from .server import Server
from .url import DatabaseURL


class Dialect(Server):
    types: ClassVar = {"key": 'TEXT COLLATE "C"', "text": "TEXT", "time": "DOUBLE PRECISION"}
    driver_error = psycopg.Error
    begin_sql = "BEGIN ISOLATION LEVEL READ COMMITTED"
    now_sql = "SELECT EXTRACT(EPOCH FROM clock_timestamp())"
    session_sql = "SELECT pg_backend_pid(), current_schema()"
    lock_sql = "SELECT pg_try_advisory_lock(?)"
    unlock_sql = "SELECT pg_advisory_unlock(?)"

    def connect(self, url: DatabaseURL, patience: int) -> tuple[Any, int]:
        settings: dict[str, Any] = {
            "host": url.host,
            "port": url.port,
            "user": url.user,
            "password": url.password or None,
            "dbname": url.database,
            "application_name": "piggycron",
            "connect_timeout": min(patience, 10),
            "keepalives_idle": 30,
            "tcp_user_timeout": 60_000,
            **url.options,
            "client_encoding": "utf8",
        }
        db = psycopg.connect(autocommit=True, **settings)
        return db, db.info.backend_pid

    def configure(self, patience: int) -> None:
        self.execute(
            "SELECT set_config('lock_timeout', ?, false),"
            # A host that vanishes frees the site's row after 1 minute and its locks after 2.
            " set_config('idle_in_transaction_session_timeout', '60s', false),"
            " set_config('tcp_keepalives_idle', '60', false),"
            " set_config('tcp_keepalives_interval', '10', false),"
            " set_config('tcp_keepalives_count', '6', false),"
            # The connection idles while its task runs. The setting is new in version 14.
            " CASE WHEN current_setting('idle_session_timeout', true) IS NOT NULL"
            " THEN set_config('idle_session_timeout', '0', false) END",
            (f"{patience}s",),
        )

    def fileno(self) -> int:
        return int(self._db.fileno())

    def is_missing_table(self, error: Exception) -> bool:
        return isinstance(error, psycopg.errors.UndefinedTable)
