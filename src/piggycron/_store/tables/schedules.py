"""The SQL for schedules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._model.rows import (
    ScheduleRow,
)
from .rows import Rows, among, chunks, key_is

# A schedule takes no slot while its job is under way, unless that only waits for a retry.
HOLDS_SCHEDULE = """j.state NOT IN ('done', 'failed', 'cancelled')
    AND NOT (j.state <> 'running' AND j.wait = 'retry')"""
STORED_AND_FREE = f"""s."key" IS NOT NULL AND (SELECT COUNT(*) FROM piggycron_v2_jobs j
    WHERE j.task = s.task AND j."key" = s."key" AND {HOLDS_SCHEDULE}) = 0"""


class Schedules(Rows):
    def schedules_with_key(self, task: str, key: str | None) -> list[ScheduleRow]:
        clause, values = key_is(key)
        return self._select(ScheduleRow, f"WHERE {clause} AND task = ?", *values, task)

    def schedules_with_keys(self, task: str, keys: Sequence[str]) -> Iterator[ScheduleRow]:
        for chunk in chunks(keys):
            clauses = f'WHERE "key" {among(chunk)} AND task = ?'
            yield from self._select(ScheduleRow, clauses, *chunk, task)

    def stored_schedules(self, task: str, limit: int, offset: int) -> list[ScheduleRow]:
        clauses = 'WHERE task = ? AND "key" IS NOT NULL ORDER BY due_at, id LIMIT ? OFFSET ?'
        return self._select(ScheduleRow, clauses, task, limit, offset)

    def due_stored_schedules(self, task: str, by: float, limit: int) -> list[ScheduleRow]:
        clauses = f"s WHERE task = ? AND due_at <= ? AND {STORED_AND_FREE} ORDER BY due_at LIMIT ?"
        return self._select(ScheduleRow, clauses, task, by, limit)

    def schedules_planned_later(self) -> list[ScheduleRow]:
        return self._select(ScheduleRow, "WHERE planned_at > ?", self.now)

    def restore_plans(self) -> None:
        self.execute(
            "UPDATE piggycron_v2_schedules SET due_at = next_slot "
            "WHERE due_at < next_slot AND planned_at <= ?",
            (self.now,),
        )
