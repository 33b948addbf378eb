"""Scheduled tasks for any WSGI site, without cron, a worker process or a broker."""

from ._edge import new_session
from ._logging import RunLogHandler
from ._mail import email_problems
from ._model.records import Job, Problem, RunRecord, Schedule, TaskStatus
from ._scheduler import Scheduler
from ._store import StoreError
from ._task import Task
from ._worker.run import Run, current_run
from ._wsgi import SchedulerMiddleware

__all__ = [
    "Job",
    "Problem",
    "Run",
    "RunLogHandler",
    "RunRecord",
    "Schedule",
    "Scheduler",
    "SchedulerMiddleware",
    "StoreError",
    "Task",
    "TaskStatus",
    "current_run",
    "email_problems",
    "new_session",
]
