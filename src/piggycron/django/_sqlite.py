"""Keeps the outbox from causing "database is locked" on a site that runs on SQLite.

A transaction there that has read, and then writes, fails at once if another is writing. So the
outbox must not make a writer of a transaction that is none, nor write beside one that has read.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any


def is_only_reading(connection: Any) -> bool:
    """Python cannot ask that, but SQLite refuses a backup from a connection that is writing."""
    if connection.vendor != "sqlite":
        return False
    statuses: list[int] = []

    def give_up(status: int, *pages: int) -> None:
        statuses.append(status)
        raise InterruptedError

    with closing(sqlite3.connect(":memory:")) as nowhere, suppress(InterruptedError):
        connection.connection.backup(nowhere, pages=1, progress=give_up)
    return statuses[0] not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def is_read_only(connection: Any) -> bool:
    """Trying to write would take a lock."""
    [is_query_only] = connection.connection.execute("PRAGMA query_only").fetchone()
    name = str(connection.settings_dict["NAME"])
    if is_query_only or re.search("[?&](mode=ro|immutable=1)", name):
        return True
    [(_, _, file), *_] = connection.connection.execute("PRAGMA database_list")
    return bool(file) and not os.access(file, os.W_OK)


def error_name(error: BaseException) -> str:
    return getattr(error.__cause__, "sqlite_errorname", "")


def is_busy(error: BaseException) -> bool:
    return error_name(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


@contextmanager
def patience(connection: Any, seconds: float) -> Iterator[None]:
    if connection.vendor != "sqlite":
        yield
        return
    connection.ensure_connection()
    [usual] = connection.connection.execute("PRAGMA busy_timeout").fetchone()
    connection.connection.execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
    try:
        yield
    finally:
        connection.connection.execute(f"PRAGMA busy_timeout = {usual}")


@contextmanager
def alone(connection: Any) -> Iterator[None]:
    """A transaction that begins only while no other is open. Those that come later wait for it."""
    if connection.vendor != "sqlite":
        yield
        return
    with patience(connection, 0), connection.wrap_database_errors:
        connection.connection.execute("BEGIN EXCLUSIVE")
        with connection.connection:
            yield
