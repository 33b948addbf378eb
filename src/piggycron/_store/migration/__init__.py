"""From format 1 to format 2, beside workers of the old version, and also on a full disk.

Everything moves in one transaction. While an old worker is running a task the version stays 1, so
that it can record that run. For that time each transaction first moves what the old version has
written, and then casts the shadows anew.

If the disk has no room for one transaction, the store is closed to the old version, and the rows
move a few at a time, each into the space that the last ones left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..._model.rows import SiteRow
from ..connection import Access, Busy, Connection, Full, NoTables, Room, StoreError
from ..schema import VERSION
from ..tables import Tables
from . import shadows
from .mover import BATCH, TaskMover
from .rows import HELD, MOVED, OldTask, old_tasks

_CLOSED, _SHARED = 0, 1
"""Versions on the way. Format 1 refuses any but its own."""
_OLD_TABLES = ("tasks", "jobs", "runs")
_BATCHES = (BATCH, 50, 5, 1)


class _NoRoom(Full, Busy):
    """Busy too, since background work may get in where this caller does not."""


def no_room(connection: Connection) -> StoreError:
    return connection.failure(
        f"the disk or the quota is too full to finish its upgrade to format {VERSION}. "
        "Nothing is lost, and it goes on by itself when there is room",
        _NoRoom,
    )


def advance(connection: Connection, access: Access) -> bool:
    """Go as far as old workers and the disk allow, and say whether the migration is complete."""
    try:
        with _transaction(connection, access) as (db, version):
            is_first = not db.execute("SELECT 1 FROM piggycron_v2_tasks LIMIT 1")
            if version == _SHARED and (version := _move_all(db)) == _SHARED:
                shadows.cast(db)
            if is_first:
                connection.keep_room(Room.TO_RUN)
    except Full:
        version = _close(connection, access)
    if version == _CLOSED:
        version = _move_in_parts(connection, access)
    if version == VERSION:
        with suppress(Full), connection.changing_tables(access):  # they are empty by now
            for table in _OLD_TABLES:
                connection.execute(f"DROP TABLE IF EXISTS piggycron_{table}")
    return version == VERSION


@contextmanager
def meanwhile(connection: Connection, db: Tables, access: Access) -> Iterator[None]:
    """Goes around the work of a transaction, while the migration is not complete."""
    [(version,)] = db.execute("SELECT version FROM piggycron_site")
    # Tasks can run on the rows that have moved, but an answer or an order needs them all.
    if version == _CLOSED and not access.background:
        raise no_room(connection)
    db.is_shared = version == _SHARED and _move_all(db) == _SHARED
    yield
    if db.is_shared:
        shadows.cast(db)


@contextmanager
def _transaction(connection: Connection, access: Access) -> Iterator[tuple[Tables, int]]:
    with connection.transaction(access):
        [(version, *old)] = connection.execute(
            f"SELECT * FROM piggycron_site {connection.site_lock}"
        )
        rows, now = connection.execute("SELECT * FROM piggycron_v2_site"), connection.now()
        if rows:
            db = Tables(connection, SiteRow(*rows[0]), now)
        else:  # the store is at least as old as what it remembers
            [(oldest,)] = connection.execute("SELECT MIN(started_at) FROM piggycron_runs")
            db = Tables(connection, SiteRow(old[0], min(oldest or now, now), *old[1:]), now)
            db.insert(db.site)
        yield db, version


def _move_tasks(db: Tables, *, whole: bool) -> list[OldTask]:
    """Gives those that an old worker may be running."""
    [(paused,)] = db.execute("SELECT paused FROM piggycron_site")
    if paused != HELD:
        db.pause_site(bool(paused))
    olds = old_tasks(db)
    for old in olds:
        mover = TaskMover(db, old)
        mover.move_task()
        while whole and (mover.move_some_history(BATCH) or mover.move_some_jobs(BATCH)):
            pass
        mover.save()
    return [old for old in olds if old.running_job is not None]


def _move_all(db: Tables) -> int:
    return _SHARED if _move_tasks(db, whole=True) else _finish(db)


def _finish(db: Tables) -> int:
    for table in _OLD_TABLES:
        db.execute(f"DELETE FROM piggycron_{table}")
    db.execute("DELETE FROM piggycron_v2_memos WHERE name = ?", (MOVED,))
    db.execute("UPDATE piggycron_site SET version = ?", (VERSION,))
    return VERSION


# On a full disk


def _close(connection: Connection, access: Access) -> int:
    """Move all that tasks need to run. A live old worker must record its run first."""
    running = []
    with suppress(NoTables), connection.transaction(access):  # another process may have finished
        running = connection.execute(
            "SELECT name, runs FROM piggycron_tasks "
            "WHERE running_job IS NOT NULL AND run_trigger <> ?",
            (MOVED,),
        )
    if any(connection.is_held(f"task-{name}") for name, _ in running):
        raise no_room(connection)
    connection.favour_rows(access)
    with _transaction(connection, access) as (db, version):
        if version != _SHARED:
            return version
        if any((old.name, old.runs) not in running for old in _move_tasks(db, whole=False)):
            raise no_room(connection)
        db.execute("UPDATE piggycron_site SET version = ?", (_CLOSED,))
    return _CLOSED


def _move_in_parts(connection: Connection, access: Access) -> int:
    """History first, which needs little more space. Then the tasks with the fewest jobs."""
    with _transaction(connection, access) as (db, version):
        if version != _CLOSED:
            return version
        olds = old_tasks(db)
        jobs = dict(db.execute("SELECT task, COUNT(*) FROM piggycron_jobs GROUP BY task"))
        have_runs = {task for (task,) in db.execute("SELECT DISTINCT task FROM piggycron_runs")}
    parts = [(old, TaskMover.move_some_history) for old in olds if old.name in have_runs]
    for old in sorted((old for old in olds if old.name in jobs), key=lambda old: jobs[old.name]):
        parts.append((old, TaskMover.move_some_jobs))
    while parts:
        left = [part for part in parts if not _move_part(connection, access, *part)]
        if left == parts:
            return _CLOSED
        parts = left
    with _transaction(connection, access) as (db, version):
        return _finish(db) if version == _CLOSED else version


def _move_part(
    connection: Connection, access: Access, old: OldTask, move: Callable[[TaskMover, int], bool]
) -> bool:
    """Says whether it has all moved."""
    for limit in _BATCHES:
        with suppress(Full):
            while True:
                with _transaction(connection, access) as (db, version):
                    if version != _CLOSED or not move(mover := TaskMover(db, old), limit):
                        return True
                    mover.save()
                    connection.keep_room(Room.TO_RUN)
    return False
