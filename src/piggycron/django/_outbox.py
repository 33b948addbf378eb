"""Jobs that are written in the site's own transaction, and when they are moved to the store."""

from __future__ import annotations

import atexit
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import get_ident
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, Error, connections, router
from django.db.models.signals import post_migrate, pre_migrate

from .._dispatch.dispatcher import Dispatcher
from .._model.rows import new_id
from .._store import StoreError, Tables
from .._system import threads
from . import _moving, _sqlite
from . import _outbox_table as table
from ._losses import note_doubt
from ._moving import Note
from ._outbox_table import Entry, Refused, WaitsFor

T = TypeVar("T")

_SWEEP_EVERY = 50.0
"""Less than the time between two looks at a database server, so that each of those sweeps."""
_UNNOTED_SWEEP_EVERY = 3600.0
_NOTE_PATIENCE = 0.5
_NOTE_RETRY = 5.0


def home_database() -> str:
    """Where the site's routers would put a job."""
    try:
        return router.db_for_write(apps.get_model("piggycron", "OutboxRow"))
    except Exception:  # one may need a request's tenant, or forbid writes in a GET
        return DEFAULT_DB_ALIAS


class Outbox:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._site = dispatcher, dispatcher.site
        self._secrets: dict[str, list[str]] = {}
        """Of the store at each place, after those of any that it has replaced."""
        self._noted: set[tuple[str, str]] = set()
        self._unmoved: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
        """The jobs that each connection has written, and that nobody here has moved."""
        self.held: dict[str, int] = {}
        """The thread of each job whose turn among the `on_commit` callbacks is still to come."""
        self._to_note: set[str] = set()
        self._failed_at = ""
        """An id from when the store last failed to take a job."""
        self._next_note = self._next_unnoted_sweep = -math.inf
        self._has_exit_hook = self._is_migrating = False
        for signal in (pre_migrate, post_migrate):
            signal.connect(self._follow_migration)

    def _follow_migration(self, signal: object, **details: object) -> None:
        """A data migration may enqueue before the table has had its turn."""
        self._is_migrating = signal is pre_migrate

    # Writing

    def add(self, connection: Any, entry: Entry, wait: WaitsFor) -> None:
        """Write the job in the connection's transaction. Raises Refused."""
        table.insert(connection, self._store_name(connection.alias), entry, wait)
        self._unmoved.setdefault(connection, set()).add(entry.id)
        if not (self._has_exit_hook or self._site.is_under_test):
            self._has_exit_hook = True
            atexit.register(self._at_exit)

    def change(self, connection: Any, entry: Entry, wait: WaitsFor | None) -> bool:
        """Alter a committed row. Gives whether that worked."""
        with self._leaving_jobs(connection.alias), table.outside_transaction(connection) as free:
            table.change(free, entry, wait)
            return True
        return False

    def _store_name(self, alias: str) -> str:
        """Rows name their store, so that a copy of the database takes no job to another site."""
        place = str(self._site.store)
        if (place, alias) not in self._noted and time.monotonic() >= self._next_note:
            self._note({alias}, sweep_soon=False)
        return self._secrets.get(place, [place])[-1]  # its place, while it has only been down

    def _store_names(self, db: Tables) -> list[str]:
        place = str(self._site.store)
        earlier = [secret for secret in self._secrets.get(place, ()) if secret != db.site.secret]
        if self._site.store.connection.exists:
            self._secrets[place] = [*earlier, db.site.secret]
        return [place, *earlier, db.site.secret]

    def _note(self, aliases: set[str], *, sweep_soon: bool) -> bool:
        """Tell the store that these databases may have rows."""
        try:
            with self._site.store.write(patience=_NOTE_PATIENCE) as db:
                note = Note.read(db)
                receipts = {alias: note.receipts.get(alias, []) for alias in aliases}
                Note(0 if sweep_soon else note.swept_at, note.receipts | receipts).save(db)
                self._store_names(db)
        except StoreError:
            self._to_note |= aliases
            self._next_note = time.monotonic() + _NOTE_RETRY
            return False
        self._noted |= {(str(self._site.store), alias) for alias in aliases}
        return True

    # Moving

    def move(self, connection: Any, entry: Entry) -> None:
        """For a job whose transaction has just committed. If this fails, a sweep takes it."""
        if self.would_wait(entry):
            return
        with self._leaving_jobs(connection.alias), self._noting_failure():
            due_in = _moving.move(self._site, [connection], self._store_names, entry)
            (unmoved := self._unmoved.get(connection, set())).discard(entry.id)
            if not unmoved:
                self._unmoved.pop(connection, None)
            self._dispatcher.job_is_due_in(due_in)

    def store(self, entry: Entry, refusal: Refused | None) -> None:
        """For a job that has no row. The site's owner hears if that is for want of the table."""
        mistake = refusal if refusal and refusal.is_mistake and not self._is_migrating else None
        if mistake:
            message = f"{mistake}\n{mistake.error}"
            self._dispatcher.complaints.complain(f"outbox table {mistake.alias}", message)
        with self._noting_failure(), self._site.store.write() as db:
            due_in = _moving.store(db, self._site, entry)
            if mistake:
                note_doubt(db, self._site, entry.task, None, str(mistake))
        self._dispatcher.job_is_due_in(0.0 if mistake else due_in)

    def end_of_work(self, **signal: object) -> None:
        """After a request or a run. Django does not announce every commit, so ask for a sweep."""
        if self._unmoved:
            for connection in connections.all(initialized_only=True):
                if self._unmoved.pop(connection, None):
                    self._to_note.add(connection.alias)
        if self._to_note and time.monotonic() >= self._next_note:
            aliases, self._to_note = self._to_note, set()
            if self._note(aliases, sweep_soon=True):
                self._dispatcher.gate.wake()

    def _at_exit(self) -> None:
        if aliases := self._to_note | {connection.alias for connection in list(self._unmoved)}:
            self._note(aliases, sweep_soon=True)

    def is_due(self, db: Tables) -> bool:
        return _is_stale(Note.read(db), db.now)

    def sweep(self, *, is_due: bool) -> bool:
        # A store that was down for a site's first job has no note of it, so look now and then.
        is_time = time.monotonic() >= self._next_unnoted_sweep and not self._site.is_under_test
        if not (is_due or is_time):
            return False
        with self._site.store.read(background=True) as db:
            note, stores = Note.read(db), self._store_names(db)
        if _is_stale(note, db.now):  # first, so that what is committed meanwhile asks again
            self._site.store.update(lambda db: Note.read(db)._replace(swept_at=db.now).save(db))
        if is_time:
            self._next_unnoted_sweep = time.monotonic() + _UNNOTED_SWEEP_EVERY
        # Or an earlier callback's `cancel` would take the job that is meant to follow it.
        held = {job for job, thread in self.held.copy().items() if thread == get_ident()}
        return _off_loop(partial(self._move_all, note, stores, held, with_home=is_time))

    def _move_all(self, note: Note, stores: list[str], held: set[str], *, with_home: bool) -> bool:
        with ExitStack() as stack:
            sources = []
            for alias in _databases(note, with_home=with_home):
                with self._leaving_jobs(alias) if alias in note.receipts else suppress(Exception):
                    connection = stack.enter_context(table.own_connection(alias))
                    if table.rows(connection, stores):
                        sources.append(connection)
            if sources:
                with self._leaving_jobs(sources[0].alias):
                    _moving.move(self._site, sources, self._store_names, but=held)
        return bool(sources)

    def find(self, key: str) -> Entry | None:
        """A job that is committed, and may not be stored yet."""
        with self._site.store.read() as db:
            note, stores = Note.read(db), self._store_names(db)
        return _off_loop(partial(self._find, note, stores, key))

    def _find(self, note: Note, stores: list[str], key: str) -> Entry | None:
        for alias in _databases(note, with_home=not self._site.is_under_test):
            with (
                suppress(Error if alias in note.receipts else Exception),
                table.own_connection(alias) as connection,
            ):
                if entry := table.find(connection, stores, key):
                    return entry
        return None

    # Trouble

    def would_wait(self, entry: Entry) -> bool:
        """A commit's jobs wait only once for a store that does not answer, and not once each."""
        return entry.id < self._failed_at

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            self._failed_at = new_id()
            raise

    @contextmanager
    def _leaving_jobs(self, alias: str) -> Iterator[None]:
        try:
            yield
        except (StoreError, Error) as error:
            if not (_sqlite.is_busy(error) or table.is_missing(error)):
                message = f"any jobs in {table.TABLE} of the database {alias!r} must wait: {error}"
                self._dispatcher.complaints.complain(f"outbox {alias}", message)


def _off_loop(work: Callable[[], T]) -> T:
    """Django allows no query in a loop's thread, where piggycron's own calls are allowed."""
    if not threads.running_loop():
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _is_stale(note: Note, now: float) -> bool:
    return bool(note.receipts) and not 0 <= now - note.swept_at < _SWEEP_EVERY


def _databases(note: Note, *, with_home: bool) -> list[str]:
    aliases = {*note.receipts, *([home_database()] if with_home else [])}
    return [alias for alias in connections if alias in aliases]
