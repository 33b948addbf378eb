"""The SQL for the site and its tasks, which draws on all the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ..._model.rows import (
    TASK_COLUMNS,
    RunRow,
    ScheduleRow,
    TaskRow,
)
from .jobs import STARTABLE, Jobs
from .problems import Problems
from .progress import Progress
from .rows import among, chunks, insert_sql
from .runs import Runs
from .schedules import HOLDS_SCHEDULE, STORED_AND_FREE, Schedules

_task_values = attrgetter(*TASK_COLUMNS)

_DECLARED_IS_HELD = f"""(SELECT COUNT(*) FROM piggycron_v2_jobs j
    WHERE j.task = t.name AND j."key" IS NULL AND {HOLDS_SCHEDULE})"""
# MySQL reads one row for these only if the order names the task too, and it is held to the index.
# To the other engines, its hint is a comment.
_FIRST_JOB = f"""(
    SELECT j.due_at FROM piggycron_v2_jobs j /*! FORCE INDEX (piggycron_v2_jobs_by_time) */
    WHERE j.task = t.name AND {STARTABLE} ORDER BY j.task, j.due_at LIMIT 1)"""
_FIRST_STORED_SLOT = f"""CASE WHEN t.stored_schedules > 0 THEN (
    SELECT s.due_at FROM piggycron_v2_schedules s
    /*! FORCE INDEX (piggycron_v2_schedules_by_time) */
    WHERE s.task = t.name AND {STORED_AND_FREE} ORDER BY s.task, s.due_at LIMIT 1) END"""


class TaskView(NamedTuple):
    """All that decides whether a task is due."""

    row: TaskRow
    job_due: float = math.inf
    stored_slot_due: float = math.inf
    declared_is_held: bool = False
    declared: Sequence[ScheduleRow] = ()
    """One for each rule that a version of the site's code has declared."""
    running: Sequence[RunRow] = ()


class Tables(Schedules, Jobs, Runs, Progress, Problems):
    """The store as one transaction sees it."""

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

    def task(self, name: str) -> TaskRow | None:
        rows = self.execute("SELECT * FROM piggycron_v2_tasks WHERE name = ?", (name,))
        return TaskRow(*rows[0]) if rows else None

    def add_task(self, row: TaskRow) -> None:
        values = _task_values(row)
        self.execute(insert_sql(TaskRow, len(values)), values)

    def update_task(self, old: TaskRow, new: TaskRow) -> None:
        self._update(TaskRow, _task_values(old), _task_values(new))

    def note_declared(self, names: Sequence[str]) -> None:
        for chunk in chunks(names):
            sql = f"UPDATE piggycron_v2_tasks SET declared_at = ? WHERE name {among(chunk)}"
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
