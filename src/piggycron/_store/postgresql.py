"""PostgreSQL, through psycopg."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import psycopg

from .connection import Busy, NoTables, StoreError
from .server import LONGEST_SILENCE, PATIENCE, Server

_SETTINGS = {
    "lock_timeout": f"{PATIENCE}s",
    "idle_in_transaction_session_timeout": f"{LONGEST_SILENCE}s",
    "tcp_user_timeout": f"{LONGEST_SILENCE}s",
    # A host that vanishes frees its locks after 2 minutes.
    "tcp_keepalives_idle": "60",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "6",
    # The connection idles while its task runs.
    "idle_session_timeout": "0",
    # A queue grows faster than its statistics, and each query has an index made for it.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
}


class Dialect(Server):
    types: ClassVar = {
        "word": 'TEXT COLLATE "C"',
        "key": 'TEXT COLLATE "C"',
        "text": "TEXT",
        "time": "DOUBLE PRECISION",
    }
    save_item_sql = (
        "INSERT INTO piggycron_progress VALUES (?, ?, ?, ?) ON CONFLICT (job, name) "
        "DO UPDATE SET state = excluded.state, value = excluded.value"
    )
    session_id = "pg_backend_pid()"
    namespace = "current_schema()"
    clock = "EXTRACT(EPOCH FROM clock_timestamp())"
    lock_call = "pg_try_advisory_lock(?)"
    unlock_call = "pg_advisory_unlock(?)"

    _escaping = False
    """In a database that is not UTF-8, characters beyond ASCII are stored spelt out."""

    def connect(self) -> tuple[Any, int]:
        url, tls = self.url, self.url.tls
        settings: dict[str, Any] = {
            "host": url.host,
            "port": url.port,
            "user": url.user,
            "password": url.password or None,
            "dbname": url.database,
            "application_name": "piggycron",
            "connect_timeout": PATIENCE,
            "keepalives_idle": 30,
            "tcp_user_timeout": 60_000,
            "sslmode": tls.mode,
            "sslrootcert": tls.ca,
            "sslcert": tls.cert,
            "sslkey": tls.key,
            "sslpassword": tls.key_password,
            **url.options,
            "client_encoding": "utf8",
        }
        # A prepared statement would keep the plan that suited an empty queue.
        db = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self._escaping = db.info.parameter_status("server_encoding") != "UTF8"
        return db, db.info.backend_pid

    def configure(self) -> None:
        settings = {**_SETTINGS, **({"search_path": self.url.schema} if self.url.schema else {})}
        self.execute(
            "SELECT set_config(name, value, false) FROM unnest(?::text[], ?::text[])"
            " AS wanted (name, value) WHERE current_setting(name, true) IS NOT NULL",
            (list(settings), list(settings.values())),
        )

    def begin(self, *, write: bool) -> None:
        self.execute(f"BEGIN ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}")

    def query(self, db: Any, sql: str, values: Sequence[object]) -> list[Any]:
        with db.execute(sql, self._outgoing(values) or None) as cursor:
            rows: list[Any] = cursor.fetchall() if cursor.rownumber is not None else []
        return [tuple(map(_unescape, row)) for row in rows] if self._escaping else rows

    def insert_many(self, into: str, rows: Iterable[Sequence[object]]) -> None:
        statement = self.render(f"COPY {into} FROM STDIN")
        with self.translating(), self.db.cursor() as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(self._outgoing(row))

    def _outgoing(self, values: Sequence[object]) -> list[object]:
        as_text = _escape if self._escaping else str  # psycopg would send an enum's name
        return [as_text(value) if isinstance(value, str) else value for value in values]

    def fileno(self) -> int:
        return int(self.db.fileno())

    def kind_of(self, error: Exception) -> type[StoreError]:
        kinds = {"42P01": NoTables, "55P03": Busy}
        return kinds.get(getattr(error, "sqlstate", ""), StoreError)


def _escape(text: str) -> str:
    return re.sub("[^\x02-\x7f]", lambda char: f"\x01{ord(char[0]):06x}", str(text))


def _unescape(value: object) -> object:
    if not isinstance(value, str):
        return value
    return re.sub("\x01([01][0-9a-f]{5})", lambda code: chr(int(code[1], 16)), value)
