"""The SQL for jobs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._model.rows import (
    JobRow,
)
from ..._model.states import JobState, Wait
from .rows import Rows, among, chunks, key_is

_PRIORITIES_BY_INDEX = 10
_JOBS_AT_ONCE = 20
_STATES = {state.value: state for state in JobState}
_WAITS = {wait.value: wait for wait in Wait}
_STATE_AT = JobRow._fields.index("state")

# Jobs with one key run one after another, and one that was replaced while it ran finishes first.
STARTABLE = """j.state = 'waiting' AND (SELECT COUNT(*) FROM piggycron_v2_jobs r
    WHERE r.task = j.task AND r."key" = j."key"
    AND (r.state = 'running' OR r.replaced > j.replaced)) = 0"""

_ENDED = "FROM piggycron_v2_jobs WHERE state IN ('done', 'cancelled') AND task = ?"
_LATEST_FIRST = "ORDER BY ended_at DESC, id DESC"

EndedAt = tuple[float, str]
"""A job's place among those that are over: when it ended, and its id."""


class Jobs(Rows):
    def _jobs(self, clauses: str, *values: object) -> list[JobRow]:
        at = _STATE_AT
        return [
            JobRow._make((*row[:at], _STATES[row[at]], _WAITS[row[at + 1]], *row[at + 2 :]))
            for row in self.execute(f"SELECT * FROM piggycron_v2_jobs j {clauses}", values)
        ]

    def job(self, job_id: str) -> JobRow | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def jobs_with_ids(self, ids: Sequence[str]) -> dict[str, JobRow]:
        return {job.id: job for job in self._jobs(f"WHERE id {among(ids)}", *ids)}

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
        clause, values = key_is(key)
        return sorted(self._jobs(f"WHERE task = ? AND {clause}", task, *values))

    def jobs_known_as(self, task: str, key: str) -> list[JobRow]:
        """A job with no key goes by its id. The one that the key now stands for comes last."""
        jobs = self.jobs_with_key(task, key)
        jobs = jobs or self._jobs('WHERE id = ? AND task = ? AND "key" IS NULL', key, task)
        return sorted(jobs, key=lambda job: not job.replaced)

    def jobs_with_keys(self, task: str, keys: Sequence[str]) -> Iterator[JobRow]:
        for chunk in chunks(keys):
            yield from self._jobs(f'WHERE task = ? AND "key" {among(chunk)}', task, *chunk)

    def jobs_in(self, task: str, state: JobState, limit: int, offset: int = 0) -> list[JobRow]:
        # A declared schedule's job waits as a part of its schedule.
        listed = 'AND NOT ("key" IS NULL AND is_slot = 1)' * (state == JobState.WAITING)
        clauses = f"WHERE state = ? AND task = ? {listed} ORDER BY due_at, id LIMIT ? OFFSET ?"
        return self._jobs(clauses, state, task, limit, offset)

    def first_waiting_job(self, task: str) -> JobRow | None:
        clauses = "WHERE state = 'waiting' AND task = ? ORDER BY due_at, id LIMIT 1"
        return next(iter(self._jobs(clauses, task)), None)

    def half_done_jobs(self, task: str) -> Iterator[JobRow]:
        """Oldest first, and a few at a time, since their arguments may be large."""
        rows = self.execute(
            "SELECT id FROM piggycron_v2_jobs WHERE state IN ('running', 'waiting', 'failed') "
            "AND task = ? AND resumable = 1",
            (task,),
        )
        ids = sorted(job_id for (job_id,) in rows)
        for start in range(0, len(ids), _JOBS_AT_ONCE):
            yield from sorted(self.jobs_with_ids(ids[start : start + _JOBS_AT_ONCE]).values())

    def due_jobs(self, task: str, by: float, limit: int) -> list[JobRow]:
        """Highest priority first. One priority at a time, so that no backlog has to be sorted."""
        jobs: list[JobRow] = []
        priority, due = 2**31 - 1, f"WHERE task = ? AND due_at <= ? AND {STARTABLE} AND priority"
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

    def ended_job_behind(self, task: str, count: int) -> EndedAt | None:
        """The one that ended before the latest `count` did."""
        [(total,)] = self.execute(f"SELECT COUNT(*) {_ENDED}", (task,))
        if total <= count:
            return None
        # From the old end, since the engine holds in memory all that it skips.
        sql = f"SELECT ended_at, id {_ENDED} ORDER BY ended_at, id LIMIT 1 OFFSET ?"
        return next(iter(self.execute(sql, (task, total - count - 1))), None)

    def large_ended_jobs(self, task: str, size: int, limit: int) -> list[tuple[EndedAt, int, int]]:
        """Latest first, each with the size of its arguments and of its result."""
        rows = self.execute(
            f"SELECT ended_at, id, LENGTH(kwargs), LENGTH(COALESCE(result, '')) {_ENDED} "
            f"AND (LENGTH(kwargs) > ? OR LENGTH(result) > ?) {_LATEST_FIRST} LIMIT ?",
            (task, size, size, limit),
        )
        return [((at, job), arguments, result) for at, job, arguments, result in rows]

    def delete_some_ended_jobs(self, task: str, through: EndedAt, limit: int) -> bool:
        """Says whether any may be left."""
        sql = f"SELECT id {_ENDED} AND ended_at <= ? AND (ended_at < ? OR id <= ?) LIMIT ?"
        if ids := [job for (job,) in self.execute(sql, (task, through[0], *through, limit))]:
            # Always as many, since the driver keeps each statement that it has prepared.
            padded = ids + ids[-1:] * (limit - len(ids))
            self.execute(f"DELETE FROM piggycron_v2_jobs WHERE id {among(padded)}", padded)
        return len(ids) == limit

    def forget_arguments(self, ids: Sequence[str]) -> None:
        self.execute(f"UPDATE piggycron_v2_jobs SET kwargs = '{{}}' WHERE id {among(ids)}", ids)

    def tasks_with_jobs_ended_before(self, before: float) -> list[str]:
        rows = self.execute(
            "SELECT DISTINCT task FROM piggycron_v2_jobs "
            "WHERE state IN ('done', 'cancelled') AND ended_at < ?",
            (before,),
        )
        return [task for (task,) in rows]
