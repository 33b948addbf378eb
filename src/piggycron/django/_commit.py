"""Store a job when Django's transaction commits."""

from __future__ import annotations

from typing import Any

from django.db import connections

from .._model import values
from .._model.requests import RequestChecker
from .._model.rows import new_id
from .._task import Task
from .apps import site_scheduler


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
    """One whose commit Django will tell us of."""
    # A site without autocommit commits by hand, and Django then calls no callback.
    if not (connection.settings_dict["AUTOCOMMIT"] or connection.commit_on_exit):
        return False
    # The one that a TestCase wraps each test in never commits, and is not the site's own.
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
        if not self._commits_left:
            self.task.schedule(**self.job)
