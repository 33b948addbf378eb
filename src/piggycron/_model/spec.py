"""A task's declaration, checked once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import tzinfo
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple, TypedDict

from .durations import Duration, Rate, parse_duration, parse_rate
from .schedules import Rule, make_rule
from .text import check_count, check_flag, check_name, check_url, suggest

MOST_CONCURRENCY = 100
NO_RETRY = "piggycron_no_retry"
"""An attribute of an error that came after the work was done."""

ErrorTypes = tuple[type[BaseException], ...]


class Options(TypedDict, total=False):
    name: str | None
    every: Duration | None
    cron: str | None
    timezone: str | tzinfo | None
    retries: int
    retry_delay: Duration
    retry_on: type[BaseException] | Iterable[type[BaseException]] | None
    timeout: Duration | None
    expires: Duration | None
    lock: str | None
    process: bool
    concurrency: int
    rate: str | None
    monitor: str | None


class ItemsFailed(Exception):
    """Raised at the end of an `each` in which items failed, with one error of each type."""

    errors: tuple[BaseException, ...] = ()


class TaskSpec(NamedTuple):
    """With only a name, it stands for an orphan: a task that has left the code."""

    name: str
    func: Callable[..., Any] | None = None
    rule: Rule | None = None
    retries: int = 0
    retry_delay: float = 60.0
    retry_on: ErrorTypes = (BaseException,)
    timeout: float | None = None
    expires: float | None = None
    lock: str | None = None
    process: bool = False
    concurrency: int = 1
    rate: Rate | None = None
    monitor: str | None = None
    signature: inspect.Signature | None = None

    @property
    def is_orphan(self) -> bool:
        return self.func is None

    @property
    def keeps_arguments(self) -> bool:
        """Whether a job's arguments are a part of its result, as a Django task's are."""
        return getattr(self.func, "keeps_arguments", False) is True

    @property
    def needs_no_commit(self) -> bool:
        """Whether no context's transaction can hold its work, as none holds a cleanup's."""
        return getattr(self.func, "needs_no_commit", False) is True

    def misfit(self, names: Iterable[str]) -> str | None:
        """Why the function cannot be called with arguments of these names, if it cannot."""
        try:
            if self.signature is not None:
                self.signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            return str(error)
        return None

    def why_not_runnable(self) -> str | None:
        """What rules out running the task by hand."""
        if self.is_orphan:
            return f"task {self.name!r} is no longer declared"
        if misfit := self.misfit(()):
            return f"task {self.name!r} runs only when scheduled with arguments ({misfit})"
        return None

    def may_retry(self, error: BaseException | None) -> bool:
        """A kill or a timeout has no error for `retry_on` to judge, and may be retried."""
        if getattr(error, NO_RETRY, False):
            return False
        if error is None or isinstance(error, self.retry_on):
            return True
        # Items that failed in an earlier run of this attempt have left no error either.
        causes = (error.errors or [None]) if isinstance(error, ItemsFailed) else []
        return any(map(self.may_retry, causes))


@contextmanager
def naming_task(name: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"task {name!r:.260}: {error}") from None


def declare(func: Callable[..., Any], options: Options, site_zone: tzinfo) -> TaskSpec:
    name = options.get("name")
    if name is None:
        name = getattr(func.func if isinstance(func, functools.partial) else func, "__name__", None)
        if callable(func) and name in (None, "<lambda>"):
            raise ValueError(f"{func!r} has no name of its own; give the task one with name=")
    with naming_task(name):
        check_function("the task", func, may_be_async=True)
        return _build(check_name("name", name), func, options, site_zone)


def _build(name: str, func: Callable[..., Any], options: Options, zone: tzinfo) -> TaskSpec:
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    for option in given.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {option!r}.{suggest(option, Options.__annotations__)}")
    if not name.isprintable():
        raise ValueError("name must be one line of printable text")
    spec = TaskSpec(
        name=name,
        func=func,
        rule=declared_rule(options, zone),
        signature=_signature(func),
        **{option: check(option, given[option]) for option, check in _CHECKS if option in given},
    )
    if spec.lock and spec.concurrency > 1:
        raise ValueError("lock= runs its tasks one at a time, so leave out it or concurrency=")
    if spec.rule and (misfit := spec.misfit(())):
        raise TypeError(
            f"{misfit}. A recurring task is called with no arguments; "
            "give defaults or bind them with functools.partial"
        )
    return spec


def declared_rule(options: Options, site_zone: tzinfo) -> Rule | None:
    return make_rule(options.get("every"), options.get("cron"), options.get("timezone"), site_zone)


def _check_error_types(option: str, value: object) -> ErrorTypes:
    kinds = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"{option}={value!r:.120} must be exception classes, such as (OSError,)")
    return kinds


_CHECKS: list[tuple[str, Callable[[str, Any], Any]]] = [
    ("retries", functools.partial(check_count, least=0)),
    ("retry_delay", parse_duration),
    ("retry_on", _check_error_types),
    ("timeout", parse_duration),
    ("expires", parse_duration),
    ("lock", check_name),
    ("process", check_flag),
    ("concurrency", functools.partial(check_count, least=1, most=MOST_CONCURRENCY)),
    ("rate", lambda _, value: parse_rate(value)),
    ("monitor", check_url),
]


def _signature(func: Callable[..., Any]) -> inspect.Signature | None:
    try:
        # A decorator may supply arguments itself, so only a transparent one is looked through.
        outer = inspect.signature(func, follow_wrapped=False)
        kinds = [parameter.kind for parameter in outer.parameters.values()]
        transparent = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
        return inspect.signature(func) if transparent else outer
    except (ValueError, NameError):  # written in C, or annotated with names that come later
        return None


_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IS_GENERATOR = "is a generator, so calling it would not run it; wrap it in a loop"
_FORGOT_AWAIT = "returned a coroutine, which has not run; await it"
_IS_ASYNC = "is async, so calling it would not run it; wrap it in one that uses asyncio.run()"


def check_function(what: str, func: object, *, may_be_async: bool = False) -> None:
    if not callable(func):
        raise TypeError(f"{what} must be a function, not {func!r:.80}; pass it without calling it")
    if not getattr(getattr(func, "__code__", None), "co_flags", -1) & _NOT_PLAIN:
        return  # the usual case, at a tenth of the cost; each step comes through here
    for form in (func, type(func).__call__):
        if inspect.isgeneratorfunction(form) or inspect.isasyncgenfunction(form):
            raise TypeError(f"{what} {_IS_GENERATOR}")
        if inspect.iscoroutinefunction(form) and not may_be_async:
            raise TypeError(f"{what} {_IS_ASYNC}")


def check_ran(result: Any, *, was_awaited: bool = False) -> Any:
    """Catch at run time what a decorator hid from `check_function`.

    It goes by type, since asking a result for its class can run its code.
    """
    if type(result) is CoroutineType:
        result.close()
        raise TypeError(f"the function {_FORGOT_AWAIT if was_awaited else _IS_ASYNC}")
    if is_awaitable(result) and not was_awaited:
        raise TypeError(f"the function {_IS_ASYNC}")
    if type(result) in (GeneratorType, AsyncGeneratorType):
        raise TypeError(f"the function {_IS_GENERATOR}")
    return result


def is_awaitable(result: object) -> bool:
    if result is not None and hasattr(type(result), "__await__"):
        with suppress(Exception):  # a proxy's class has it, whatever it stands for
            return hasattr(result, "__await__")
    return False
