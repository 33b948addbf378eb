"""All the SQL, in the subset that SQLite, PostgreSQL and MySQL share.

Write transactions take turns on every engine, so a row can be read, changed and written back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any, NamedTuple, TypeVar

from .._model.rows import (
    TASK_COLUMNS,
    ItemRow,
    JobRow,
    ProblemRow,
    RunRow,
    ScheduleRow,
    SiteRow,
    TaskRow,
)
from .._model.states import ItemState, JobState, Outcome, Wait
from .connection import Connection, placeholders

Row = TypeVar("Row", JobRow, RunRow, ScheduleRow, ProblemRow, ItemRow, SiteRow)

KEPT_RUNS = 100
_PRUNED_TOGETHER = 50
_PRIORITIES_BY_INDEX = 10
_SITE = ""
"""In place of a task's name, for the memos of the whole site."""

# Each kind of row's table, and how many of its first columns identify it.
_HOMES: dict[type, tuple[str, int]] = {
    SiteRow: ("piggycron_v2_site", 1),
    TaskRow: ("piggycron_v2_tasks", 1),
    ScheduleRow: ("piggycron_v2_schedules", 1),
    JobRow: ("piggycron_v2_jobs", 1),
    RunRow: ("piggycron_v2_runs", 2),
    ProblemRow: ("piggycron_v2_problems", 1),
    ItemRow: ("piggycron_progress", 2),
}
_task_values = attrgetter(*TASK_COLUMNS)
_STATES = {state.value: state for state in JobState}
_WAITS = {wait.value: wait for wait in Wait}
_STATE_AT = JobRow._fields.index("state")

# Jobs with one key run one after another, and one that was replaced while it ran finishes first.
_STARTABLE = """j.state = 'waiting' AND (SELECT COUNT(*) FROM piggycron_v2_jobs r
    WHERE r.task = j.task AND r."key" = j."key"
    AND (r.state = 'running' OR r.replaced > j.replaced)) = 0"""
# A schedule takes no slot while its job is under way, unless that only waits for a retry.
_HOLDS_SCHEDULE = """j.state NOT IN ('done', 'failed', 'cancelled')
    AND NOT (j.state <> 'running' AND j.wait = 'retry')"""
_STORED_AND_FREE = f"""s."key" IS NOT NULL AND (SELECT COUNT(*) FROM piggycron_v2_jobs j
    WHERE j.task = s.task AND j."key" = s."key" AND {_HOLDS_SCHEDULE}) = 0"""
_DECLARED_IS_HELD = f"""(SELECT COUNT(*) FROM piggycron_v2_jobs j
    WHERE j.task = t.name AND j."key" IS NULL AND {_HOLDS_SCHEDULE})"""
# MySQL follows the index in these only if the order names the task too.
_FIRST_JOB = f"""(SELECT j.due_at FROM piggycron_v2_jobs j
    WHERE j.task = t.name AND {_STARTABLE} ORDER BY j.task, j.due_at LIMIT 1)"""
_FIRST_STORED_SLOT = f"""CASE WHEN t.stored_schedules > 0 THEN (
    SELECT s.due_at FROM piggycron_v2_schedules s
    WHERE s.task = t.name AND {_STORED_AND_FREE} ORDER BY s.task, s.due_at LIMIT 1) END"""


class TaskView(NamedTuple):
    """All that decides whether a task is due."""

    row: TaskRow
    job_due: float = math.inf
    stored_slot_due: float = math.inf
    declared_is_held: bool = False
    declared: Sequence[ScheduleRow] = ()
    """One for each rule that a version of the site's code has declared."""
    running: Sequence[RunRow] = ()


def _columns(kind: Any) -> tuple[str, ...]:
    return TASK_COLUMNS if kind is TaskRow else tuple(kind._fields)


@functools.cache
def _into(kind: Any, length: int) -> str:
    columns = ", ".join(f'"{name}"' for name in _columns(kind)[:length])
    return f"{_HOMES[kind][0]} ({columns})"


@functools.cache
def _insert_sql(kind: Any, length: int) -> str:
    return placeholders(_into(kind, length))


@functools.cache
def _identity_sql(kind: Any) -> str:
    return " AND ".join(f"{name} = ?" for name in _columns(kind)[: _HOMES[kind][1]])


@functools.cache
def _update_sql(kind: Any, places: tuple[int, ...]) -> str:
    changes = ", ".join(f'"{_columns(kind)[place]}" = ?' for place in places)
    return f"UPDATE {_HOMES[kind][0]} SET {changes} WHERE {_identity_sql(kind)}"


def _key_is(key: str | None) -> tuple[str, tuple[str, ...]]:
    return ('"key" IS NULL', ()) if key is None else ('"key" = ?', (key,))


def _among(values: Sequence[object]) -> str:
    return f"IN ({', '.join('?' * len(values))})"


def _chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 500] for start in range(0, len(values), 500))


class Tables:
    """The store as one transaction sees it."""

    def __init__(self, connection: Connection, site: SiteRow, now: float) -> None:
        self.site = site
        self.now = now
        self.short_of_room = False
        self.execute = connection.execute
        self._connection = connection

    # Any row

    def insert(self, row: Row) -> None:
        self.insert_many(type(row), [row])

    def insert_many(self, kind: type, rows: Sequence[Sequence[object]]) -> None:
        """Rows may be cut short, where the later columns have defaults."""
        if len(rows) == 1:
            self.execute(_insert_sql(kind, len(rows[0])), rows[0])
        elif rows:
            self._connection.insert_many(_into(kind, len(rows[0])), rows)

    def update(self, old: Row, new: Row) -> None:
        self._update(type(old), old, new)

    def _update(self, kind: type, old: Sequence[object], new: Sequence[object]) -> None:
        if places := tuple(compress(count(), map(ne, old, new))):
            values = [new[place] for place in places]
            self.execute(_update_sql(kind, places), (*values, *old[: _HOMES[kind][1]]))

    def delete(self, row: Row) -> None:
        kind: type = type(row)
        table, identifying = _HOMES[kind]
        self.execute(f"DELETE FROM {table} WHERE {_identity_sql(kind)}", row[:identifying])

    def _select(self, kind: type[Row], clauses: str, *values: object) -> list[Row]:
        sql = f"SELECT * FROM {_HOMES[kind][0]} {clauses}"
        return [kind._make(row) for row in self.execute(sql, values)]

    # The site

    def update_site(self, **changes: Any) -> None:
        old, self.site = self.site, self.site._replace(**changes)
        self.update(old, self.site)

    def pause_site(self, paused: bool) -> None:
        if paused:
            self.execute("UPDATE piggycron_v2_tasks SET forced_job = NULL")
        elif self.site.paused:
            self.execute("UPDATE piggycron_v2_tasks SET resumed_at = ?", (self.now,))
        self.update_site(paused=int(paused))

    def can_shrink(self) -> bool:
        return self._connection.can_shrink()

    # Tasks

    def task(self, name: str) -> TaskRow | None:
        rows = self.execute("SELECT * FROM piggycron_v2_tasks WHERE name = ?", (name,))
        return TaskRow(*rows[0]) if rows else None

    def add_task(self, row: TaskRow) -> None:
        values = _task_values(row)
        self.execute(_insert_sql(TaskRow, len(values)), values)

    def update_task(self, old: TaskRow, new: TaskRow) -> None:
        self._update(TaskRow, _task_values(old), _task_values(new))

    def note_declared(self, names: Sequence[str]) -> None:
        for chunk in _chunks(names):
            sql = f"UPDATE piggycron_v2_tasks SET declared_at = ? WHERE name {_among(chunk)}"
            self.execute(sql, (self.now, *chunk))

    def views(self, name: str | None = None) -> dict[str, TaskView]:
        """Every task's view, or one's. The cost does not grow with jobs or stored schedules."""
        only = () if name is None else (name,)
        declared: dict[str, list[ScheduleRow]] = {}
        for schedule in self._select(
            ScheduleRow, f'WHERE "key" IS NULL {"AND task = ?" * len(only)}', *only
        ):
            declared.setdefault(schedule.task, []).append(schedule)
        running: dict[str, list[RunRow]] = {}
        for run in self.unfinished_runs(name):
            running.setdefault(run.task, []).append(run)
        rows = self.execute(
            f"SELECT t.*, {_FIRST_JOB}, {_FIRST_STORED_SLOT}, {_DECLARED_IS_HELD} "
            f"FROM piggycron_v2_tasks t {'WHERE t.name = ?' * len(only)}",
            only,
        )
        return {
            row[0]: TaskView(
                TaskRow(*row[:-3]),
                math.inf if row[-3] is None else row[-3],
                math.inf if row[-2] is None else row[-2],
                bool(row[-1]),
                declared.get(row[0], ()),
                running.get(row[0], ()),
            )
            for row in rows
        }

    # Schedules

    def schedules_with_key(self, task: str, key: str | None) -> list[ScheduleRow]:
        clause, values = _key_is(key)
        return self._select(ScheduleRow, f"WHERE {clause} AND task = ?", *values, task)

    def schedules_with_keys(self, task: str, keys: Sequence[str]) -> Iterator[ScheduleRow]:
        for chunk in _chunks(keys):
            clauses = f'WHERE "key" {_among(chunk)} AND task = ?'
            yield from self._select(ScheduleRow, clauses, *chunk, task)

    def stored_schedules(self, task: str, limit: int, offset: int) -> list[ScheduleRow]:
        clauses = 'WHERE task = ? AND "key" IS NOT NULL ORDER BY due_at, id LIMIT ? OFFSET ?'
        return self._select(ScheduleRow, clauses, task, limit, offset)

    def due_stored_schedules(self, task: str, by: float, limit: int) -> list[ScheduleRow]:
        clauses = f"s WHERE task = ? AND due_at <= ? AND {_STORED_AND_FREE} ORDER BY due_at LIMIT ?"
        return self._select(ScheduleRow, clauses, task, by, limit)

    def schedules_planned_later(self) -> list[ScheduleRow]:
        return self._select(ScheduleRow, "WHERE planned_at > ?", self.now)

    def restore_plans(self) -> None:
        self.execute(
            "UPDATE piggycron_v2_schedules SET due_at = next_slot "
            "WHERE due_at < next_slot AND planned_at <= ?",
            (self.now,),
        )

    # Jobs

    def _jobs(self, clauses: str, *values: object) -> list[JobRow]:
        at = _STATE_AT
        return [
            JobRow._make((*row[:at], _STATES[row[at]], _WAITS[row[at + 1]], *row[at + 2 :]))
            for row in self.execute(f"SELECT * FROM piggycron_v2_jobs j {clauses}", values)
        ]

    def job(self, job_id: str) -> JobRow | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def jobs_with_ids(self, ids: Sequence[str]) -> dict[str, JobRow]:
        return {job.id: job for job in self._jobs(f"WHERE id {_among(ids)}", *ids)}

    def orders(self, job_id: str) -> tuple[int, bool, bool] | None:
        """The job's unfinished run, and whether that must stop for a cancel, or for a pause."""
        for run, cancelled, paused, forced in self.execute(
            "SELECT j.run, j.cancel_asked, t.paused, t.forced_job FROM piggycron_v2_jobs j "
            "JOIN piggycron_v2_tasks t ON t.name = j.task WHERE j.id = ? AND j.state = 'running'",
            (job_id,),
        ):
            return run, bool(cancelled), bool(paused or self.site.paused) and forced != job_id
        return None

    def jobs_with_key(self, task: str, key: str | None) -> list[JobRow]:
        clause, values = _key_is(key)
        return sorted(self._jobs(f"WHERE task = ? AND {clause}", task, *values))

    def jobs_known_as(self, task: str, key: str) -> list[JobRow]:
        """A job with no key goes by its id. The one that the key now stands for comes last."""
        jobs = self.jobs_with_key(task, key)
        jobs = jobs or self._jobs('WHERE id = ? AND task = ? AND "key" IS NULL', key, task)
        return sorted(jobs, key=lambda job: not job.replaced)

    def jobs_with_keys(self, task: str, keys: Sequence[str]) -> Iterator[JobRow]:
        for chunk in _chunks(keys):
            yield from self._jobs(f'WHERE task = ? AND "key" {_among(chunk)}', task, *chunk)

    def jobs_in(self, task: str, state: JobState, limit: int, offset: int = 0) -> list[JobRow]:
        # A declared schedule's job waits as a part of its schedule.
        listed = 'AND NOT ("key" IS NULL AND is_slot = 1)' * (state == JobState.WAITING)
        clauses = f"WHERE state = ? AND task = ? {listed} ORDER BY due_at, id LIMIT ? OFFSET ?"
        return self._jobs(clauses, state, task, limit, offset)

    def first_waiting_job(self, task: str) -> JobRow | None:
        clauses = "WHERE state = 'waiting' AND task = ? ORDER BY due_at, id LIMIT 1"
        return next(iter(self._jobs(clauses, task)), None)

    def due_jobs(self, task: str, by: float, limit: int) -> list[JobRow]:
        """Highest priority first. One priority at a time, so that no backlog has to be sorted."""
        jobs: list[JobRow] = []
        priority, due = 2**31 - 1, f"WHERE task = ? AND due_at <= ? AND {_STARTABLE} AND priority"
        for _ in range(_PRIORITIES_BY_INDEX):
            found = self.execute(
                "SELECT priority FROM piggycron_v2_jobs WHERE state = 'waiting' AND task = ? "
                "AND priority < ? ORDER BY priority DESC LIMIT 1",
                (task, priority),
            )
            if not found:
                return jobs
            [(priority,)] = found
            clauses = f"{due} = ? ORDER BY due_at, id LIMIT ?"
            jobs += self._jobs(clauses, task, by, priority, limit - len(jobs))
            if len(jobs) == limit:
                return jobs
        clauses = f"{due} < ? ORDER BY priority DESC, due_at, id LIMIT ?"
        return jobs + self._jobs(clauses, task, by, priority, limit - len(jobs))

    def jobs_neglected_since(self, task: str, since: float) -> list[JobRow]:
        return self._jobs(
            "WHERE state = 'waiting' AND task = ? AND due_at < ? "
            "AND COALESCE(progressed_at, 0) < ? ORDER BY due_at, id LIMIT 3",
            *(task, since, since),
        )

    def slot_jobs_ended_later(self) -> list[JobRow]:
        return self._jobs("WHERE state = 'waiting' AND is_slot = 1 AND ended_at > ?", self.now)

    def ended_jobs(self, task: str) -> list[tuple[float, str, int, int]]:
        """When each ended, its id, and the size of its arguments and its result. Latest first."""
        rows = self.execute(
            "SELECT ended_at, id, LENGTH(kwargs), LENGTH(COALESCE(result, '')) "
            "FROM piggycron_v2_jobs WHERE state IN ('done', 'cancelled') AND task = ?",
            (task,),
        )
        return sorted(rows, reverse=True)

    def delete_ended_jobs(self, ids: Sequence[str]) -> None:
        self.execute(f"DELETE FROM piggycron_v2_jobs WHERE id {_among(ids)}", ids)

    def forget_arguments(self, ids: Sequence[str]) -> None:
        self.execute(f"UPDATE piggycron_v2_jobs SET kwargs = '{{}}' WHERE id {_among(ids)}", ids)

    def tasks_with_jobs_ended_before(self, before: float) -> list[str]:
        rows = self.execute(
            "SELECT DISTINCT task FROM piggycron_v2_jobs "
            "WHERE state IN ('done', 'cancelled') AND ended_at < ?",
            (before,),
        )
        return [task for (task,) in rows]

    # Runs

    def _runs(self, clauses: str, *values: object) -> list[RunRow]:
        runs = self._select(RunRow, clauses, *values)
        return [run._replace(outcome=Outcome(run.outcome)) for run in runs]

    def run(self, task: str, number: int) -> RunRow | None:
        return next(iter(self._runs("WHERE task = ? AND number = ?", task, number)), None)

    def unfinished_runs(self, task: str | None) -> list[RunRow]:
        only = () if task is None else (task,)
        rows = self.execute(
            "SELECT r.* FROM piggycron_v2_jobs j JOIN piggycron_v2_runs r ON r.task = j.task "
            f"AND r.number = j.run WHERE j.state = 'running' {'AND j.task = ?' * len(only)}",
            only,
        )
        return [RunRow._make(row)._replace(outcome=Outcome.RUNNING) for row in rows]

    def finished_runs(self, task: str | None, limit: int) -> list[RunRow]:
        """The latest runs of one task, or of all, newest first."""
        only = () if task is None else (task,)
        order = "AND task = ? ORDER BY" if only else "ORDER BY started_at DESC,"
        limit = min(limit, KEPT_RUNS) if only else limit
        return self._runs(f"WHERE outcome <> 'running' {order} number DESC LIMIT ?", *only, limit)

    def has_run_for(self, task: str, key: str | None, slot: float) -> bool:
        clause, values = _key_is(key)
        sql = f"SELECT 1 FROM piggycron_v2_runs WHERE task = ? AND {clause} AND slot = ? LIMIT 1"
        return bool(self.execute(sql, (task, *values, slot)))

    def save_log(self, task: str, number: int, log: str) -> None:
        sql = "UPDATE piggycron_v2_runs SET log = ? WHERE task = ? AND number = ?"
        self.execute(sql, (log, task, number))

    def prune_runs(self, task: str, latest: int, added: int) -> None:
        """In batches, which is cheaper. On a full disk each run takes the place of an old one."""
        through = latest - KEPT_RUNS
        if (
            latest // _PRUNED_TOGETHER == (latest - added) // _PRUNED_TOGETHER
            and not self.short_of_room
        ):
            return
        if self.short_of_room:
            sql = "SELECT number FROM piggycron_v2_runs WHERE task = ? ORDER BY number LIMIT ?"
            oldest = [number for (number,) in self.execute(sql, (task, added))]
            through = max(through, min(max(oldest, default=0), latest - added - 2))
        self.execute(
            "DELETE FROM piggycron_v2_runs WHERE task = ? AND number <= ? AND outcome <> 'running'",
            (task, through),
        )

    # Progress

    def items(self, job: str, state: ItemState, limit: int = 2**31, skip: int = 0) -> list[ItemRow]:
        clauses = "WHERE job = ? AND state = ? ORDER BY name LIMIT ? OFFSET ?"
        return [
            item._replace(state=state)
            for item in self._select(ItemRow, clauses, job, state, limit, skip)
        ]

    def items_after(self, job: str, name: str, limit: int) -> list[tuple[str, str | None, Any]]:
        """Names in order, each with its state unless that is plainly done, and its value."""
        return self.execute(
            "SELECT name, NULLIF(state, 'done'), value FROM piggycron_progress "
            "WHERE job = ? AND name > ? ORDER BY name LIMIT ?",
            (job, name, limit),
        )

    def save_item(self, item: ItemRow) -> None:
        self.execute(self._connection.save_item_sql, item)

    def delete_items_in(self, job: str, state: ItemState) -> None:
        self.execute("DELETE FROM piggycron_progress WHERE job = ? AND state = ?", (job, state))

    def delete_some_items(self, job: str, limit: int) -> bool:
        """Says whether any are left. Deleting takes journal space, so it goes in small parts."""
        rest = self.execute(
            "SELECT name FROM piggycron_progress WHERE job = ? ORDER BY name LIMIT 1 OFFSET ?",
            (job, limit),
        )
        before = rest[0] if rest else ()
        sql = f"DELETE FROM piggycron_progress WHERE job = ? {'AND name < ?' * len(before)}"
        self.execute(sql, (job, *before))
        return bool(rest)

    def note_spent_items(self, job: str, *, are_left: bool = True) -> None:
        """For a job that is over, and has more items than one commit should delete."""
        self.save_memo(_SITE, f"spent {job}", job if are_left else None)

    def jobs_with_spent_items(self) -> list[str]:
        sql = "SELECT value FROM piggycron_v2_memos WHERE task = ? AND name LIKE ?"
        return [job for (job,) in self.execute(sql, (_SITE, "spent %"))]

    # Problems

    def tasks_with_problems_to_deliver(self) -> list[str]:
        sql = (
            "SELECT DISTINCT task FROM piggycron_v2_problems WHERE calls_left > 0 AND call_at <= ?"
        )
        return [task for (task,) in self.execute(sql, (self.now,))]

    def problem_to_deliver(self, task: str) -> ProblemRow | None:
        clauses = "WHERE calls_left > 0 AND call_at <= ? AND task = ? ORDER BY id LIMIT 1"
        return next(iter(self._select(ProblemRow, clauses, self.now, task)), None)

    def doubts(self, task: str, limit: int, offset: int = 0) -> list[ProblemRow]:
        clauses = "WHERE task = ? AND needs_person = 1 ORDER BY id LIMIT ? OFFSET ?"
        return self._select(ProblemRow, clauses, task, limit, offset)

    def schedule_call(self, problem: ProblemRow, calls_left: int, call_at: float) -> None:
        sql = "UPDATE piggycron_v2_problems SET calls_left = ?, call_at = ? WHERE id = ?"
        self.execute(sql, (calls_left, call_at, problem.id))

    def prune_problems(self, found_before: float) -> None:
        self.execute(
            "DELETE FROM piggycron_v2_problems WHERE needs_person = 0 "
            "AND (calls_left = 0 OR found_at < ?)",
            (found_before,),
        )

    # Starts under a rate

    def last_start(self, task: str, rate: str) -> tuple[int, float]:
        rows = self.execute(
            "SELECT number, at FROM piggycron_v2_starts WHERE task = ? AND rate = ? "
            "ORDER BY number DESC LIMIT 1",
            (task, rate),
        )
        return rows[0] if rows else (0, 0.0)

    def start_time(self, task: str, rate: str, number: int) -> float | None:
        sql = "SELECT at FROM piggycron_v2_starts WHERE task = ? AND rate = ? AND number = ?"
        return next((at for (at,) in self.execute(sql, (task, rate, number))), None)

    def add_start(self, task: str, rate: str, number: int, at: float, forget_through: int) -> None:
        sql = "DELETE FROM piggycron_v2_starts WHERE task = ? AND rate = ? AND number <= ?"
        self.execute(sql, (task, rate, forget_through))
        self.execute(
            "INSERT INTO piggycron_v2_starts VALUES (?, ?, ?, ?)", (task, rate, number, at)
        )

    def move_start(self, task: str, rate: str, number: int, at: float) -> None:
        sql = "UPDATE piggycron_v2_starts SET at = ? WHERE task = ? AND rate = ? AND number = ?"
        self.execute(sql, (at, task, rate, number))

    # Memos

    def memo(self, task: str, name: str) -> str | None:
        sql = "SELECT value FROM piggycron_v2_memos WHERE task = ? AND name = ?"
        return next((value for (value,) in self.execute(sql, (task, name))), None)

    def save_memo(self, task: str, name: str, value: str | None) -> None:
        self.execute("DELETE FROM piggycron_v2_memos WHERE task = ? AND name = ?", (task, name))
        if value is not None:
            self.execute("INSERT INTO piggycron_v2_memos VALUES (?, ?, ?)", (task, name, value))
