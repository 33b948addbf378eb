"""The arguments of `Task.schedule`, checked and ready to store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

from . import values
from .durations import parse_delay
from .schedules import Rule, make_rule
from .spec import TaskSpec, naming_task
from .text import check_count, check_name, suggest

HIGHEST_PRIORITY = 1_000_000
LARGEST_BATCH = 1_000_000

_ARGUMENTS = frozenset({"at", "after", "key", "kwargs", "priority", "every", "cron", "timezone"})


class JobRequest(NamedTuple):
    """A one-off job, or with a rule a stored schedule."""

    key: str | None
    kwargs: str
    priority: int
    at: float | None
    delay: float
    rule: Rule | None


class RequestChecker:
    def __init__(self, spec: TaskSpec, zone: tzinfo) -> None:
        self._spec = spec
        self._zone = zone
        self._fitting: tuple[str, ...] | None = None  # binding a signature is slow

    def check_one(self, job: Mapping[str, Any]) -> JobRequest:
        with naming_task(self._spec.name):
            return self._check(job)

    def check_many(self, jobs: Iterable[Mapping[str, Any]]) -> list[JobRequest]:
        requests: list[JobRequest] = []
        if isinstance(jobs, Mapping | str | bytes) or not isinstance(jobs, Iterable):
            raise TypeError(f"task {self._spec.name!r}: jobs must be a list of dicts")
        for job in jobs:
            try:
                if len(requests) == LARGEST_BATCH:
                    raise ValueError(f"a batch holds at most {LARGEST_BATCH:,} jobs")
                requests.append(self._check(job))
            except (TypeError, ValueError) as error:
                with naming_task(self._spec.name):
                    kind = TypeError if isinstance(error, TypeError) else ValueError
                    raise kind(f"jobs[{len(requests)}]: {error}") from None
        return requests

    def _check(self, job: Mapping[str, Any]) -> JobRequest:
        if type(job) is not dict and not isinstance(job, Mapping):
            raise TypeError(f"{job!r:.80} must be a dict, such as {{'kwargs': {{'user': 1}}}}")
        if not _ARGUMENTS.issuperset(job):
            odd = next(name for name in job if name not in _ARGUMENTS)
            hint = f" The function's arguments go in kwargs.{suggest(str(odd), _ARGUMENTS)}"
            raise TypeError(f"unknown argument {odd!r:.80}.{hint}")
        key, priority = job.get("key"), job.get("priority")
        at, after = job.get("at"), job.get("after")
        if at is not None and after is not None:
            raise ValueError("give at= or after=, not both")
        if priority is not None:
            check_count("priority", priority, least=-HIGHEST_PRIORITY, most=HIGHEST_PRIORITY)
        return JobRequest(
            None if key is None else check_name("key", key),
            self._kwargs(job.get("kwargs")),
            int(priority or 0),
            None if at is None else _timestamp(at),
            0.0 if after is None else parse_delay("after", after),
            self._rule(job) if "every" in job or "cron" in job or "timezone" in job else None,
        )

    def _kwargs(self, kwargs: object) -> str:
        if type(kwargs) is not dict:
            if not isinstance(kwargs, Mapping | None):
                raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
            kwargs = dict(kwargs or {})
        text = values.encode("kwargs", kwargs)
        if (names := tuple(kwargs)) != self._fitting:
            if misfit := self._spec.misfit(names):
                raise TypeError(f"kwargs do not fit the function: {misfit}")
            self._fitting = names
        return text

    def _rule(self, job: Mapping[str, Any]) -> Rule | None:
        rule = make_rule(job.get("every"), job.get("cron"), job.get("timezone"), self._zone)
        if rule is None:
            if job.get("timezone") is not None:
                raise ValueError("timezone= goes with cron=; give at= a datetime with its own zone")
        elif job.get("key") is None:
            raise ValueError("a stored schedule needs a key=, to replace or cancel it by")
        elif job.get("at") is not None or job.get("after") is not None:
            raise ValueError("give at= or after= for one job, or every= or cron= for a schedule")
        return rule


def _timestamp(at: object) -> float:
    if not isinstance(at, datetime):
        raise TypeError(f"at={at!r:.80} must be a datetime; for a delay use after=")
    if at.utcoffset() is None:
        examples = "datetime.now(UTC) or 2030-01-31T08:00+01:00"
        raise ValueError(f"at={at} is naive; give it a time zone, as in {examples}")
    if not 1970 < at.year < 9999:
        raise ValueError(f"at={at} must be in the years 1971 to 9998")
    return at.timestamp()
