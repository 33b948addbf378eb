"""The handle on a declared task."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Generic, ParamSpec, TypeVar

from ._dispatch import Dispatcher
from ._durations import Duration, parse_duration
from ._ledger import Books, Ledger
from ._records import Job, RunRecord, TaskStatus
from ._spec import Spec
from ._status import read_status
from ._store.rows import JobRow
from ._store.session import KEPT_RUNS, new_id
from ._text import check_count, check_name, to_json

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    """Calling it calls the plain function, with no lock and no record."""

    def __init__(self, spec: Spec, dispatcher: Dispatcher) -> None:
        functools.update_wrapper(self, spec.func, updated=())
        self.name = spec.name
        self._spec = spec
        self._dispatcher = dispatcher
        self._runner = dispatcher.runner

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._spec.func(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"

    def schedule(
        self,
        *,
        at: datetime | None = None,
        after: Duration | None = None,
        key: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Store a one-off job, in place of any with the same key, and return its key."""
        try:
            due_at, delay = _when(at, after)
            if not isinstance(kwargs, Mapping | None):
                raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
            arguments = to_json("kwargs", dict(kwargs or {}))
            if misfit := self._spec.misfit(kwargs or {}):
                raise TypeError(f"kwargs do not fit the function: {misfit}")
            job_id = new_id()
            job_key = job_id if key is None else check_name("key", key)
        except (TypeError, ValueError) as error:
            raise type(error)(f"task {self.name!r}: {error}") from None
        with self._runner.store.session(reuse=True) as db:
            db.connection.make_room()
            with db.transaction(write=True):
                ledger = Ledger(db, self._spec)
                if key is not None and ledger.make_way(key):
                    db.save_task(ledger.row)
                due_at = ledger.now + delay if due_at is None else due_at
                db.add_job(JobRow(self.name, job_key, job_id, due_at, due_at, arguments))
        if due_at < ledger.now + 1:  # the next regular look is soon enough for the others
            self._dispatcher.wake()
        return job_key

    def cancel(self, key: str) -> bool:
        """Remove a one-off job, and say if there was one. A run of it ends at a checkpoint."""
        with self._ledger() as ledger:
            job = ledger.remove(check_name("key", key))
            if job is not None and job.id == ledger.row.running_job:
                ledger.row.flagged = "cancelled"
        return job is not None

    def retry(self, key: str) -> bool:
        """Make a job that failed for good due again, and say if there was one."""
        with self._ledger() as ledger:
            job, now = ledger.db.job(self.name, check_name("key", key)), ledger.now
            if job is None or job.due_at is not None:
                return False
            ledger.db.save_job(job._replace(slot=now, due_at=now, failures=0, error=None))
            return True

    def pause(self) -> None:
        with self._ledger() as ledger:
            ledger.row.paused, ledger.row.forced_key = 1, None

    def resume(self) -> None:
        with self._ledger() as ledger:
            ledger.row.paused, ledger.row.idle_since = 0, ledger.now

    def status(self) -> TaskStatus:
        return read_status(self._runner, self.name)[0]

    def history(self, limit: int = KEPT_RUNS) -> list[RunRecord]:
        """Finished runs, newest first."""
        check_count("limit", limit, least=0)
        with self._runner.store.reading() as db:
            return [RunRecord.of(row) for row in db.runs(self.name, limit)]

    def jobs(self, *, failed: bool = False, limit: int = 100, offset: int = 0) -> list[Job]:
        """One-off jobs that are waiting, soonest first, or those that failed for good."""
        check_count("limit", limit, least=0)
        check_count("offset", offset, least=0)
        with self._runner.store.reading() as db:
            rows = db.one_off_jobs(self.name, failed=failed, limit=limit, offset=offset)
        return [Job.of(row) for row in rows]

    def _request_run(self) -> None:
        with self._ledger() as ledger:
            ledger.request_run()

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        store = self._runner.store
        with store.session() as db, Books(db).open(self._spec) as [ledger]:
            yield ledger
        store.orders += 1
        self._dispatcher.wake()


def _when(at: datetime | None, after: Duration | None) -> tuple[float | None, float]:
    if at is None:
        return None, 0 if after is None else parse_duration("after", after)
    if after is not None:
        raise ValueError("give at= or after=, not both")
    if not isinstance(at, datetime):
        raise TypeError(f"at={at!r} must be a datetime; for a delay use after=")
    if at.utcoffset() is None:
        raise ValueError(f"at={at} is naive; give it a time zone, as in datetime.now(UTC)")
    if not 1970 < at.year < 9999:
        raise ValueError(f"at={at} must be in the years 1971 to 9998")
    return at.timestamp(), 0
