"""Runs a Django task's function as the API prescribes: its context, its signals, its result."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from django.apps import apps
from django.conf import settings

from .._model import transitions, values
from .._model.rows import JobRow, RunRow
from .._model.spec import NO_RETRY, TaskSpec
from .._model.states import JobState, Outcome
from .._model.transitions import Ending
from .._worker.current import current_run
from .._worker.site import Listener
from ._apis import TASK_OPTIONS, api_of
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


class Runner(Listener):
    """The function of the piggycron task that stands for a Django task."""

    keeps_arguments = True

    def __init__(self, task: Any, defaults: Mapping[str, Any] | None = None) -> None:
        self.task = task
        self.defaults = as_json(task, defaults or {})
        """The keyword arguments of the jobs that its declared schedule makes."""
        self.__signature__ = _JobSignature(self._misfit())

    def bind_job(self, **fields: Any) -> inspect.BoundArguments:
        """The call of the function that a job with these fields makes."""
        args = [None] * self.task.takes_context + list(fields.get("args", ()))
        return inspect.signature(self.task.func).bind(*args, **fields.get("kwargs", self.defaults))

    def _misfit(self) -> str | None:
        try:
            self.bind_job()
        except TypeError as error:
            return str(error)
        except NameError:  # annotated with names that come later
            pass
        return None

    def check_schedule(self, options: Mapping[str, Any]) -> None:
        if (options.get("every") or options.get("cron")) and (misfit := self._misfit()):
            raise TypeError(f'{misfit}. A schedule passes only the "args" of its PIGGYCRON entry')

    def __call__(self, **fields: object) -> Any:
        """They are read from the job, with all else that a `TaskResult` tells."""
        run = current_run()
        job, failed = run.control.job, []
        if job.failures:
            with run.control.store.read(background=True) as db:
                failed = failed_runs(db, job)
        result = to_result(self.task, job, failed, self.defaults)
        self._send(api_of(self.task).signals.task_started, result)
        context = [api_of(self.task).base.TaskContext(task_result=result)] * self.task.takes_context
        call = partial(self.task.func, *context, *result.args, **result.kwargs)
        if inspect.iscoroutinefunction(self.task.func):
            from .._worker.progress import wait_for

            [value] = wait_for(run.control, _in_a_list(call))
        else:
            value = call()
        return self._storable(value)

    def _storable(self, value: object) -> Any:
        try:
            values.encode("the result", value := as_json(self.task, value))
        except Exception as error:
            setattr(error, NO_RETRY, True)  # the work is done, and must not be done again
            raise
        return value

    def after_record(self, claimed: JobRow, run: RunRow, ending: Ending) -> None:
        config: Any = apps.get_app_config("piggycron")
        with config.scheduler.dispatcher.site.store.read(background=True) as db:
            # Only a job that is over is dropped, as one with no key is at once.
            job = db.job(run.job) or transitions.settle(
                claimed, run, ending, TaskSpec(run.task), db.now, None
            )
            if job.run != run.number or job.state == JobState.WAITING:  # it is tried again
                return
            result = to_result(self.task, job, failed_runs(db, job), self.defaults)
        finished = api_of(self.task).signals.task_finished
        if job.state == JobState.DONE:
            self._send(finished, result)
            return
        stop = TimeoutError if ending.outcome == Outcome.TIMEOUT else InterruptedError
        try:
            raise ending.error or stop(ending.detail)
        except BaseException:  # Django's own receiver logs the exception that is being handled
            self._send(finished, result)

    def _send(self, signal: Any, result: Any) -> None:
        task = result.task if result.backend in getattr(settings, "TASKS", ()) else self.task
        # Django logs a receiver's error, which must not fail a task or have it run again.
        signal.send_robust(type(task.get_backend()), task_result=result)


async def _in_a_list(call: Callable[[], Awaitable[Any]]) -> list[Any]:
    """So that only `_storable` judges the value."""
    return [await call()]
