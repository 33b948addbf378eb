"""The outbox's rows in the site's database.

This is plain SQL, since the ORM cannot use a connection other than its thread's.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

from django.db import DatabaseError, ProgrammingError, connections, transaction

from .._model.requests import JobRequest
from .._model.schedules import read_rule
from . import _sqlite

TABLE = "piggycron_outbox"
LATEST = 2**63 - 1

_ID_LENGTH = 24
_NO_RIGHT = 1142  # on MySQL


class Refused(Exception):
    """The row was not written, and the transaction is as it was."""

    def __init__(self, alias: str, error: DatabaseError) -> None:
        super().__init__(
            f"jobs cannot join transactions of the database {alias!r}, so a kill at a commit can "
            f"lose one.\nRun: manage.py migrate piggycron --database={alias}"
        )
        self.alias, self.error = alias, error
        self.is_mistake = not (_sqlite.is_busy(error) or is_read_only(error))


class WaitsFor(IntEnum):
    """What a committed row still waits for: a transaction of another database, if anything."""

    NOTHING = 0
    READER = 1
    WRITER = 2


class Entry(NamedTuple):
    """A job on its way to the store. Its request has a key."""

    id: str
    task: str
    request: JobRequest


def digest(*words: object) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:32]


def entry_id(row_id: str) -> str:
    return row_id[:_ID_LENGTH]


def written_at(some_id: str) -> int:
    """In nanoseconds."""
    return int(some_id[:16], 16)


def _read_entry(row_id: str, text: str) -> Entry:
    task, *fields, rule = json.loads(text)
    return Entry(entry_id(row_id), task, JobRequest._make([*fields, rule and read_rule(rule)]))


@contextmanager
def own_connection(alias: str) -> Iterator[Any]:
    """One that sees only what is committed, whatever the calling thread is in the middle of."""
    connection = connections.create_connection(alias)
    # Not from a pool, whose connections may all be held by callers like ours.
    options = {**connection.settings_dict["OPTIONS"]}
    options.pop("pool", None)
    connection.settings_dict = {**connection.settings_dict, "AUTOCOMMIT": True, "OPTIONS": options}
    with closing(connection):
        yield connection


def outside_transaction(connection: Any) -> AbstractContextManager[Any]:
    return nullcontext(connection) if connection.autocommit else own_connection(connection.alias)


def _row_id(connection: Any, entry: Entry) -> str:
    return entry.id + digest(connection.alias)[:8]


def insert(connection: Any, store: str, entry: Entry, wait: WaitsFor) -> None:
    request, owner = entry.request, digest(store, connection.alias)
    text = json.dumps([entry.task, *request[:-1], request.rule and request.rule.text])
    row = (_row_id(connection, entry), owner, written_at(entry.id), int(wait))
    with _harmless(connection), connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {TABLE} (id, owner, written_at, waits_for, job_key, job) "
            "VALUES (%s, %s, %s, %s, %s, %s)",
            (*row, digest(request.key), text),
        )


def change(connection: Any, entry: Entry, wait: WaitsFor | None) -> None:
    """With None, delete its row."""
    verb = f"DELETE FROM {TABLE}" if wait is None else f"UPDATE {TABLE} SET waits_for = {wait:d}"
    with connection.cursor() as cursor:
        cursor.execute(f"{verb} WHERE id = %s", [_row_id(connection, entry)])


def obstacle(connection: Any) -> DatabaseError | None:
    """Why its transaction could not take a row, if it could not."""
    only_ask = "EXPLAIN " if connection.vendor == "sqlite" else ""  # which takes no lock
    try:
        with _harmless(connection), connection.cursor() as cursor:
            cursor.execute(f"{only_ask}DELETE FROM {TABLE} WHERE 1 = 0")
    except Refused as refusal:
        return refusal.error
    return None


def is_replica(connection: Any) -> bool:
    """Whether it can only be read."""
    if connection.vendor == "sqlite":
        return _sqlite.is_read_only(connection)
    if connection.vendor == "postgresql":  # which would first say that the table is missing
        with connection.cursor() as cursor:
            cursor.execute("SHOW transaction_read_only")
            return bool(cursor.fetchone()[0] == "on")
    return (error := obstacle(connection)) is not None and is_read_only(error)


@contextmanager
def _harmless(connection: Any) -> Iterator[None]:
    """An error that may have ended the site's transaction is the site's to hear of."""
    # Only PostgreSQL ends a transaction at any error.
    savepoint = connection.savepoint() if connection.vendor == "postgresql" else None
    refusal = None
    with transaction.mark_for_rollback_on_error(connection.alias):
        try:
            yield
        except DatabaseError as error:
            if savepoint:
                connection.savepoint_rollback(savepoint)
            elif not _ends_only_its_statement(error):
                raise
            refusal = error
        if savepoint:
            connection.savepoint_commit(savepoint)
    if refusal is not None:
        raise Refused(connection.alias, refusal) from refusal


def _ends_only_its_statement(error: DatabaseError) -> bool:
    if _sqlite.is_busy(error) or is_read_only(error):
        return True
    return isinstance(error, ProgrammingError) or _code(error) in ("SQLITE_ERROR", _NO_RIGHT)


def _code(error: BaseException) -> object:
    """SQLite's name for the error, MySQL's number, or PostgreSQL's state."""
    if error.args and isinstance(error.args[0], int):
        return error.args[0]
    state = getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)
    return state or "_".join(_sqlite.error_name(error).split("_")[:2])


def is_read_only(error: BaseException) -> bool:
    return _code(error) in ("SQLITE_READONLY", "25006", 1290, 1792, 1836)


def is_missing(error: BaseException) -> bool:
    return _code(error) in ("42P01", 1146) or f"no such table: {TABLE}" in str(error)


def _select(connection: Any, columns: str, column: str, among: list[str], *more: Any) -> list[Any]:
    """`more` is a further condition and its value."""
    conditions = [f"{column} IN ({', '.join(['%s'] * len(among))})", *more[:1]]
    with connection.cursor() as cursor:
        sql = f"SELECT {columns} FROM {TABLE} WHERE {' AND '.join(conditions)}"
        cursor.execute(sql, [*among, *more[1:]])
        return list(cursor.fetchall())


def _owners(connection: Any, stores: Collection[str]) -> list[str]:
    # With the alias, since a replica shows the rows of its primary, and late.
    return [digest(store, connection.alias) for store in stores]


def rows(connection: Any, stores: Collection[str], through: int = LATEST) -> dict[str, int]:
    """The id of each that is committed, and its `WaitsFor`."""
    with connection.cursor() as cursor:
        if getattr(connection, "isolation_level", None) == "read uncommitted":  # only on MySQL
            cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # for one statement
    owners = _owners(connection, stores)
    return dict(_select(connection, "id, waits_for", "owner", owners, "written_at <= %s", through))


def entries(connection: Any, row_ids: list[str]) -> list[Entry]:
    return [_read_entry(*row) for row in _select(connection, "id, job", "id", row_ids)]


def find(connection: Any, stores: Collection[str], key: str) -> Entry | None:
    owners = _owners(connection, stores)
    found = _select(connection, "id, job", "owner", owners, "job_key = %s", digest(key))
    return _read_entry(*max(found)) if found else None


def delete(connection: Any, row_ids: list[str]) -> None:
    # One by one, or MySQL may scan the table and wait for others' uncommitted rows.
    with _sqlite.alone(connection), connection.cursor() as cursor:
        for row_id in row_ids:
            cursor.execute(f"DELETE FROM {TABLE} WHERE id = %s", [row_id])
