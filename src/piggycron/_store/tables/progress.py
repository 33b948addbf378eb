"""The SQL for what work leaves for later: steps and items, starts under a rate, and memos."""

from __future__ import annotations

from typing import Any

from ..._model.rows import (
    ItemRow,
)
from ..._model.states import ItemState
from .rows import Rows

_SITE = ""
"""In place of a task's name, for the memos of the whole site."""


class Progress(Rows):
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

    def memo(self, task: str, name: str) -> str | None:
        sql = "SELECT value FROM piggycron_v2_memos WHERE task = ? AND name = ?"
        return next((value for (value,) in self.execute(sql, (task, name))), None)

    def save_memo(self, task: str, name: str, value: str | None) -> None:
        self.execute("DELETE FROM piggycron_v2_memos WHERE task = ? AND name = ?", (task, name))
        if value is not None:
            self.execute("INSERT INTO piggycron_v2_memos VALUES (?, ?, ?)", (task, name, value))
