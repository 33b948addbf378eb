"""Store a job when Django's transaction commits, and report it if that fails."""

from __future__ import annotations

import time
from typing import Any

from django.core.signals import request_finished
from django.db import connections

from .._model import values
from .._model.records import Problem
from .._model.requests import RequestChecker
from .._model.rows import ProblemRow, new_id
from .._model.states import ProblemKind
from .._model.text import storable
from .._store import StoreError
from .._system.log import logger
from .._task import Task
from .._worker.queue import TaskQueue
from .apps import site_scheduler

_RECORD_EVERY = 5.0


def schedule_on_commit(task: Task[..., Any], **arguments: Any) -> str:
    """`task.schedule(**arguments)` once the open transactions have committed. Gives the key.

    Wrong arguments raise at once. With no transaction open, so does a store that is down.
    """
    transactions = [c for c in connections.all(initialized_only=True) if _is_in_transaction(c)]
    if not transactions:
        return task.schedule(**arguments)
    scheduler = site_scheduler()
    spec = scheduler.dispatcher.site.spec(task.name)
    request = RequestChecker(spec, scheduler.timezone).check_one(arguments)
    # The caller may go on to change what it passed.
    job = {**arguments, "key": request.key or new_id(), "kwargs": values.decode(request.kwargs)}
    callback = _AfterCommit(task, job, len(transactions))
    for connection in transactions:
        connection.on_commit(callback)
    return str(job["key"])


def _is_in_transaction(connection: Any) -> bool:
    """The one that a TestCase wraps each test in never commits, and is not the site's own."""
    return any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def uncommitted_job(key: str) -> dict[str, Any] | None:
    """The arguments of a job that waits for one of this thread's transactions."""
    for connection in connections.all(initialized_only=True):
        for _, callback, *_ in connection.run_on_commit:
            if isinstance(callback, _AfterCommit) and callback.job["key"] == key:
                return dict(callback.job)
    return None


class _AfterCommit:
    def __init__(self, task: Task[..., Any], job: dict[str, Any], commits: int) -> None:
        self.task, self.job, self._commits_left = task, job, commits

    def __call__(self) -> None:
        self._commits_left -= 1
        if self._commits_left:
            return
        try:
            self.task.schedule(**self.job)
        except StoreError as error:  # the visitor's change is made, so an error page would lie
            arguments = values.preview(values.encode("kwargs", self.job["kwargs"]), 2000)
            detail = f"its job could not be stored, and is lost: {error}\nArguments: {arguments}"
            _losses.report(Problem(self.task.name, ProblemKind.IN_DOUBT, self.job["key"], detail))


class _Losses:
    """The log and `on_problem` hear at once. The page and the health URL do when they can."""

    def __init__(self) -> None:
        self._unrecorded: list[tuple[Problem, bool]] = []
        self._next_try = 0.0

    def report(self, problem: Problem) -> None:
        logger().error("%s\n%s", problem, problem.detail.rpartition("\n")[2])
        hook, was_heard = site_scheduler().dispatcher.site.on_problem, False
        try:
            if hook is not None:
                hook(problem)
                was_heard = True
        except Exception:
            logger().exception("on_problem failed while reporting: %s", problem)
        self._unrecorded.append((problem, was_heard))
        request_finished.connect(self._record)

    def _record(self, **signal: object) -> None:
        if not self._unrecorded or time.monotonic() < self._next_try:
            return
        site, losses = site_scheduler().dispatcher.site, self._unrecorded
        self._unrecorded = []
        try:
            with site.store.write(patience=0.1) as db:
                for problem, was_heard in losses:
                    with TaskQueue(db, site.spec(problem.task)) as queue:
                        facts = (problem.key, storable(problem.detail, 8000), db.now)
                        row = (problem.task, ProblemKind.IN_DOUBT, *facts, int(not was_heard))
                        db.insert(ProblemRow(new_id(), *row, db.now, needs_person=1))
                        queue.row.doubts += 1
        except StoreError:
            self._unrecorded += losses
            self._next_try = time.monotonic() + _RECORD_EVERY


_losses = _Losses()
