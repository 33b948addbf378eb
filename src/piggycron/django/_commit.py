"""Tie a job to Django's open transactions, so that it is stored if and only if they all commit."""

from __future__ import annotations

from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from asgiref.sync import AsyncToSync
from django.db import Error, connections

from .._model import values
from .._model.requests import JobRequest, RequestChecker
from .._model.rows import new_id
from .._store import StoreError
from .._system import threads
from .._task import Task
from . import _outbox_table as table
from . import _sqlite
from ._losses import report, report_loss
from ._moving import has_waited_out
from ._outbox import home_database
from ._outbox_table import Entry, Refused, WaitsFor
from ._watch import Watch, watch_of
from .apps import site_config

_CALLER_PATIENCE = 5.0
_jobs: WeakValueDictionary[str | None, _Job] = WeakValueDictionary()


def schedule_on_commit(task: Task[..., Any], **arguments: Any) -> str:
    """`task.schedule(**arguments)` once the open transactions have committed. Gives the key.

    Wrong arguments raise at once. With no transaction open, so does a store that is down.
    """
    # Under `async_to_sync`, as in an async receiver, the transactions are the waiting thread's.
    if threads.running_loop() and (caller := getattr(AsyncToSync.executors, "current", None)):
        return _schedule_through(caller, task, arguments)
    return _schedule(task, arguments)


def _schedule_through(caller: Any, task: Task[..., Any], arguments: dict[str, Any]) -> str:
    request = _check(task, arguments)
    try:
        future = caller.submit(copy_context().run, _schedule, task, _fixed(arguments, request))
    except RuntimeError:  # it has stopped waiting
        return _schedule(task, arguments)
    if futures.wait([future], _CALLER_PATIENCE).done:
        return str(future.result())

    def report_failure(future: futures.Future[str]) -> None:
        if error := future.exception():
            report_loss(site_config().scheduler.dispatcher.site, task.name, [request], error)

    # It is busy with work that may need this loop, and takes the job afterwards.
    future.add_done_callback(report_failure)
    return str(request.key)


def _schedule(task: Task[..., Any], arguments: dict[str, Any]) -> str:
    watches = [watch_of(each) for each in _connections_in_use() if _is_in_transaction(each)]
    if not (awaited := list(filter(_has_a_say, watches))):
        return task.schedule(**arguments)
    job = _Job(task, arguments)
    if not any(watch.is_closed() for watch in awaited):  # that is a rollback already
        job.join(awaited, watches)
    return str(job.entry.request.key)


def _check(task: Task[..., Any], arguments: dict[str, Any]) -> JobRequest:
    scheduler = site_config().scheduler
    checker = RequestChecker(scheduler.dispatcher.site.spec(task.name), scheduler.timezone)
    request = checker.check_one(arguments)
    return request._replace(key=request.key or new_id())


def _fixed(arguments: dict[str, Any], request: JobRequest) -> dict[str, Any]:
    """For a later call, since the caller may go on to change what it passed."""
    return {**arguments, "key": request.key, "kwargs": values.decode(request.kwargs)}


def _connections_in_use() -> list[Any]:
    """Without autocommit a transaction is open before its first query."""
    never = [alias for alias, given in connections.settings.items() if not given["AUTOCOMMIT"]]
    used = connections.all(initialized_only=True)
    return list(dict.fromkeys([*used, *(connections[alias] for alias in never)]))


def _blocks_of_testcase(connection: Any) -> list[bool]:
    return [getattr(block, "_from_testcase", False) for block in connection.atomic_blocks]


def _is_in_transaction(connection: Any) -> bool:
    if connection.in_atomic_block:
        # The one that a TestCase wraps each test in never commits, and is not the site's own.
        return not all(_blocks_of_testcase(connection))
    usually = connection.settings_dict["AUTOCOMMIT"]
    return not (usually if connection.connection is None else connection.autocommit)


def _has_a_say(watch: Watch) -> bool:
    connection = watch.connection
    if connection.alias == home_database() or watch.has_written():
        return True
    # A second database that never autocommits may be one that this code only reads.
    if not (connection.in_atomic_block or connection.settings_dict["AUTOCOMMIT"]):
        return False
    if _is_under_test([watch]) or not watch.is_usable():
        return True
    return not table.is_replica(connection)


def _is_under_test(watches: list[Watch]) -> bool:
    """A test has no kill to fear, and may count its queries."""
    in_testcase = any(any(_blocks_of_testcase(watch.connection)) for watch in watches)
    return in_testcase or site_config().scheduler.dispatcher.site.is_under_test


def _has_ended_in_testcase(connection: Any) -> bool:
    return any(_blocks_of_testcase(connection)) and not _is_in_transaction(connection)


def waiting_job(key: str) -> Entry | None:
    """A job that waits for a transaction of this process, or for its turn after the commit."""
    job = _jobs.get(key)
    return job.entry if job and job.awaited else None


class _Job:
    """It has at most one row, which is written just before a commit.

    The last database that has written and has the table holds it, since then nothing is left to
    wait for. Failing that an earlier one does, and the row says what it waits for.
    """

    def __init__(self, task: Task[..., Any], arguments: dict[str, Any]) -> None:
        scheduler, self._outbox = site_config().scheduler, site_config().outbox
        self._task, self._site = task, scheduler.dispatcher.site
        self.entry = Entry(new_id(), task.name, _check(task, arguments))
        self.awaited: list[Watch] = []
        self._arguments = arguments
        self._has_outbox = scheduler.tasks.get(task.name) is task
        self._watches: list[Watch] = []
        self._latecomers: set[Watch] = set()
        self._holder: Watch | None = None
        self._wait = WaitsFor.NOTHING
        self._follows_writes = False
        self._refusal: Refused | None = None

    def join(self, awaited: list[Watch], watches: list[Watch]) -> None:
        self._has_outbox &= not _is_under_test(awaited)
        self._watches = watches
        _jobs[self.entry.request.key] = self
        for watch in awaited:
            if not watch.connection.in_atomic_block:
                watch.connection.cursor().close()  # reconnecting later would look like a rollback
            self.awaited.append(watch)
            watch.add(self)
        for watch in watches:
            watch.onlookers[self] = None
        if len(watches) == 1 and not watches[0].is_in_block:
            self.before_commit(watches[0])  # the driver may be told to commit behind Django's back

    def before_write(self, watch: Watch) -> None:
        if watch not in self.awaited:
            if not any(self in other.onlookers for other in self.awaited):  # they have committed
                return
            self._latecomers.add(watch)
            self.awaited.append(watch)
            watch.add(self)
        if self._holder not in (None, watch):
            self._change_row(_wait_for([w for w in self.awaited if w is not self._holder]))

    def before_commit(self, watch: Watch) -> None:
        if watch not in self.awaited or self._holder or not self._has_outbox:
            return
        others = [other for other in self.awaited if other is not watch]
        if others and watch.has_written():
            self._follows_writes = True
        if (wait := _wait_for(others)) is None or not watch.is_usable():
            return
        # If no transaction has written, a kill at their end is no worse than one before it.
        is_needed = self._follows_writes or wait == WaitsFor.WRITER
        if not is_needed and _sqlite.is_only_reading(watch.connection):
            return
        try:
            self._write_row(watch, wait)
        except Refused as refusal:
            self._refusal, home = refusal, connections[home_database()]
            if not (others or _is_in_transaction(home)):
                with suppress(Exception):  # it may be down, or not even configured
                    wait = WaitsFor.WRITER if watch.has_written() else WaitsFor.READER
                    self._write_row(watch_of(home), wait)

    def _write_row(self, watch: Watch, wait: WaitsFor) -> None:
        if wait == WaitsFor.READER and has_waited_out(self.entry.id):
            wait = WaitsFor.WRITER  # or a sweep would store it at once
        self._outbox.add(watch.connection, self.entry, wait)
        self._holder, self._wait = watch, wait
        if self.awaited[0].is_in_block:
            self._outbox.held[self.entry.id] = get_ident()

    def after_commit(self, watch: Watch) -> None:
        if watch not in self.awaited:
            return
        self.awaited.remove(watch)
        # A test captures the callbacks of only one database.
        if not all(_has_ended_in_testcase(other.connection) for other in self.awaited):
            return
        self._leave()
        if self._holder is None:
            self._store_without_row(watch.connection)
            return
        connection = self._holder.connection
        self._change_row(WaitsFor.NOTHING)
        if connection.autocommit:  # or else the sweep at the end of the work does
            self._outbox.move(connection, self.entry)

    def after_rollback(self, watch: Watch) -> None:
        if watch in self._latecomers and self in watch.onlookers:
            self.after_commit(watch)  # only a savepoint, with the write that gave it a say
        elif watch in self.awaited:
            self._leave()
            if self._holder not in (None, watch):
                may_be_stored = self._may_be_stored()
                self._change_row(None)
                if may_be_stored or (self._holder and self._wait != WaitsFor.WRITER):
                    alias = watch.connection.alias
                    what = f"its job may run, though the database {alias!r} has rolled back"
                    report(self._site, self.entry.task, [self.entry.request], what)

    def _may_be_stored(self) -> bool:
        return self._wait == WaitsFor.READER and has_waited_out(self.entry.id)

    def _leave(self) -> None:
        self.awaited = []
        self._outbox.held.pop(self.entry.id, None)
        for watch in self._watches:
            watch.onlookers.pop(self, None)

    def _change_row(self, wait: WaitsFor | None) -> None:
        """With None, take it back."""
        assert self._holder is not None
        if self.awaited and self._may_be_stored():
            return
        if self._holder.may_lock_sqlite():  # another connection would wait for this very thread
            self._holder.postponed[self] = partial(self._change_row, wait)
        elif wait != self._wait and self._outbox.change(self._holder.connection, self.entry, wait):
            if wait is None:
                self._holder = None
            else:
                self._wait = wait

    def _store_without_row(self, connection: Any) -> None:
        if self._outbox.would_wait(self.entry) and self._write_late_row(connection):
            return
        request = self.entry.request
        try:
            if self._has_outbox:
                self._outbox.store(self.entry, self._refusal)
            else:
                self._task.schedule(**_fixed(self._arguments, request))
        except StoreError as error:
            if not self._write_late_row(connection):
                report_loss(self._site, self.entry.task, [request], error)

    def _write_late_row(self, connection: Any) -> bool:
        if self._has_outbox:
            with suppress(Refused, Error), table.outside_transaction(connection) as free:
                self._outbox.add(free, self.entry, WaitsFor.NOTHING)
                return True
        return False


def _wait_for(watches: list[Watch]) -> WaitsFor | None:
    """What a row in another database would wait for. None if one of these is a better place."""
    writers = [watch for watch in watches if watch.has_written()]
    if any(watch.is_usable() and not table.obstacle(watch.connection) for watch in writers):
        return None
    return WaitsFor.WRITER if writers else WaitsFor.READER if watches else WaitsFor.NOTHING
