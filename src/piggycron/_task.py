"""The handle on a declared task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from ._dispatch.dispatcher import Dispatcher
from ._model.durations import Duration
from ._model.rows import new_id
from ._model.spec import TaskSpec, naming_task
from ._model.states import JobState
from ._model.text import check_count, check_name
from ._store import KEPT_RUNS, StoreError
from ._worker.queue import TaskQueue
from ._worker.site import edit_task

if TYPE_CHECKING:
    from ._model.records import Job, Problem, RunRecord, Schedule, TaskStatus
    from ._model.requests import JobRequest, RequestChecker

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Task(Generic[P, R]):
    """Calling it calls the plain function, with no lock and no record."""

    def __init__(self, spec: TaskSpec, dispatcher: Dispatcher) -> None:
        if spec.func is not None:
            functools.update_wrapper(self, spec.func, updated=())
        self.name = spec.name
        self._dispatcher = dispatcher
        self._site = dispatcher.site

    @property
    def _spec(self) -> TaskSpec:
        return self._site.spec(self.name)

    @property
    def _checker(self) -> RequestChecker:
        from ._model.requests import RequestChecker

        return RequestChecker(self._spec, self._site.zone)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._spec.func is None:
            raise TypeError(self._spec.why_not_runnable())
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
        priority: int = 0,
        every: Duration | None = None,
        cron: str | None = None,
        timezone: str | tzinfo | None = None,
    ) -> str:
        """Store a one-off job, or with `every` or `cron` a schedule, and return its key.

        It takes the place of any job or schedule of this task that has the same key.
        """
        job = {"at": at, "after": after, "key": key, "kwargs": kwargs, "priority": priority}
        rule = {"every": every, "cron": cron, "timezone": timezone}
        return self._store([self._checker.check_one({**job, **rule})])[0]

    def schedule_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[str]:
        """Each job is a dict of `schedule`'s arguments. All are stored, or none."""
        requests = self._checker.check_many(jobs)
        return self._store(requests) if requests else []

    def _store(self, requests: list[JobRequest]) -> list[str]:
        from ._worker import orders

        try:
            with self._site.store.write() as db, TaskQueue(db, self._spec) as queue:
                keys, first_due_in = orders.schedule(queue, requests)
        except StoreError as error:
            if not (self._site.excuse_loss and self._site.excuse_loss(self.name, requests, error)):
                raise
            return [request.key or new_id() for request in requests]
        self._dispatcher.job_is_due_in(first_due_in)
        return keys

    def cancel(self, key: str) -> bool:
        """End a job or a stored schedule, and say if there was one. A run ends at a checkpoint."""
        from ._worker import orders

        key = self._key(key)
        if self._site.outbox is not None:  # the job may be committed, and not stored yet
            self._site.outbox.sweep(is_due=True)
        return self._order(functools.partial(orders.cancel, key=key))

    def retry(self, key: str) -> bool:
        """Make a job that failed for good due again, and say if there was one."""
        from ._worker import orders

        return self._order(functools.partial(orders.retry, key=self._key(key)))

    def run_now(self) -> None:
        """Have the task run next, even if it is paused. A half-done job is taken up."""
        from ._worker import orders

        if reason := self._spec.why_not_runnable():
            raise TypeError(reason)
        self._order(orders.run_now)

    def doubts(self) -> list[Problem]:
        """Work that may or may not have been done, until it is dismissed. Oldest first."""
        from ._model.records import Problem

        with self._site.store.read() as db:
            return [Problem.of(row) for row in db.doubts(self.name, 10**9)]

    def dismiss_doubts(self) -> int:
        """Say that the task's work in doubt has been checked. Returns how much there was."""
        from ._worker import orders

        return self._order(orders.dismiss_doubts)

    def pause(self) -> None:
        from ._worker import orders

        self._order(orders.pause)

    def resume(self) -> None:
        from ._worker import orders

        self._order(orders.resume)

    def _order(self, change: Callable[[TaskQueue], T]) -> T:
        store = self._site.store
        result = edit_task(store, self._spec, change, background=False)
        store.orders += 1
        self._dispatcher.gate.wake()
        return result

    def status(self) -> TaskStatus:
        from ._worker.status import read_status

        return read_status(self._site, self.name)[0]

    def history(self, limit: int = KEPT_RUNS) -> list[RunRecord]:
        """Finished runs, newest first."""
        from ._model.records import RunRecord

        self._check_page(limit, 0)
        with self._site.store.read() as db:
            return [RunRecord.of(row) for row in db.finished_runs(self.name, limit)]

    def job(self, key: str) -> Job | None:
        """The job with this key, also once it has ended. Of a stored schedule, its latest."""
        from ._model.records import Job
        from ._worker.status import read_job

        row = read_job(self._site, self._spec, self._key(key))
        return row and Job.of(row)

    def jobs(self, *, failed: bool = False, limit: int = 100, offset: int = 0) -> list[Job]:
        """Jobs that are waiting, soonest first, or those that failed for good."""
        from ._model.records import Job

        self._check_page(limit, offset)
        with self._site.store.read() as db:
            rows = db.jobs_in(
                self.name, JobState.FAILED if failed else JobState.WAITING, limit, offset
            )
        return [Job.of(row) for row in rows]

    def schedules(self, *, limit: int | None = None, offset: int = 0) -> list[Schedule]:
        """The stored schedules, soonest first."""
        from ._model.records import Schedule

        self._check_page(limit := 10**9 if limit is None else limit, offset)
        with self._site.store.read() as db:
            rows = db.stored_schedules(self.name, limit, offset)
        return [Schedule.of(row) for row in rows]

    def _key(self, key: object) -> str:
        with naming_task(self.name):
            return check_name("key", key)

    def _check_page(self, limit: int, offset: int) -> None:
        with naming_task(self.name):
            check_count("limit", limit, least=0)
            check_count("offset", offset, least=0)
