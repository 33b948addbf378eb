"""Scheduled tasks for any WSGI site, without cron, a worker process or a broker."""

import importlib
from typing import TYPE_CHECKING

from ._edge import new_session
from ._scheduler import Scheduler
from ._store import StoreError
from ._task import Task
from ._worker.current import current_run
from ._wsgi import SchedulerMiddleware

if TYPE_CHECKING:
    from ._logging import RunLogHandler
    from ._mail import email_problems
    from ._model.records import Job, Problem, RunRecord, Schedule, TaskStatus
    from ._worker.run import Run
else:
    # Under CGI each request pays for every import, so these wait until they are asked for.
    _HOMES = {"RunLogHandler": "._logging", "email_problems": "._mail", "Run": "._worker.run"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES.get(name, "._model.records"), __name__), name)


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
