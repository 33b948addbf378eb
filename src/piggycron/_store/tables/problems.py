"""The SQL for problems."""

from __future__ import annotations

from ..._model.rows import (
    ProblemRow,
)
from .rows import Rows


class Problems(Rows):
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
