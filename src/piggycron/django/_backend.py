"""The backend for Django's tasks."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.core import checks
from django.utils import timezone

from .._model import values
from .._model.rows import JobRow
from .._model.text import LONGEST_NAME
from .._scheduler import Scheduler
from .._worker.status import read_job
from ._apis import api_of, calling_api, default_api
from ._commit import schedule_on_commit, waiting_job
from ._registry import registry
from ._results import as_json, failed_runs, id_prefix, new_result_id, to_result
from ._runner import Runner
from .apps import site_config, site_scheduler

if TYPE_CHECKING:
    from django.tasks.backends.base import BaseTaskBackend
else:
    BaseTaskBackend = default_api().backend_class


class TaskBackend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._api = calling_api()
        self._api.backend_class.register(TaskBackend)
        self.task_class = self._api.task_class

    def validate_task(self, task: Any) -> None:
        """Django calls this for each task that is made, which is how we hear of them."""
        api = api_of(task)
        api.backend_class.validate_task(self, task)
        try:
            registry.note(task)
        except (TypeError, ValueError) as error:
            raise api.invalid_task(str(error)) from None

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        name, priority, now = task.module_path, int(task.priority), timezone.now()
        call = {"args": as_json(task, args), "kwargs": as_json(task, kwargs), "enqueued_at": now}
        call |= {"queue": task.queue_name, "backend": self.alias, "run_after": task.run_after}
        key, at = new_result_id(name), _start_time(task.run_after)
        schedule_on_commit(
            site_scheduler().tasks[name], key=key, kwargs=call, priority=priority, at=at
        )
        result = to_result(task, _unstored_row(name, key, values.encode("kwargs", call), priority))
        api_of(task).signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        is_id = isinstance(result_id, str) and result_id.isprintable()
        if is_id and len(result_id) <= LONGEST_NAME:
            scheduler = site_scheduler()
            if result := _stored_result(scheduler, result_id):
                return result
            unstored = _unstored_result(scheduler, result_id)
            # It may have been moved since the first reading.
            if result := _stored_result(scheduler, result_id) or unstored:
                return result
        raise self._api.no_result(result_id)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        found: list[checks.CheckMessage] = []
        place = f"TASKS[{self.alias!r}]"
        if not apps.is_installed("piggycron.django"):
            hint = 'Add "piggycron.django" to INSTALLED_APPS.'
            found.append(checks.Error(f"{place} needs piggycron's app.", hint, id="piggycron.E003"))
        if self.options:
            hint = 'Put a task\'s options in PIGGYCRON["tasks"], under its dotted path.'
            found.append(checks.Error(f"{place} takes no OPTIONS.", hint, id="piggycron.E004"))
        return found


def _start_time(run_after: datetime | None) -> datetime | None:
    """A time that has passed means now: the job is neither overdue nor ahead of the others."""
    if run_after is None:
        return None
    if timezone.is_naive(run_after):
        run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
    return run_after if run_after > datetime.now(run_after.tzinfo) else None


def _unstored_row(name: str, key: str, kwargs: str, priority: int) -> JobRow:
    return JobRow(key, name, key, kwargs, priority, 0.0, 0.0)


def _tasks_of(scheduler: Scheduler, result_id: str) -> Iterator[str]:
    """The names that fit the id: of tasks declared here, and then of any in the store."""
    declared = list(scheduler.tasks)
    yield from (name for name in declared if result_id.startswith(id_prefix(name)))
    with scheduler.dispatcher.site.store.read() as db:
        others = db.views().keys() - declared
    for name in others:
        if result_id.startswith(id_prefix(name)):
            yield scheduler.find(name).name  # which imports it


def _stored_result(scheduler: Scheduler, result_id: str) -> Any:
    found = (_read_result(scheduler, name, result_id) for name in _tasks_of(scheduler, result_id))
    return next(filter(None, found), None)


def _read_result(scheduler: Scheduler, name: str, result_id: str) -> Any:
    site = scheduler.dispatcher.site
    spec = site.spec(name)
    if not isinstance(runner := spec.func, Runner):
        return None
    own_key = result_id.removeprefix(id_prefix(name))
    if job := read_job(site, spec, result_id) or (own_key and read_job(site, spec, own_key)):
        failed = []
        if job.failures:
            with site.store.read() as db:
                failed = failed_runs(db, job)
        return to_result(runner.task, job, failed, runner.defaults)
    return None


def _unstored_result(scheduler: Scheduler, result_id: str) -> Any:
    site = scheduler.dispatcher.site
    if entry := waiting_job(result_id) or site_config().outbox.find(result_id):
        site.look_for([] if entry.task in site.specs else [entry.task])
        if isinstance(runner := site.spec(entry.task).func, Runner):
            row = _unstored_row(entry.task, result_id, entry.request.kwargs, entry.request.priority)
            return to_result(runner.task, row)
    return None
