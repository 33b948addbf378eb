"""Follow a connection's transactions.

`on_commit` is not enough: it tells of no rollback and no commit by hand, is skipped if an earlier
callback raises, and comes too late to add a row.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from django.db import Error, connections

from ._outbox_table import TABLE

_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_VERB = re.compile(rf"(?:[\s(]|{_COMMENT.pattern})*+(\w*)", re.DOTALL)
_CHANGE = re.compile(r"\b(?:INSERT\s+INTO|DELETE\s+FROM|UPDATE\s+\S+\s+SET)\b", re.IGNORECASE)
_WRITES = ("INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "CALL", "LOAD")
_DEFINITIONS = ("CREATE", "ALTER", "DROP", "TRUNCATE")
_SAVES = ("SAVEPOINT", "SAVE")  # SQL Server has the second, and no TO in its ROLLBACK
_ENDS_OF_A_WHOLE_ROLLBACK = ("rollback", "work", "transaction", "chain", "release")
_IN_TRANSACTION, _IN_ERROR = 2, 3  # libpq's


class Waiter(Protocol):
    def before_write(self, watch: Watch) -> None: ...
    def before_commit(self, watch: Watch) -> None: ...
    def after_commit(self, watch: Watch) -> None: ...
    def after_rollback(self, watch: Watch) -> None: ...


class _Savepoint(NamedTuple):
    name: str
    waiters: int
    has_written: bool


def watch_early(connection: Any, **signal: object) -> None:
    """With several databases, what each has written before a job matters."""
    if len(connections.settings) > 1:
        watch_of(connection)


def watch_of(connection: Any) -> Watch:
    return getattr(connection, "piggycron_watch", None) or Watch(connection)


class Watch:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.waiters: list[Waiter] = []
        """They hear how the open transaction ends."""
        self.onlookers: dict[Waiter, None] = {}
        """They hear of its first write. Only its end drops them, and no savepoint does."""
        self.postponed: dict[Waiter, Callable[[], None]] = {}
        """What each does once the transaction has ended, in whichever way."""
        self._savepoints: list[_Savepoint] = []
        self._has_written = self._has_undone_writes = self.is_in_block = False
        self._committed: list[Waiter] = []
        connection.piggycron_watch = self
        connection.commit = partial(self._commit, connection.commit)
        connection.rollback = partial(self._roll_back, connection.rollback)
        connection.close = partial(self._close, connection.close)
        connection.set_autocommit = partial(self._set_autocommit, connection.set_autocommit)
        connection.execute_wrappers.insert(0, self._execute)  # Django pops the site's off the end

    def add(self, waiter: Waiter) -> None:
        self.waiters.append(waiter)
        self.is_in_block = self.connection.in_atomic_block and self.connection.commit_on_exit
        if self.is_in_block:  # in its turn among the site's callbacks, and where a test looks
            self.connection.on_commit(partial(waiter.after_commit, self))

    def has_written(self) -> bool:
        is_known = self._has_written or self._has_undone_writes  # PostgreSQL would count those
        if not is_known and self.is_usable() and self._status() == _IN_TRANSACTION:
            with self.connection.cursor() as cursor:  # a function may have written
                cursor.execute("SELECT txid_current_if_assigned()")
                return cursor.fetchone()[0] is not None
        return self._has_written

    def is_usable(self) -> bool:
        return not (self.connection.needs_rollback or self._status() == _IN_ERROR)

    def is_closed(self) -> bool:
        return bool(self.connection.in_atomic_block and self.connection.closed_in_transaction)

    def may_lock_sqlite(self) -> bool:
        raw = self.connection.vendor == "sqlite" and self.connection.connection
        return bool(raw and not self.is_closed() and raw.in_transaction)

    def _status(self) -> int | None:
        raw = self.connection.vendor == "postgresql" and self.connection.connection
        return int(raw.info.transaction_status) if raw else None

    def _commit(self, commit: Callable[[], Any]) -> Any:
        if self.connection.in_atomic_block:  # which Django refuses
            return commit()
        if self._status() == _IN_ERROR:  # PostgreSQL silently rolls back
            return self._roll_back(commit)
        try:
            for waiter in self.waiters:
                waiter.before_commit(self)
        except BaseException:
            if self.is_in_block:  # Django rolls back only after a DatabaseError
                with suppress(Error):
                    self.connection.rollback()
            raise
        try:
            result = commit()
        except Exception:
            if not self.may_lock_sqlite():  # where a failed commit can be tried again
                self._undo()
            raise
        self._committed += self._end()
        if not self.is_in_block:
            self._announce(lambda: None)
        return result

    def _set_autocommit(self, switch: Any, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        if autocommit and not (self.connection.in_atomic_block or self._status()):
            if self.waiters:  # SQLite and MySQL commit at this
                self.connection.commit()
            self._end()
        self._announce(partial(switch, autocommit, *args, **kwargs))

    def _announce(self, run_callbacks: Callable[[], None]) -> None:
        """A block's commit is told once autocommit is back, whatever the site's callbacks do."""
        committed, self._committed = self._committed, []
        try:
            run_callbacks()
        finally:
            for waiter in committed:
                waiter.after_commit(self)

    def _roll_back(self, roll_back: Callable[[], Any]) -> Any:
        result = roll_back()
        self._undo()
        return result

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            if self.connection.connection is None or self.is_closed():
                self._undo()

    def _undo(self) -> None:
        for waiter in self._end():
            waiter.after_rollback(self)

    def _end(self) -> list[Waiter]:
        waiters, self.waiters, self.onlookers = self.waiters, [], {}
        self._savepoints, self._has_written, self._has_undone_writes = [], False, False
        while self.postponed:
            self.postponed.popitem()[1]()
        return waiters

    def _execute(self, execute: Callable[..., Any], sql: Any, *details: Any) -> Any:
        if self.connection.autocommit or not isinstance(sql, str):
            return execute(sql, *details)
        verb = _VERB.match(sql)[1].upper()  # type: ignore[index]
        run = partial(execute, sql, *details)
        if verb == "COMMIT":
            return self._commit(run)
        if verb == "ROLLBACK" and _last_word(sql) in _ENDS_OF_A_WHOLE_ROLLBACK:
            return self._roll_back(run)
        if not self._has_written and self._is_write(verb, sql):
            self._has_written = True
            for onlooker in list(self.onlookers):
                onlooker.before_write(self)
        result = run()
        if verb in (*_SAVES, "RELEASE", "ROLLBACK"):
            self._follow_savepoint(verb, _last_word(sql))
        return result

    def _is_write(self, verb: str, sql: str) -> bool:
        if verb in _DEFINITIONS:
            return bool(self.connection.features.can_rollback_ddl)
        if verb == "WITH":
            return bool(_CHANGE.search(sql))
        return verb in _WRITES and TABLE not in sql

    def _follow_savepoint(self, verb: str, name: str) -> None:
        stack = self._savepoints
        if verb in _SAVES:
            stack.append(_Savepoint(name, len(self.waiters), self._has_written))
            return
        while stack and stack[-1].name != name:
            stack.pop()
        savepoint = stack.pop() if stack else _Savepoint(name, 0, False)  # older than the watch
        if verb == "ROLLBACK":
            stack.append(savepoint)
            self._has_undone_writes |= self._has_written
            self._has_written = savepoint.has_written
            while len(self.waiters) > savepoint.waiters:
                self.waiters.pop().after_rollback(self)


def _last_word(sql: str) -> str:
    return _COMMENT.sub(" ", sql).replace(";", " ").split()[-1].strip('"`').lower()
