"""Scheduled tasks for any WSGI site, without cron, a worker process or a broker."""

from ._middleware import SchedulerMiddleware, new_session
from ._records import Job, Problem, RunRecord, TaskStatus
from ._run import Run, current_run
from ._scheduler import Scheduler
from ._store import StoreError
from ._task import Task

__all__ = [
    "Job",
    "Problem",
    "Run",
    "RunRecord",
    "Scheduler",
    "SchedulerMiddleware",
    "StoreError",
    "Task",
    "TaskStatus",
    "current_run",
    "new_session",
]
