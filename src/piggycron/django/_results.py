"""A job as a Django `TaskResult`."""

from __future__ import annotations

import dataclasses
import json
import re
import secrets
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.conf import settings

from .._model.records import Job
from .._model.rows import JobRow, RunRow
from .._model.states import FAILURES, JobState
from .._model.transitions import INTERRUPTED
from .._model.zones import moment
from .._store import KEPT_RUNS, Tables
from .._worker.scopes import Stop
from ._apis import api_of

_STOP = f"{Stop.__module__}.{Stop.__name__}"
_STATUSES = {
    JobState.WAITING: "READY",
    JobState.RUNNING: "RUNNING",
    JobState.DONE: "SUCCESSFUL",
    JobState.FAILED: "FAILED",
    JobState.CANCELLED: "FAILED",
}


def id_prefix(task_name: str) -> str:
    """A result's id starts with this, so that it leads to its task without naming any code."""
    return f"{zlib.crc32(task_name.encode()):08x}"


def new_result_id(task_name: str) -> str:
    return id_prefix(task_name) + secrets.token_hex(12)


def result_id(job: JobRow) -> str:
    """An enqueued job's key is its result's id. Any other gets the prefix."""
    prefix = id_prefix(job.task)
    return prefix + (job.key or job.id).removeprefix(prefix)


def as_json(task: Any, value: object) -> Any:
    """What the value is once it has been stored: dict keys, too, become text."""
    return json.loads(json.dumps(api_of(task).base.normalize_json(value)))


def failed_runs(db: Tables, job: JobRow) -> list[RunRow]:
    """Those of the job's present attempts that are still in the history, oldest first."""
    runs = db.finished_runs(job.task, KEPT_RUNS) if job.failures else []
    failed = [run for run in runs if run.job == job.id and run.outcome in FAILURES]
    return list(reversed(failed[: job.failures]))


def to_result(
    declared: Any, job: JobRow, failed: Sequence[RunRow] = (), defaults: Mapping[str, Any] = {}
) -> Any:
    """`defaults` are the keyword arguments of a job that was not enqueued."""
    base, decoded = api_of(declared).base, Job.of(job)
    call = decoded.kwargs
    task = _with_choices(declared, job, call)
    is_over = job.state not in (JobState.WAITING, JobState.RUNNING)
    was_cancelled = job.state == JobState.CANCELLED and job.begun_at is not None
    is_on_attempt = job.state in (JobState.RUNNING, JobState.DONE)
    attempts = max(job.failures + is_on_attempt, was_cancelled)
    result = base.TaskResult(
        task=task,
        id=result_id(job),
        status=base.TaskResultStatus[_STATUSES[job.state]],
        enqueued_at=call.get("enqueued_at") or _time(min(job.slot, job.begun_at or job.slot)),
        started_at=_time(job.begun_at),
        last_attempted_at=_time(job.started_at),
        finished_at=_time(job.ended_at) if is_over else None,
        args=call.get("args", []),
        kwargs=call.get("kwargs", defaults),
        backend=task.backend,
        errors=[
            base.TaskError(exception_class_path=path, traceback=_traceback(detail))
            for path, detail in _errors(job, failed)
        ],
        worker_ids=["piggycron"] * attempts,
    )
    object.__setattr__(result, "_return_value", decoded.result)  # as the API has backends do
    return result


def _with_choices(declared: Any, job: JobRow, call: Mapping[str, Any]) -> Any:
    """Unlike `using`, this also works for a job whose queue has left the settings since."""
    task = object.__new__(type(declared))
    choices = {
        "priority": job.priority,
        "run_after": call.get("run_after"),
        "queue_name": call.get("queue", declared.queue_name),
        "backend": call.get("backend", declared.backend),
    }
    for field in dataclasses.fields(declared):
        object.__setattr__(task, field.name, choices.get(field.name, getattr(declared, field.name)))
    return task


def _time(timestamp: float | None) -> datetime | None:
    if timestamp is None or settings.USE_TZ:
        return moment(timestamp)
    return datetime.fromtimestamp(timestamp)


def _errors(job: JobRow, failed: Sequence[RunRow]) -> list[tuple[str, str]]:
    """The class and the detail of each. A job keeps the latest, and its runs the earlier ones."""
    details = [run.detail for run in failed if not (job.error and run.attempt == job.failures)]
    errors = [(_class_in(detail), detail) for detail in details]
    if job.error:
        raised = None if job.error_type == _STOP else job.error_type
        errors.append((raised or _class_in(job.error), job.error))
    elif job.state == JobState.CANCELLED:
        errors.append(("concurrent.futures.CancelledError", "its job was cancelled"))
    return errors


def _class_in(detail: str) -> str:
    """A raised error's detail starts with its name, and its traceback has the module too."""
    gist, _, traceback = detail.partition("\n")
    name = re.escape(gist.partition(":")[0])
    if paths := re.findall(rf"^[ |]*((?:[\w<>]+\.)*{name})(?::|$)", traceback, re.MULTILINE):
        return str(paths[-1] if "." in paths[-1] else f"builtins.{paths[-1]}")
    if gist.startswith(INTERRUPTED.detail):
        return "builtins.InterruptedError"
    is_late = "its timeout" in gist or gist.startswith("skipped")
    return "builtins.TimeoutError" if is_late else "builtins.Exception"


def _traceback(detail: str) -> str:
    gist, _, traceback = detail.partition("\n")
    return f"{traceback or gist}\n"
