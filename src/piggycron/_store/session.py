"""All the SQL, in the subset that SQLite, PostgreSQL and MySQL share.

Write transactions take turns on every engine, so a row can be read, changed and written back.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter

from .connection import Connection, NoTables, StoreError
from .rows import FOREVER, RECURRING, TABLES, VERSION, JobRow, Mark, RunRow, SiteRow, TaskRow

KEPT_RUNS = 100

_TASK_COLUMNS = TaskRow.__match_args__
_task_values = attrgetter(*_TASK_COLUMNS)
_UPDATE_TASK = f"UPDATE piggycron_tasks SET {' = ?, '.join(_TASK_COLUMNS[1:])} = ? WHERE name = ?"


def new_id() -> str:
    """Unique, and rising with time so that jobs due together run in the order they came."""
    return f"{time.time_ns():016x}{os.urandom(4).hex()}"


class Session:
    site: SiteRow
    """The site's row as of the latest transaction."""

    def __init__(self, connection: Connection, clock: Callable[[], float] | None) -> None:
        self.connection = connection
        self.now = clock or connection.now
        self._execute = connection.execute

    def open(self) -> None:
        try:
            with self.transaction(write=False):
                return
        except NoTables:
            self._create_tables()
        with self.transaction(write=False):
            return

    def _create_tables(self) -> None:
        with self.connection.creating():
            for table, columns in TABLES.items():
                self._execute(
                    f"CREATE TABLE IF NOT EXISTS piggycron_{table} "
                    f"({columns.format(**self.connection.types)}) {self.connection.table_options}"
                )
            # Last, because MySQL commits each table: this row says that all of them exist.
            if not self._execute("SELECT 1 FROM piggycron_site"):
                self._insert("site", SiteRow(VERSION, os.urandom(24).hex()))

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        with self.connection.transaction(write=write):
            lock = self.connection.site_lock if write else ""
            rows = self._execute(f"SELECT * FROM piggycron_site {lock}")
            if not rows:
                raise self.connection.failure("its site row is missing", NoTables)
            if rows[0][0] != VERSION:
                raise self.connection.failure(
                    f"its format is {rows[0][0]}, from a newer piggycron; "
                    f"this one reads format {VERSION}. Upgrade piggycron"
                )
            self.site = SiteRow(*rows[0])
            yield

    @contextmanager
    def locks(self, *names: str) -> Iterator[bool]:
        """Try for all these locks without waiting, and say whether they are held."""
        with ExitStack() as held:
            for name in names:
                if (release := self.connection.try_lock(name)) is None:
                    break
                held.callback(release)
            else:
                yield True
                return
        yield False

    def has_room(self) -> bool:
        try:
            self.connection.make_room()
        except StoreError:
            return False
        return True

    def _insert(self, table: str, row: tuple[object, ...]) -> None:
        self._execute(f"INSERT INTO piggycron_{table} VALUES ({', '.join('?' * len(row))})", row)

    # The site

    def pause_site(self, paused: bool) -> None:
        self._execute("UPDATE piggycron_site SET paused = ?", (int(paused),))
        if paused:
            self._execute("UPDATE piggycron_tasks SET forced_key = NULL")
        else:
            self._execute("UPDATE piggycron_tasks SET idle_since = ?", (self.now(),))

    def note_look(self, mode: str) -> None:
        self._execute("UPDATE piggycron_site SET looked_at = ?, look_mode = ?", (self.now(), mode))

    # Tasks

    def task(self, name: str) -> TaskRow:
        """The task's row, which is made if need be: call this in a write transaction."""
        row = self.find_task(name)
        if row is None:
            row = TaskRow(name, idle_since=self.now())
            self._insert("tasks", _task_values(row))
        return row

    def find_task(self, name: str) -> TaskRow | None:
        rows = self._execute("SELECT * FROM piggycron_tasks WHERE name = ?", (name,))
        return TaskRow(*rows[0]) if rows else None

    def tasks(self, name: str | None = None) -> dict[str, tuple[TaskRow, float | None]]:
        """Every task's row, or one's, with the time at which its next job is due."""
        rows = self._execute(
            "SELECT t.*, (SELECT due_at FROM piggycron_jobs WHERE task = t.name AND due_at IS NOT "
            "NULL ORDER BY due_at LIMIT 1) FROM piggycron_tasks t"
            + (" WHERE name = ?" if name else ""),
            (name,) if name else (),
        )
        return {row[0]: (TaskRow(*row[:-1]), row[-1]) for row in rows}

    def save_task(self, row: TaskRow) -> None:
        self._execute(_UPDATE_TASK, (*_task_values(row)[1:], row.name))

    # Jobs

    def _jobs(self, clauses: str, *values: object) -> list[JobRow]:
        rows = self._execute(f"SELECT * FROM piggycron_jobs WHERE {clauses}", values)
        return [JobRow(*row) for row in rows]

    def job(self, task: str, key: str) -> JobRow | None:
        return next(iter(self._jobs("task = ? AND job_key = ?", task, key)), None)

    def due_job(self, task: str, by: float) -> JobRow | None:
        jobs = self._jobs("task = ? AND due_at <= ? ORDER BY due_at, id LIMIT 1", task, by)
        return next(iter(jobs), None)

    def due_at(self, task: str) -> float | None:
        job = self.due_job(task, FOREVER)
        return job and job.due_at

    def one_off_jobs(self, task: str, *, failed: bool, limit: int, offset: int) -> list[JobRow]:
        return self._jobs(
            f"task = ? AND due_at IS {'' if failed else 'NOT'} NULL AND job_key <> ? "
            "ORDER BY due_at, id LIMIT ? OFFSET ?",
            *(task, RECURRING, limit, offset),
        )

    def count_jobs(self, name: str | None = None) -> dict[str, tuple[int, int]]:
        """How many jobs each task has waiting, its recurring one included, and failed."""
        rows = self._execute(
            "SELECT task, COUNT(due_at), COUNT(*) FROM piggycron_jobs "
            f"{'WHERE task = ?' if name else ''} GROUP BY task",
            (name,) if name else (),
        )
        return {task: (waiting, total - waiting) for task, waiting, total in rows}

    def add_job(self, job: JobRow) -> None:
        self._insert("jobs", job)

    def save_job(self, job: JobRow) -> None:
        self._execute(
            "UPDATE piggycron_jobs SET id = ?, slot = ?, due_at = ?, kwargs = ?, failures = ?, "
            "begun_at = ?, error = ?, former_key = ? WHERE task = ? AND job_key = ?",
            (*job[2:], *job[:2]),
        )

    def delete_job(self, job: JobRow) -> None:
        self._execute("DELETE FROM piggycron_jobs WHERE task = ? AND job_key = ?", job[:2])

    # History

    def add_run(self, run: RunRow) -> None:
        self._execute(
            "DELETE FROM piggycron_runs WHERE task = ? AND number <= ?",
            (run.task, run.number - KEPT_RUNS),
        )
        self._insert("runs", run)

    def runs(self, task: str | None, limit: int) -> list[RunRow]:
        """The latest runs of one task, or of all, newest first."""
        choice = "WHERE task = ? ORDER BY" if task else "ORDER BY started_at DESC,"
        rows = self._execute(
            f"SELECT * FROM piggycron_runs {choice} number DESC LIMIT ?",
            (task, limit) if task else (limit,),
        )
        return [RunRow(*row) for row in rows]

    # Progress

    def marks(self, job: str, state: str | None = None) -> list[Mark]:
        rows = self._execute(
            "SELECT name, state, value FROM piggycron_progress WHERE job = ?"
            + (" AND state = ?" if state else ""),
            (job, state) if state else (job,),
        )
        return [Mark(*row) for row in rows]

    def add_mark(self, job: str, mark: Mark) -> None:
        self._insert("progress", (job, *mark))

    def change_marks(self, job: str, marks: Iterable[Mark]) -> None:
        for mark in marks:
            self._execute(
                "UPDATE piggycron_progress SET state = ?, value = ? WHERE job = ? AND name = ?",
                (mark.state, mark.value, job, mark.name),
            )

    def delete_marks(self, job: str, state: str | None = None) -> None:
        self._execute(
            "DELETE FROM piggycron_progress WHERE job = ?" + (" AND state = ?" if state else ""),
            (job, state) if state else (job,),
        )
