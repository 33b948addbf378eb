"""The SQL for runs."""

from __future__ import annotations

from ..._model.rows import (
    RunRow,
)
from ..._model.states import Outcome
from .rows import Rows, key_is

KEPT_RUNS = 100
_PRUNED_TOGETHER = 50


class Runs(Rows):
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
        clause, values = key_is(key)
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
