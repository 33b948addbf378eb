"""Store format 2. Columns are in the order of the classes in `_model/rows.py`."""

from __future__ import annotations

from .connection import Connection

VERSION = 2

_COUNT = "INTEGER NOT NULL DEFAULT 0"

# {key} and {word} are long and short text that is compared exactly.
_TABLES = {
    # These two are shared with format 1, whose workers read the version and may save progress.
    "site": "version INTEGER NOT NULL PRIMARY KEY",
    "progress": """
        job {key} NOT NULL, name {key} NOT NULL, state {key} NOT NULL, value {text},
        PRIMARY KEY (job, name)""",
    "v2_site": """
        secret {word} NOT NULL PRIMARY KEY, created_at {time} NOT NULL, paused {count},
        looked_at {time}, look_mode {word}, tidied_at {time} NOT NULL, clock_peak {time},
        starved_at {time}""",
    "v2_tasks": """
        name {key} NOT NULL PRIMARY KEY, paused {count}, resumed_at {time} NOT NULL,
        forced_job {word}, reported {text} NOT NULL, runs BIGINT NOT NULL, waiting_jobs {count},
        failed_jobs {count}, stored_schedules {count}, doubts {count}, last_started {time},
        last_ended {time}, last_outcome {word}, last_success {time}, success_begun_at {time},
        retrying_jobs {count}, slot_failed {count},
        rate_until {time} NOT NULL, declared_at {time} NOT NULL, untidy BIGINT NOT NULL""",
    "v2_schedules": """
        id {word} NOT NULL PRIMARY KEY, task {key} NOT NULL, "key" {key}, rule {text} NOT NULL,
        next_slot {time} NOT NULL, due_at {time} NOT NULL, planned_at {time} NOT NULL,
        kwargs {text} NOT NULL, priority {count}, success_begun_at {time}""",
    "v2_jobs": """
        id {word} NOT NULL PRIMARY KEY, task {key} NOT NULL, "key" {key}, kwargs {text} NOT NULL,
        priority {count}, slot {time} NOT NULL, due_at {time} NOT NULL, is_slot {count},
        state {word} NOT NULL DEFAULT 'waiting', wait {word} NOT NULL DEFAULT 'start',
        failures {count}, idle_kills {count}, resumable {count}, replaced {count},
        cancel_asked {count}, run BIGINT NOT NULL DEFAULT 0, begun_at {time}, started_at {time},
        progressed_at {time}, ended_at {time}, progress {text}, result {text}, error {text},
        error_type {text}""",
    "v2_runs": """
        task {key} NOT NULL, number BIGINT NOT NULL, job {word} NOT NULL, "key" {key},
        arguments {text} NOT NULL, "lock" {count}, slot {time} NOT NULL, attempt {count},
        "trigger" {word} NOT NULL, started_at {time} NOT NULL, outcome {word} NOT NULL,
        progressed_at {time}, progress {text}, duration {time}, detail {text} NOT NULL,
        log {text} NOT NULL, PRIMARY KEY (task, number)""",
    "v2_problems": """
        id {word} NOT NULL PRIMARY KEY, task {key} NOT NULL, kind {word} NOT NULL, "key" {key},
        detail {text} NOT NULL, found_at {time} NOT NULL, calls_left {count},
        call_at {time} NOT NULL, needs_person {count}""",
    # The latest starts under each of a task's rates.
    "v2_starts": """
        task {key} NOT NULL, rate {word} NOT NULL, number BIGINT NOT NULL, at {time} NOT NULL,
        PRIMARY KEY (task, rate, number)""",
    # What a built-in remembers from one job to the next.
    "v2_memos": """
        task {key} NOT NULL, name {key} NOT NULL, value {text} NOT NULL,
        PRIMARY KEY (task, name)""",
}
_INDEXES = {
    "v2_jobs": {
        "by_time": "state, task, due_at, id",
        "by_priority": "state, task, priority, due_at, id",
        "by_key": 'task, "key"',
    },
    "v2_schedules": {"by_time": "task, due_at", "by_key": '"key", task'},
    "v2_problems": {"by_call": "calls_left, call_at"},
}


def create_tables(connection: Connection) -> None:
    """MySQL commits each statement by itself, so any of them may have been run before."""
    for table, columns in _TABLES.items():
        name, body = f"piggycron_{table}", columns.format(count=_COUNT, **connection.types)
        indexes = {f"{name}_{index}": on for index, on in _INDEXES.get(table, {}).items()}
        if connection.indexes_go_in_table:
            body += "".join(f", INDEX {index} ({on})" for index, on in indexes.items())
            indexes = {}
        connection.execute(f"CREATE TABLE IF NOT EXISTS {name} ({body}) {connection.table_options}")
        if table == "site":  # wait for writers here, since making an index would deadlock with them
            connection.execute(f"SELECT 1 FROM {name} {connection.site_lock}")
        for index, on in indexes.items():
            only = "WHERE state = 'waiting'" if index.endswith("by_priority") else ""
            connection.execute(f"CREATE INDEX IF NOT EXISTS {index} ON {name} ({on}) {only}")
