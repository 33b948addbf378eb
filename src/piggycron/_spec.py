"""A task's declaration, checked once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from datetime import tzinfo
from typing import Any, NamedTuple, TypedDict

from ._durations import Duration, parse_duration
from ._schedules import Cron, Every, Schedule, parse_zone
from ._text import check_count, check_flag, check_name, suggest


class Options(TypedDict, total=False):
    name: str | None
    every: Duration | None
    cron: str | None
    timezone: str | tzinfo | None
    retries: int
    retry_delay: Duration
    timeout: Duration | None
    expires: Duration | None
    lock: str | None
    process: bool


class Spec(NamedTuple):
    name: str
    func: Callable[..., Any]
    schedule: Schedule | None
    retries: int
    retry_delay: float
    timeout: float | None
    expires: float | None
    lock: str | None
    process: bool
    signature: inspect.Signature | None

    @property
    def locks(self) -> list[str]:
        # Shared lock first: who fails to get it never touches the task's own.
        return [*([f"shared-{self.lock}"] if self.lock else []), task_lock(self.name)]

    def misfit(self, kwargs: Mapping[str, object]) -> str | None:
        """Why the function cannot be called with these arguments, if it cannot."""
        try:
            if self.signature is not None:
                self.signature.bind(**kwargs)
        except TypeError as error:
            return str(error)
        return None


def task_lock(name: str) -> str:
    return f"task-{name}"


def launch_lock(name: str) -> str:
    return f"launch-{name}"


def declare(func: Callable[..., Any], options: Options, default_zone: tzinfo) -> Spec:
    name = options.get("name")
    if name is None:
        name = getattr(func.func if isinstance(func, functools.partial) else func, "__name__", None)
        if callable(func) and name in (None, "<lambda>"):
            raise ValueError(f"{func!r} has no name of its own; give the task one with name=")
    try:
        check_plain_function("the task", func)
        return _build(check_name("name", name), func, options, default_zone)
    except (TypeError, ValueError) as error:
        raise type(error)(f"task {name!r:.260}: {error}") from None


def _build(name: str, func: Callable[..., Any], options: Options, zone: tzinfo) -> Spec:
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    for option in given.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {option!r}.{suggest(option, Options.__annotations__)}")
    if not name.isprintable():
        raise ValueError("name must be one line of printable text")
    if "every" in given and "cron" in given:
        raise ValueError("give every= or cron=, not both")
    zone = parse_zone(given.get("timezone", zone))
    seconds = {
        option: parse_duration(option, given[option])
        for option in ("every", "retry_delay", "timeout", "expires")
        if option in given
    }
    schedule: Schedule | None = None
    if "every" in given:
        schedule = Every(seconds["every"])
    elif "cron" in given:
        schedule = Cron(given["cron"], zone)
    spec = Spec(
        name=name,
        func=func,
        schedule=schedule,
        retries=check_count("retries", given.get("retries", 0), least=0),
        retry_delay=seconds.get("retry_delay", 60),
        timeout=seconds.get("timeout"),
        expires=seconds.get("expires"),
        lock=check_name("lock", given["lock"]) if "lock" in given else None,
        process=check_flag("process", given.get("process", False)),
        signature=_signature(func),
    )
    if schedule and (misfit := spec.misfit({})):
        raise TypeError(
            f"{misfit}. A recurring task is called with no arguments; "
            "give defaults or bind them with functools.partial"
        )
    return spec


def _signature(func: Callable[..., Any]) -> inspect.Signature | None:
    try:
        # A decorator may supply arguments itself, so only a transparent one is looked through.
        outer = inspect.signature(func, follow_wrapped=False)
        kinds = [parameter.kind for parameter in outer.parameters.values()]
        transparent = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
        return inspect.signature(func) if transparent else outer
    except ValueError:  # some functions written in C have none
        return None


_NEVER_RUNS = (
    "is an async function or a generator, so calling it would not run it; "
    "wrap it in a plain function that uses asyncio.run() or a loop"
)


def check_plain_function(what: str, func: object) -> None:
    if not callable(func):
        raise TypeError(f"{what} must be a function, not {func!r:.80}; pass it without calling it")
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(func) or test(type(func).__call__) for test in tests):
        raise TypeError(f"{what} {_NEVER_RUNS}")


def check_ran(result: Any) -> Any:
    """Catch at run time what a decorator hid from `check_plain_function`."""
    if result is None:
        return None
    if inspect.iscoroutine(result):
        result.close()
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"the function {_NEVER_RUNS}")
    return result
