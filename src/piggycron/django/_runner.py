"""Runs a Django task's function as the API prescribes: its context, its signals, its result."""

from __future__ import annotations

import inspect
import time
from collections.abc import Mapping
from typing import Any

from django.apps import apps
from django.conf import settings

from .._model import transitions, values
from .._model.spec import NO_RETRY
from .._model.states import JobState, Outcome
from .._model.transitions import Ending
from .._system.log import logger
from .._worker.current import current_run
from .._worker.errors import describe_error, ends_process, is_clean_exit
from .._worker.queue import TaskQueue
from .._worker.scopes import Stop
from ._apis import TASK_OPTIONS, api_of
from ._context import use_site_prefix
from ._results import as_json, failed_runs, to_result

_FIELDS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("args", "kwargs", "enqueued_at", "queue", "backend", "run_after")
]


class _JobSignature(inspect.Signature):
    """What a job's kwargs hold. Its errors are for someone who makes a job by hand."""

    def __init__(self, misfit: str | None) -> None:
        """`misfit` says why the function cannot do without arguments, if it cannot."""
        super().__init__(_FIELDS)
        self._misfit = misfit

    def bind(self, /, *args: Any, **fields: Any) -> inspect.BoundArguments:
        if fields.keys() - self.parameters.keys():
            raise TypeError('give a Django task\'s arguments as {"args": [...], "kwargs": {...}}')
        if self._misfit and fields.keys().isdisjoint(("args", "kwargs")):
            raise TypeError(self._misfit)
        return super().bind(*args, **fields)


def options_of(task: Any) -> dict[str, Any]:
    """Those of ours that `@task(...)` was given."""
    given = {option: getattr(task, option, None) for option in TASK_OPTIONS}
    return {option: value for option, value in given.items() if value is not None}


class Runner:
    """The function of the piggycron task that stands for a Django task."""

    def __init__(self, task: Any, defaults: Mapping[str, Any] | None = None) -> None:
        self.task = task
        self.defaults = as_json(task, defaults or {})
        """The keyword arguments of the jobs that its declared schedule makes."""
        self.__signature__ = _JobSignature(self._misfit())

    def _misfit(self) -> str | None:
        try:
            context = [None] * self.task.takes_context
            inspect.signature(self.task.func).bind(*context, **self.defaults)
        except TypeError as error:
            return str(error)
        except NameError:  # annotated with names that come later
            pass
        return None

    def check_schedule(self, options: Mapping[str, Any]) -> None:
        if (options.get("every") or options.get("cron")) and (misfit := self._misfit()):
            raise TypeError(f'{misfit}. A schedule passes only the "args" of its PIGGYCRON entry')

    def __call__(self, **fields: object) -> Any:
        """The attempt reads them from its job, with all else that a `TaskResult` tells."""
        attempt = _Attempt(self)
        attempt.announce()
        try:
            value = attempt.call()
        except BaseException as error:
            attempt.fail(error)
            raise
        return attempt.succeed(value)


class _Attempt:
    def __init__(self, runner: Runner) -> None:
        config: Any = apps.get_app_config("piggycron")
        site, run = config.scheduler.dispatcher.site, current_run()
        self._runner, self._spec = runner, site.spec(run.task)
        self._api = api_of(runner.task)
        self._control = run.control
        with site.store.read(background=True) as db:
            # Jobs with one key run one at a time, so this is ours.
            jobs = db.jobs_with_key(run.task, run.key)
            [self._job] = [job for job in jobs if job.state == JobState.RUNNING]
            self._run: Any = db.run(run.task, self._job.run)
            self._failed = failed_runs(db, self._job)
            schedule = TaskQueue(db, self._spec).schedule_of(self._job)
            self._next_slot = transitions.due_at(schedule, db.now) if schedule else None
            self._clock_offset = db.now - time.monotonic()
        self._result = to_result(runner.task, self._job, self._failed, runner.defaults)

    def announce(self) -> None:
        self._send(self._api.signals.task_started, self._result)

    def call(self) -> Any:
        if inspect.iscoroutinefunction(self._result.task.func):
            from .._worker.progress import wait_for

            # Only the function is awaited, so that no receiver's time can get it cancelled.
            [value] = wait_for(self._control, self._await_function())
        else:
            value = self._call_function()
        if self._control.stopped is not None:  # it stands, though the function caught it
            raise self._control.stopped
        return value

    def _call_function(self) -> Any:
        result = self._result
        context = [self._api.base.TaskContext(task_result=result)] * result.task.takes_context
        return result.task.func(*context, *result.args, **result.kwargs)

    async def _await_function(self) -> list[Any]:
        """The value comes in a list, so that only `succeed` judges it."""
        use_site_prefix()  # asgiref hides that of the run's thread from the app's loop
        return [await self._call_function()]

    def succeed(self, value: object) -> Any:
        try:
            value = as_json(self._runner.task, value)
            encoded = values.encode("the result", value)
        except Exception as error:
            setattr(error, NO_RETRY, True)  # the work is done, and must not be done again
            self.fail(error)
            raise
        self._end(Ending(Outcome.OK, "", result=encoded))
        return value

    def fail(self, error: BaseException) -> None:
        if ends_process(error):
            return
        error = self._control.stopped or error  # an async task knows a stop only as a cancellation
        if is_clean_exit(error):
            self._end(Ending(Outcome.OK, ""))
        elif isinstance(error, Stop):
            self._end(Ending(error.outcome, str(error)))
        else:
            self._end(Ending(Outcome.FAILED, describe_error(error), error=error))

    def _end(self, ending: Ending) -> None:
        """Signal what is about to be recorded, unless the job will be tried again."""
        now = time.monotonic() + self._clock_offset
        job = transitions.settle(self._job, self._run, ending, self._spec, now, self._next_slot)
        if job.state != JobState.WAITING:
            result = to_result(self._runner.task, job, self._failed, self._runner.defaults)
            self._send_finished(result)

    def _send_finished(self, result: Any) -> None:
        """The outcome is settled, so not even a receiver's exit or checkpoint may change it."""
        stopped = self._control.stopped
        try:
            self._send(self._api.signals.task_finished, result)
        except BaseException as error:
            if ends_process(error):
                raise
            logger().exception("task %r: a receiver of task_finished failed", self._spec.name)
        self._control.stopped = stopped

    def _send(self, signal: Any, result: Any) -> None:
        task = (
            result.task if result.backend in getattr(settings, "TASKS", ()) else self._runner.task
        )
        # Django logs a receiver's error, which must not fail a task or have it run again.
        signal.send_robust(type(task.get_backend()), task_result=result)
