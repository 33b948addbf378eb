"""The two tasks APIs: Django's own, and the backport, which Wagtail imports even on Django 6."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .._model.spec import Options
from .._system.testruns import outwards

TASK_OPTIONS = tuple(option for option in Options.__annotations__ if option != "name")

_TASK_CLASSES = {"django.tasks": "DjangoTask", "django_tasks": "BackportTask"}


class Api:
    """They have the same shape, but each has classes and signals of its own."""

    def __init__(self, package: str) -> None:
        self.base: Any = import_module(f"{package}.base")
        self.signals: Any = import_module(f"{package}.signals")
        self.backend_class: Any = import_module(f"{package}.backends.base").BaseTaskBackend
        errors = import_module(f"{package}.exceptions")
        self.no_result: type[Exception] = errors.TaskResultDoesNotExist
        self.invalid_task: type[Exception] = (
            errors.InvalidTask if package == "django.tasks" else errors.InvalidTaskError
        )
        self.task_class = dataclasses.make_dataclass(
            _TASK_CLASSES[package],
            [(name, Any, dataclasses.field(default=None, repr=False)) for name in TASK_OPTIONS],
            bases=(self.base.Task,),
            frozen=True,
            slots=True,
            kw_only=True,
        )
        self.task_class.__module__ = __name__


_load = functools.cache(Api)


def __getattr__(name: str) -> type:
    """For pickle, which finds a task's class by its name."""
    for package, class_name in _TASK_CLASSES.items():
        if name == class_name:
            return _load(package).task_class
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _package_of(task: object) -> str | None:
    homes = {kind.__module__ for kind in type(task).__mro__ if kind.__name__ == "Task"}
    return next((package for package in _TASK_CLASSES if f"{package}.base" in homes), None)


def is_django_task(value: object) -> bool:
    return _package_of(value) is not None


def api_of(task: object) -> Api:
    if (package := _package_of(task)) is None:
        raise TypeError(f"{task!r:.80} is not a Django task; decorate its function with @task")
    return _load(package)


def default_api() -> Api:
    for package in _TASK_CLASSES:
        if find_spec(package):
            return _load(package)
    raise ImportError("TaskBackend needs Django 6, or else: pip install django-tasks")


def calling_api() -> Api:
    """Both read TASKS and make a backend of the same class, without saying who is asking."""
    for frame in outwards(inspect.currentframe()):
        if (package := frame.f_globals.get("__name__")) in _TASK_CLASSES:
            return _load(package)
    return default_api()
