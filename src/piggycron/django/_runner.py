"""Runs a Django task's function as the API prescribes: its context, its signals, its result."""

from __future__ import annotations

import inspect
import time
from collections.abc import Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings

from .._model import transitions, values
from .._model.spec import NO_RETRY
from .._model.states import JobState, Outcome
from .._model.transitions import Ending
from .._worker.control import Stop
from .._worker.current import current_run
from .._worker.errors import describe_error, is_clean_exit
from .._worker.queue import TaskQueue
from ._apis import TASK_OPTIONS, api_of
from ._results import as_json, failed_runs, to_result

# What a job's kwargs hold.
_ARGS, *_OTHERS = (
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("args", "kwargs", "enqueued_at", "queue", "backend", "run_after")
)
_FIELDS = inspect.Signature([_ARGS, *_OTHERS])
_FIELDS_WITH_ARGS = inspect.Signature([_ARGS.replace(default=_ARGS.empty), *_OTHERS])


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
        # So that a job with no arguments, as by "run now", is refused if the function needs some.
        self.__signature__ = _FIELDS_WITH_ARGS if self._misfit() else _FIELDS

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
        if inspect.iscoroutinefunction(self.task.func):
            return self._await(attempt)
        attempt.announce()
        try:
            value = attempt.call()
        except BaseException as error:
            attempt.fail(error)
            raise
        return attempt.succeed(value)

    async def _await(self, attempt: _Attempt) -> Any:
        await sync_to_async(attempt.announce)()  # receivers may use the ORM
        try:
            value = await attempt.call()
        except BaseException as error:
            await sync_to_async(attempt.fail)(error)
            raise
        return await sync_to_async(attempt.succeed)(value)


class _Attempt:
    def __init__(self, runner: Runner) -> None:
        config: Any = apps.get_app_config("piggycron")
        site, run = config.scheduler.dispatcher.site, current_run()
        self._runner, self._spec = runner, site.spec(run.task)
        self._api = api_of(runner.task)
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
        result = self._result
        context = [self._api.base.TaskContext(task_result=result)] * result.task.takes_context
        return result.task.func(*context, *result.args, **result.kwargs)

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
        if is_clean_exit(error):
            self._end(Ending(Outcome.OK, ""))
        elif isinstance(error, Stop):
            self._end(Ending(error.outcome, str(error)))
        elif isinstance(error, Exception | SystemExit):
            self._end(Ending(Outcome.FAILED, describe_error(error), error=error))

    def _end(self, ending: Ending) -> None:
        """Signal what is about to be recorded, unless the job will be tried again."""
        now = time.monotonic() + self._clock_offset
        job = transitions.settle(self._job, self._run, ending, self._spec, now, self._next_slot)
        if job.state != JobState.WAITING:
            result = to_result(self._runner.task, job, self._failed, self._runner.defaults)
            self._send(self._api.signals.task_finished, result)

    def _send(self, signal: Any, result: Any) -> None:
        task = (
            result.task if result.backend in getattr(settings, "TASKS", ()) else self._runner.task
        )
        # Django logs a receiver's error, which must not fail a task or have it run again.
        signal.send_robust(type(task.get_backend()), task_result=result)
