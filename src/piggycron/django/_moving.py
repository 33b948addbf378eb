"""Move committed jobs from the outbox into the store, exactly once.

The commit that stores a job also stores a receipt for its row, which is kept for as long as the
row is. Rows are read inside that write transaction, so no two workers can both find one new.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Collection, Set
from typing import Any, NamedTuple

from django.db import DatabaseError

from .._model.states import JobState
from .._store import Tables
from .._system.log import logger
from .._worker import orders
from .._worker.queue import TaskQueue
from .._worker.site import Site
from . import _outbox_table as table
from . import _sqlite
from ._losses import arguments_of, note_doubt
from ._outbox_table import LATEST, Entry, WaitsFor, entry_id, written_at

_MEMO = ("", "outbox")  # no task can have this name
_AT_ONCE = 100
_READ_PATIENCE = 0.5
"""Seconds for which a locked SQLite database may keep the store waiting."""
_LONGEST_WAIT = 600
"""Seconds after which the process of a row that still waits is taken for dead."""

StoreNames = Callable[[Tables], Collection[str]]


class Note(NamedTuple):
    """What the store knows of the outbox."""

    swept_at: float
    receipts: dict[str, list[str]]
    """For each database that may have rows, those whose jobs are stored."""

    @classmethod
    def read(cls, db: Tables) -> Note:
        return cls(*json.loads(db.memo(*_MEMO) or "[0, {}]"))

    def save(self, db: Tables) -> None:
        if self != self.read(db):
            db.save_memo(*_MEMO, json.dumps(self))


def move(
    site: Site,
    sources: list[Any],
    names_of: StoreNames,
    own: Entry | None = None,
    but: Set[str] = frozenset(),
) -> float:
    """Move every job, or the caller's `own` and older ones. Gives the seconds until one is due.

    `sources` are connections with no transaction open.
    """
    first, is_done, through = math.inf, False, written_at(own.id) if own else LATEST
    while not is_done:
        with site.store.write(background=own is None) as db:
            spent, entries, is_done = _take(db, sources, names_of(db), through, but)
            for entry, wait in entries:
                if wait == WaitsFor.WRITER:
                    _doubt(db, site, entry)
                    first = 0.0
                else:
                    is_own = own is not None and entry.id == own.id
                    first = min(first, store(db, site, entry, is_late=not is_own))
            if own and is_done and _was_cancelled_too_soon(db, own, entries):
                first = min(first, store(db, site, own, is_late=True))
    for connection, row_ids in spent.items():
        try:
            if row_ids:
                table.delete(connection, row_ids)
        except DatabaseError:
            continue  # their receipts stay, and the next move tries again
    return first


def _take(
    db: Tables, sources: list[Any], stores: Collection[str], through: int, but: Set[str]
) -> tuple[dict[Any, list[str]], list[tuple[Entry, int]], bool]:
    """The rows to delete, the jobs to store in this commit, and whether those are all."""
    note, rows = Note.read(db), {}
    new: dict[str, int] = {}
    for source in sources:
        with _sqlite.patience(source, _READ_PATIENCE):
            rows[source] = table.rows(source, stores, through)
        stored = set(note.receipts.get(source.alias, ()))
        new |= {entry_id(row): wait for row, wait in rows[source].items() if row not in stored}
    ready = sorted(j for j in new.keys() - but if new[j] == WaitsFor.NOTHING or has_waited_out(j))
    taken, spent = set(ready[:_AT_ONCE]), {}
    entries: dict[str, Entry] = {}
    for source, found in rows.items():
        if fresh := [row for row in found if entry_id(row) in taken]:
            with _sqlite.patience(source, _READ_PATIENCE):
                entries |= {entry.id: entry for entry in table.entries(source, fresh)}
        spent[source] = [row for row in found if entry_id(row) not in new] + fresh
        unread = [row for row in note.receipts.get(source.alias, ()) if written_at(row) > through]
        note.receipts[source.alias] = sorted(spent[source] + unread)
    note.save(db)
    return spent, [(entries[job], new[job]) for job in sorted(entries)], len(ready) <= _AT_ONCE


def _was_cancelled_too_soon(db: Tables, own: Entry, moved: list[tuple[Entry, int]]) -> bool:
    """Another worker has moved it, and then a `cancel` that was to come before it has found it."""
    if any(entry.id == own.id for entry, _ in moved):
        return False
    if own.request.rule:
        return not db.schedules_with_key(own.task, own.request.key)
    job = db.job(own.id)
    return job is not None and job.state == JobState.CANCELLED and job.begun_at is None


def _doubt(db: Tables, site: Site, entry: Entry) -> None:
    detail = (
        "its job was not stored, since a database that it waited for may not have committed. "
        "Check the data, and schedule the job again if it should run.\n"
    ) + arguments_of([entry.request])
    logger().error("task %r: %s", entry.task, detail)
    note_doubt(db, site, entry.task, entry.request.key, detail)


def has_waited_out(job: str) -> bool:
    return _age(job) > _LONGEST_WAIT


def _age(some_id: str) -> float:
    return max(0.0, time.time() - written_at(some_id) / 1e9)


def store(db: Tables, site: Site, entry: Entry, *, is_late: bool = False) -> float:
    """Gives the seconds until the job is due."""
    request = entry.request
    if is_late:
        if _is_overtaken(db, entry):
            return math.inf
        request = request._replace(delay=max(0.0, request.delay - _age(entry.id)))
    with TaskQueue(db, site.spec(entry.task)) as queue:
        _, due_in = orders.schedule(queue, [request])
    # Its id says when it was asked for, not when it came, so that it overtakes no later one.
    for job in db.jobs_with_key(entry.task, request.key):
        if job.state == JobState.WAITING and not job.is_slot:
            db.update(job, job._replace(id=entry.id))
    for schedule in db.schedules_with_key(entry.task, request.key) if request.rule else ():
        db.update(schedule, schedule._replace(id=entry.id))
    return due_in


def _is_overtaken(db: Tables, entry: Entry) -> bool:
    """Whether its key has been scheduled again since it was written."""
    task, key = entry.task, entry.request.key
    ids = [job.id for job in db.jobs_with_key(task, key) if not job.is_slot]
    ids += [schedule.id for schedule in db.schedules_with_key(task, key)]
    return max(ids, default="") > entry.id
