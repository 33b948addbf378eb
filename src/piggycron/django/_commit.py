"""Tie a job to Django's open transactions, so that it is stored if and only if they all commit."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import connections

from .._model import values
from .._model.requests import RequestChecker
from .._model.rows import new_id
from .._store import StoreError
from .._task import Task
from . import _sqlite
from ._losses import excuse_loss
from ._outbox import home_database
from ._outbox_table import Entry, Refused
from .apps import site_config


def schedule_on_commit(task: Task[..., Any], **arguments: Any) -> str:
    """`task.schedule(**arguments)` once the open transactions have committed. Gives the key.

    Wrong arguments raise at once. With no transaction open, so does a store that is down.
    """
    announced = [c for c in connections.all(initialized_only=True) if _announces_commit(c)]
    manual = [c for c in _connections_in_use() if _is_committed_by_hand(c)]
    if not (announced or manual):
        return task.schedule(**arguments)
    job = _Job(task, arguments)
    job.join(announced, manual)
    return str(job.entry.request.key)


def _is_in_testcase(connection: Any) -> bool:
    return any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def _announces_commit(connection: Any) -> bool:
    """Whether it is in a transaction that has `on_commit` callbacks."""
    if not (connection.settings_dict["AUTOCOMMIT"] or connection.commit_on_exit):
        return False
    # The one that a TestCase wraps each test in never commits, and is not the site's own.
    return any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def _connections_in_use() -> list[Any]:
    """Without autocommit a transaction is open before its first query."""
    never = [alias for alias, given in connections.settings.items() if not given["AUTOCOMMIT"]]
    used = connections.all(initialized_only=True)
    return list(dict.fromkeys([*used, *(connections[alias] for alias in never)]))


def _is_committed_by_hand(connection: Any) -> bool:
    if connection.in_atomic_block:
        return not (connection.commit_on_exit or _is_in_testcase(connection))
    usually = connection.settings_dict["AUTOCOMMIT"]
    if usually if connection.connection is None else connection.autocommit:
        return False
    # A second database that never autocommits may be one that this code only reads.
    return bool(usually) or connection.alias == home_database()


def uncommitted_job(key: str) -> Entry | None:
    """A job that waits for one of this thread's `atomic` blocks."""
    for connection in connections.all(initialized_only=True):
        for callback in _callbacks(connection):
            if callback.job.entry.request.key == key:
                return callback.job.entry
    return None


class _Job:
    """Of the transactions that announce their commit, only the last to end needs its row."""

    def __init__(self, task: Task[..., Any], arguments: dict[str, Any]) -> None:
        scheduler, self._outbox = site_config().scheduler, site_config().outbox
        self._task, self._site = task, scheduler.dispatcher.site
        checker = RequestChecker(self._site.spec(task.name), scheduler.timezone)
        request = checker.check_one(arguments)
        self.entry = Entry(new_id(), task.name, request._replace(key=request.key or new_id()))
        self._arguments = arguments
        self._has_outbox = scheduler.tasks.get(task.name) is task
        self._awaited: list[_AfterCommit] = []
        self._parts, self._has_row = 1, False
        self.is_rolled_back = False

    def join(self, announced: list[Any], manual: list[Any]) -> None:
        # A test has no kill to fear, and may count its queries.
        is_tested = self._site.is_under_test or any(map(_is_in_testcase, announced))
        self._has_outbox &= bool(manual) or not is_tested
        if manual and self._join_by_hand(manual, [c for c in announced if c not in manual]):
            return
        self._has_outbox &= not manual
        self._await(announced)
        if not announced:
            self._schedule()

    def _join_by_hand(self, manual: list[Any], others: list[Any]) -> bool:
        """Nothing tells of these commits, so each gets a row, and a sweep counts them."""
        self._parts = len(manual) + bool(others)
        if not (self._has_outbox and all(self._add(each, may_be_busy=False) for each in manual)):
            return False
        self._await(others)
        if self._parts == 1 and _announces_commit(manual[0]):  # if autocommit is turned on again
            manual[0].on_commit(partial(self._outbox.move, manual[0], self.entry))
        return True

    def _await(self, announced: list[Any]) -> None:
        self._awaited = [_AfterCommit(self, connection) for connection in announced]
        self._prepare_last()

    def _prepare_last(self) -> None:
        if len(self._awaited) != 1 or not self._has_outbox or not self._awaited[0].is_standing():
            return
        [last] = self._awaited
        # If the transaction never writes, a kill at its end is no worse than one before it.
        if self._parts == 1 and _is_only_reading(last.connection) and not last.follows_others():
            last.write_later()
        else:
            self.write_row(last.connection)

    def write_row(self, connection: Any) -> None:
        self._has_row = self._add(connection)

    def _add(self, connection: Any, *, may_be_busy: bool = True) -> bool:
        if connection.needs_rollback:
            return False
        try:
            self._outbox.add(connection, self.entry, self._parts)
        except Refused as refusal:
            if _sqlite.is_busy(error := refusal.args[0]) and not may_be_busy:
                raise error from None
            return False
        return True

    def note_commit(self, callback: _AfterCommit) -> None:
        if self.is_rolled_back or callback not in self._awaited:  # a test may call it twice
            return
        self._awaited.remove(callback)
        if self._awaited:
            self._prepare_last()
        elif not self._has_outbox:
            self._schedule()
        elif not self._has_row:
            self._store_without_row(callback.connection)
        elif self._parts == 1:
            self._outbox.move(callback.connection, self.entry)

    def _schedule(self) -> None:
        request = self.entry.request  # the caller may have gone on to change what it passed
        given = {"key": request.key, "kwargs": values.decode(request.kwargs)}
        self._task.schedule(**{**self._arguments, **given})

    def _store_without_row(self, connection: Any) -> None:
        try:
            self._outbox.store(self.entry)
        except StoreError as error:
            self._parts = 1
            with suppress(Exception):
                self.write_row(connection)
            if not self._has_row:
                excuse_loss(self._site, self.entry.task, [self.entry.request], error)


class _AfterCommit:
    def __init__(self, job: _Job, connection: Any) -> None:
        self.job, self.connection = job, connection
        self.is_unwritten = False
        connection.on_commit(self)
        self._callbacks = connection.run_on_commit

    def __call__(self) -> None:
        self.job.note_commit(self)

    def is_standing(self) -> bool:
        """Whether no rollback has dropped it. At each, Django makes a new list."""
        connection = self.connection
        return connection.run_on_commit is self._callbacks or self in _callbacks(connection)

    def follows_others(self) -> bool:
        """If one of the site's own callbacks raises, Django drops those after it."""
        return any(not isinstance(item[1], _AfterCommit) for item in self.connection.run_on_commit)

    def write_later(self) -> None:
        self.is_unwritten = True
        if _write_rows_first not in self.connection.execute_wrappers:
            # Django takes the site's own wrappers off the end.
            self.connection.execute_wrappers.insert(0, _write_rows_first)


def _callbacks(connection: Any) -> list[_AfterCommit]:
    return [item[1] for item in connection.run_on_commit if isinstance(item[1], _AfterCommit)]


def _is_only_reading(connection: Any) -> bool:
    return not connection.needs_rollback and _sqlite.is_only_reading(connection)


def _write_rows_first(execute: Callable[..., Any], sql: str, *details: Any) -> Any:
    """Once a transaction on SQLite is about to write, the jobs that it has so far get rows."""
    verb, connection = sql.lstrip(" \t\r\n(")[:9].upper(), details[-1]["connection"]
    if not verb.startswith(("SELECT", "PRAGMA", "EXPLAIN", "RELEASE")):
        connection.execute_wrappers.remove(_write_rows_first)
        for callback in _callbacks(connection):
            was_unwritten, callback.is_unwritten = callback.is_unwritten, False
            # Earlier jobs got rows at the savepoint, so a rollback to it takes all of these.
            if was_unwritten and verb.startswith("ROLLBACK"):
                callback.job.is_rolled_back = True
            elif was_unwritten:
                callback.job.write_row(connection)
    return execute(sql, *details)
