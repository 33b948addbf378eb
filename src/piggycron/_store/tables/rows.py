"""Insert, update, delete and select for any kind of row."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, TypeVar

from ..._model.rows import (
    TASK_COLUMNS,
    ItemRow,
    JobRow,
    ProblemRow,
    RunRow,
    ScheduleRow,
    SiteRow,
    TaskRow,
)
from ..connection import Connection, placeholders

Row = TypeVar("Row", JobRow, RunRow, ScheduleRow, ProblemRow, ItemRow, SiteRow)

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


def _columns(kind: Any) -> tuple[str, ...]:
    return TASK_COLUMNS if kind is TaskRow else tuple(kind._fields)


@functools.cache
def _into(kind: Any, length: int) -> str:
    columns = ", ".join(f'"{name}"' for name in _columns(kind)[:length])
    return f"{_HOMES[kind][0]} ({columns})"


@functools.cache
def insert_sql(kind: Any, length: int) -> str:
    return placeholders(_into(kind, length))


@functools.cache
def _identity_sql(kind: Any) -> str:
    return " AND ".join(f"{name} = ?" for name in _columns(kind)[: _HOMES[kind][1]])


@functools.cache
def _update_sql(kind: Any, places: tuple[int, ...]) -> str:
    changes = ", ".join(f'"{_columns(kind)[place]}" = ?' for place in places)
    return f"UPDATE {_HOMES[kind][0]} SET {changes} WHERE {_identity_sql(kind)}"


def key_is(key: str | None) -> tuple[str, tuple[str, ...]]:
    return ('"key" IS NULL', ()) if key is None else ('"key" = ?', (key,))


def among(values: Sequence[object]) -> str:
    return f"IN ({', '.join('?' * len(values))})"


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 500] for start in range(0, len(values), 500))


class Rows:
    def __init__(self, connection: Connection, site: SiteRow, now: float) -> None:
        self.site = site
        self.now = now
        self.short_of_room = False
        self.is_shared = False
        """Whether 0.1.0 can still use the store. It knows of one run for each task."""
        self.execute = connection.execute
        self._connection = connection

    def insert(self, row: Row) -> None:
        self.insert_many(type(row), [row])

    def insert_many(self, kind: type, rows: Sequence[Sequence[object]]) -> None:
        """Rows may be cut short, where the later columns have defaults."""
        if len(rows) == 1:
            self.execute(insert_sql(kind, len(rows[0])), rows[0])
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
