"""A scheduler and its tasks, from a TOML file."""

from __future__ import annotations

import builtins
import functools
import inspect
import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from . import tasks
from ._mail import email_problems
from ._model.spec import Options
from ._model.text import PathLike, absolute_path, check_flag, suggest
from ._store import is_url
from .tasks._cleanup import holds

Scheduler = TypeVar("Scheduler", bound=Any)
"""The scheduler imports this module, and hands over its class."""

_LARGEST = 10_000_000
_SITE_KEYS = (
    "store",
    "timezone",
    "max_threads",
    "context",
    "on_problem",
    "import_name",
    "enabled",
    "tasks",
)
_TASK_KEYS = ("builtin", "call", "args", "enabled", *Options.__annotations__)
_ENDLESS_KEY = (
    r"""(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){50}"""
)
_PATH_ARGUMENTS = ("directory", "database", "to", "cwd", "trash")


class ConfigError(ValueError):
    pass


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ImportError) as error:
        text = str(error)
        raise ConfigError(text if text.startswith(place) else f"{place}: {text}") from None


def load_toml(make: type[Scheduler], path: PathLike) -> Scheduler:
    file = absolute_path("the config file", path)
    folder = os.path.dirname(file)
    with _within(file):
        site = _read(file)
        _check_keys(site, _SITE_KEYS, "Task options go under a [tasks.NAME] heading.")
        if "store" not in site:
            raise ValueError('store is missing; put store = "var/piggycron" above the first [task]')
        tables = _table("tasks", site.pop("tasks", {}))
        if not is_url(site["store"]):
            site["store"] = _beside(folder, "store", site["store"])
        for key in site.keys() & {"context", "on_problem"}:
            site[key] = _hook(folder, key, site[key])
        scheduler: Scheduler = make(**site)
        scheduler.dispatcher.engine.origin["config"] = file
        for name, table in tables.items():
            with _within(f"task {name!r}"):
                _add_task(scheduler, folder, name, _table(f"tasks.{name}", table))
    return scheduler


def _hook(folder: str, key: str, value: object) -> Any:
    if key != "on_problem" or not isinstance(value, dict):
        return _import(folder, key, value)
    with _within(key):
        return _call_with(email_problems, value)


def _call_with(make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(make).parameters
    _check_keys(arguments, parameters, "")
    for key in parameters.keys() - arguments.keys():
        raise ValueError(f"{key} is missing; give {', '.join(parameters)}")
    return make(**arguments)


def _read(file: str) -> dict[str, Any]:
    try:
        with open(file, encoding="utf-8-sig") as stream:
            text = stream.read(_LARGEST + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text; save it with the encoding UTF-8") from None
    if len(text) > _LARGEST:
        raise ValueError(f"is longer than {_LARGEST:,} characters")
    # The parser's time and memory grow with the square of a key's parts.
    if re.search(_ENDLESS_KEY, text, re.MULTILINE):
        raise ValueError("has a key with more than 50 dotted parts")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = 'Text needs straight quotes ("1h"), paths forward slashes, and true is lower case'
        if re.search(r"=\s*\{[^}]*\n", text):
            hint = "{ ... } must be on one line; or list the keys under [tasks.NAME.args]"
        raise ValueError(f"is not valid TOML: {error}. {hint}") from None


def _add_task(scheduler: Any, folder: str, name: str, table: dict[str, Any]) -> None:
    _check_keys(table, _TASK_KEYS, "A function's arguments go in args, and store at the top.")
    if not check_flag("enabled", table.pop("enabled", True)):
        return
    if ("builtin" in table) == ("call" in table):
        raise ValueError('give either builtin = "delete_old_files" or call = "module:function"')
    arguments = _table("args", table.pop("args", {}))
    if "builtin" in table:
        func = _builtin(folder, table.pop("builtin"), arguments)
    else:
        func = _import(folder, "call", table.pop("call"))
        if arguments:
            _check_arguments(func, arguments)
            func = functools.partial(func, **arguments)
    if "retry_on" in table:
        names = table["retry_on"] if isinstance(table["retry_on"], list) else [table["retry_on"]]
        table["retry_on"] = [_error_class(folder, name) for name in names]
    scheduler.add(func, **{"name": name, **table})


def _error_class(folder: str, name: object) -> Any:
    if isinstance(name, str) and hasattr(builtins, name.strip()):
        return getattr(builtins, name.strip())
    return _import(folder, "retry_on", name)


def _builtin(folder: str, name: object, arguments: dict[str, Any]) -> Callable[..., Any]:
    if name not in tasks.__all__:
        known = ", ".join(tasks.__all__)
        raise ValueError(
            f"builtin = {name!r} is none of {known}.{suggest(str(name), tasks.__all__)}"
        )
    make: Callable[..., Callable[..., Any]] = getattr(tasks, str(name))
    _check_arguments(make, arguments)
    with _within("args"):
        for key, parameter in inspect.signature(make).parameters.items():
            if parameter.default is parameter.empty and key not in arguments:
                raise ValueError(f"{key} is missing; {name} needs args = {{ {key} = ... }}")
        if make is tasks.run_command:
            arguments.setdefault("cwd", ".")
        for key in arguments.keys() & _PATH_ARGUMENTS:
            arguments[key] = _beside(folder, key, arguments[key])
        if make is tasks.delete_old_files:
            check_spares_config(arguments["directory"], folder)
            if "keep" in arguments:
                arguments["keep"] = _import(folder, "keep", arguments["keep"])
        return make(**arguments)


def check_spares_config(directory: str, config_path: str) -> None:
    if holds(directory, config_path):
        raise ValueError("directory holds the config file; name the uploads folder itself")


def _check_arguments(func: Callable[..., Any], arguments: dict[str, Any]) -> None:
    parameters = inspect.signature(func).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        with _within("args"):
            _check_keys(arguments, parameters, "")


def _check_keys(table: dict[str, Any], known: Iterable[str], hint: str) -> None:
    for key in table:
        if key not in known:
            advice = suggest(key, known) or f" The keys are {', '.join(known)}. {hint}".rstrip()
            raise ValueError(f"unknown key {key!r}.{advice}")


def _table(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        shape = "args = { name = value }" if key == "args" else "[tasks.NAME]"
        raise TypeError(f"{key} must be a table, as in {shape}, not {type(value).__name__}")
    return value


def _beside(folder: str, key: str, path: object) -> str:
    if not isinstance(path, str) or not path.strip():
        raise ValueError(f"{key} = {path!r} must be a path, in quotes")
    if "\\" in path or not path.isprintable():
        raise ValueError(f"{key} = {path!r} has a backslash; write paths with forward slashes")
    if path.startswith("$"):
        raise ValueError(f"{key} = {path!r}: environment variables are not expanded here")
    return os.path.join(folder, os.path.expanduser(path.strip()))


def _import(folder: str, key: str, name: object) -> Any:
    if not isinstance(name, str):
        raise TypeError(f'{key} = {name!r} must be text such as "module:function"')
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        found = pkgutil.resolve_name(name.strip())
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, AttributeError) and error.name:
            looked_in = f" It was looked for in {getattr(error.obj, '__file__', 'that module')}"
            hint = suggest(error.name, dir(error.obj)) or looked_in
        elif isinstance(error, ModuleNotFoundError) and error.name:
            parent, _, missing = error.name.rpartition(".")
            places = getattr(sys.modules.get(parent), "__path__", [folder])
            hint = suggest(missing, (module.name for module in pkgutil.iter_modules(places)))
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{key} = {name!r} cannot be imported ({cause}).{hint}") from None
    if not callable(found):
        raise TypeError(f'{key} = {name!r} is not a function; write "module:function"')
    return found
