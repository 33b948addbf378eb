"""One look at the store: what is due, and what has gone wrong since the last look."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ._ledger import Books, is_overdue, is_stuck, needs_plan
from ._records import Problem
from ._spec import Spec, launch_lock, task_lock
from ._store import Session
from ._store.rows import TaskRow

_NOTE_LOOK_EVERY = 60


class Look(NamedTuple):
    now: float
    due: list[tuple[float, Spec]]
    """Earliest first."""
    next_due: float
    stuck: set[str]
    unplanned: list[Spec]
    unflagged: list[Spec]
    running: list[Spec]
    alerts: list[Problem]


def survey(db: Session, specs: Iterable[Spec]) -> Look:
    """Read the store and change nothing."""
    with db.transaction(write=False):
        rows, now = db.tasks(), db.now()
    found, next_due = Look(now, [], math.inf, set(), [], [], [], []), math.inf
    for spec in specs:
        row, due_at = rows.get(spec.name) or (TaskRow(spec.name), None)
        if row.running_job is not None:
            found.running.append(spec)
            if is_stuck(spec, row, now):
                found.stuck.add(spec.name)
                if row.flagged is None:
                    found.unflagged.append(spec)
        elif needs_plan(spec, row, now):
            found.unplanned.append(spec)
        elif row.forced_key is not None:
            found.due.append((now, spec))
        elif due_at is None or row.paused or db.site.paused:
            continue
        elif due_at > now:
            next_due = min(next_due, due_at)
        else:
            found.due.append((due_at, spec))
            if row.flagged is None and is_overdue(spec, row, due_at, now):
                found.unflagged.append(spec)
    found.due.sort(key=lambda due: due[0])
    return found._replace(next_due=next_due)


def look(books: Books, specs: list[Spec], mode: str | None) -> Look:
    """Survey the store, after settling dead runs and planning new or changed tasks."""
    db = books.db
    found = survey(db, specs)
    changed = bool(found.unplanned)
    for spec in found.running:
        changed |= recover_if_dead(books, spec)
    if found.unplanned:
        with books.open(*found.unplanned) as ledgers:
            for ledger in ledgers:
                ledger.plan()
        db.has_room()  # builds the reserve, while there is space for it
        for spec in found.unplanned:
            for name in spec.locks + [launch_lock(spec.name)] * spec.process:
                db.connection.prepare_lock(name)
    if changed:
        found = survey(db, specs)
    if found.unflagged:
        with books.open(*found.unflagged) as ledgers:
            for ledger in ledgers:
                ledger.flag(db.due_at(ledger.spec.name))
    if mode is not None:
        _note_look(db, found.now, mode)
    return found._replace(alerts=books.alerts)


def recover_if_dead(books: Books, spec: Spec) -> bool:
    """Settle a task that was seen running, if its lock is free. Says whether it was."""
    with books.db.locks(task_lock(spec.name)) as free:
        if free:
            with books.open(spec, room=books.db.has_room()) as [ledger]:
                ledger.recover()
                ledger.plan()
        return free


def has_work(db: Session, specs: list[Spec]) -> bool:
    """Whether a full look would find anything to do."""
    found = survey(db, specs)
    if found.due or found.unplanned or found.unflagged:
        return True
    for spec in found.running:
        with db.locks(task_lock(spec.name)) as free:
            if free:
                return True
    _note_look(db, found.now, "cgi")
    return False


def _note_look(db: Session, now: float, mode: str) -> None:
    if abs(now - (db.site.looked_at or 0)) > _NOTE_LOOK_EVERY:
        with db.transaction(write=True):
            db.note_look(mode)
