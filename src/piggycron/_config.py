"""A scheduler and its tasks, from a TOML file or from settings of the same shape."""

from __future__ import annotations

import builtins
import functools
import inspect
import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_ENDLESS_KEY = (
    r"""(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){50}"""
)
_PATH_ARGUMENTS = ("directory", "database", "to", "cwd", "trash")


class ConfigError(ValueError):
    pass


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ImportError) as error:
        text = str(error)
        raise ConfigError(text if text.startswith(place) else f"{place}: {text}") from None


def load_toml(make: type[Scheduler], path: PathLike) -> Scheduler:
    file = absolute_path("the config file", path)
    # Links stay as they are spelt, since a site's `keep` may compare paths with that spelling.
    reader = ConfigReader(os.path.dirname(file))
    with within(file):
        site = _read(file)
        scheduler = reader.make_scheduler(make, site)
        scheduler.dispatcher.engine.origin["config"] = file
        for name, table in reader.table("tasks", site.get("tasks", {})).items():
            reader.add_task(scheduler, name, table)
    return scheduler


class ConfigReader:
    """Leaves what it reads unchanged. A subclass may add ways to name a task's function."""

    function_keys: tuple[str, ...] = ("builtin", "call")
    function_hint = 'give either builtin = "delete_old_files" or call = "module:function"'
    options_hint = "Task options go under a [tasks.NAME] heading."
    store_hint = 'put store = "~/piggycron/mysite" above the first [task]'

    def __init__(self, folder: str) -> None:
        self.folder = folder
        """What relative paths start from."""

    def make_scheduler(self, make: type[Scheduler], site: Mapping[str, Any]) -> Scheduler:
        """With no tasks yet."""
        _check_keys(site, _SITE_KEYS, self.options_hint)
        if "store" not in site:
            raise ValueError(f"store is missing; {self.store_hint}")
        options = {key: value for key, value in site.items() if key != "tasks"}
        if not is_url(options["store"]):
            options["store"] = self.path("store", options["store"])
        for key in ("context", "on_problem"):
            if options.get(key) is not None:
                options[key] = self._hook(key, options[key])
        scheduler: Scheduler = make(**options)
        return scheduler

    def _hook(self, key: str, value: object) -> Any:
        if key != "on_problem" or not isinstance(value, dict):
            return self._callable(key, value)
        with within(key):
            return _call_with(email_problems, value)

    def add_task(self, scheduler: Any, name: str, given: object) -> None:
        with within(f"task {name!r}"):
            table = self.table(f"tasks.{name}", given)
            known = (*self.function_keys, "args", "enabled", *Options.__annotations__)
            _check_keys(table, known, "A function's arguments go in args, and store at the top.")
            if not check_flag("enabled", table.pop("enabled", True)):
                return
            if len(table.keys() & self.function_keys) > 1:
                raise ValueError(self.function_hint)
            func = self.take_function(name, table)
            if (errors := table.get("retry_on")) is not None:
                errors = errors if isinstance(errors, list | tuple | set) else [errors]
                table["retry_on"] = [self._error_class(error) for error in errors]
            scheduler.add(func, **{"name": name, **table})

    def take_function(self, name: str, table: dict[str, Any]) -> Callable[..., Any]:
        """The task's function. What is left in `table` are its options."""
        arguments = self.table("args", table.pop("args", {}))
        if "builtin" in table:
            return self._builtin(table.pop("builtin"), arguments)
        if "call" not in table:
            raise ValueError(self.function_hint)
        func = self._callable("call", table.pop("call"))
        if not arguments:
            return func
        _check_arguments(func, arguments)
        return functools.partial(func, **arguments)

    def _error_class(self, name: object) -> Any:
        if isinstance(name, str) and hasattr(builtins, name.strip()):
            return getattr(builtins, name.strip())
        return self._callable("retry_on", name)

    def _builtin(self, name: object, arguments: dict[str, Any]) -> Callable[..., Any]:
        if name not in tasks.__all__:
            known = ", ".join(tasks.__all__)
            raise ValueError(
                f"builtin = {name!r} is none of {known}.{suggest(str(name), tasks.__all__)}"
            )
        make: Callable[..., Callable[..., Any]] = getattr(tasks, str(name))
        _check_arguments(make, arguments)
        with within("args"):
            for key, parameter in inspect.signature(make).parameters.items():
                if parameter.default is parameter.empty and key not in arguments:
                    raise ValueError(f"{key} is missing; {name} needs args = {{ {key} = ... }}")
            if make is tasks.run_command and self.folder:
                arguments.setdefault("cwd", ".")
            for key in _PATH_ARGUMENTS:
                if arguments.get(key) is not None:
                    arguments[key] = self.path(key, arguments[key])
            if make is tasks.delete_old_files:
                self.check_spares_site(arguments["directory"])
                if arguments.get("keep") is not None:
                    arguments["keep"] = self._callable("keep", arguments["keep"])
            return make(**arguments)

    def check_spares_site(self, directory: str) -> None:
        check_spares_config(directory, self.folder)

    def table(self, key: str, value: object) -> dict[str, Any]:
        """A copy."""
        if not isinstance(value, dict):
            shape = "args = { name = value }" if key == "args" else "[tasks.NAME]"
            raise TypeError(f"{key} must be a table, as in {shape}, not {type(value).__name__}")
        return dict(value)

    def path(self, key: str, path: object) -> str:
        if not isinstance(path, str):  # not shown, since it may hold a database's password
            raise ValueError(f"{key} must be a path, in quotes, not {type(path).__name__}")
        if not path.strip():
            raise ValueError(f"{key} = {path!r} must be a path, in quotes")
        if ("\\" in path and os.sep != "\\") or not path.isprintable():
            raise ValueError(f"{key} = {path!r} has a backslash; write paths with forward slashes")
        if path.startswith("$"):
            raise ValueError(f"{key} = {path!r}: environment variables are not expanded here")
        return os.path.join(self.folder, os.path.expanduser(path.strip()))

    def _callable(self, key: str, name: object) -> Callable[..., Any]:
        found: Callable[..., Any] = name if callable(name) else self.resolve(key, name)
        if not callable(found):
            raise TypeError(f'{key} = {name!r} is not a function; write "module:function"')
        return found

    def resolve(self, key: str, name: object) -> Any:
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        return import_object(key, name, self.folder)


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
        if sys.version_info < (3, 15) and re.search(r"=\s*\{[^}]*\n", text):
            hint = "{ ... } must be on one line; or list the keys under [tasks.NAME.args]"
        raise ValueError(f"is not valid TOML: {error}. {hint}") from None


def check_spares_config(directory: str, config_path: str) -> None:
    if holds(directory, config_path):
        raise ValueError("directory holds the config file; name the uploads folder itself")


def _check_arguments(func: Callable[..., Any], arguments: dict[str, Any]) -> None:
    parameters = inspect.signature(func).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        with within("args"):
            _check_keys(arguments, parameters, "")


def _check_keys(table: Mapping[str, Any], known: Iterable[str], hint: str) -> None:
    for key in table:
        if key not in known:
            advice = (
                suggest(str(key), known) or f" The keys are {', '.join(known)}. {hint}".rstrip()
            )
            raise ValueError(f"unknown key {key!r}.{advice}")


def import_object(key: str, name: object, folder: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f'{key} = {name!r} must be text such as "module:function"')
    try:
        return pkgutil.resolve_name(name.strip())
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
