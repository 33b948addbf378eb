"""Find things by their import names, written "module:name"."""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from types import ModuleType
from typing import Any

from ._edge import Middleware
from ._scheduler import Scheduler


def load_scheduler(import_name: str) -> Scheduler:
    """The scheduler so named, or the only one that a module holds, alone or in its middleware."""
    module, colon, name = import_name.strip().partition(":")
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
        sys.path.insert(0, folder)
    found: Any = pkgutil.resolve_name(f"{module}:{name}")
    values = [*vars(found).values()] if isinstance(found, ModuleType) else [found]
    # Statically and by type, so as not to wake the lazy proxies that frameworks leave in modules.
    values = [inspect.getattr_static(value, "wsgi_app", value) for value in values]
    schedulers = {
        value.scheduler if issubclass(type(value), Middleware) else value
        for value in values
        if issubclass(type(value), Scheduler | Middleware)
    }
    if len(schedulers) != 1:
        what = "is not a Scheduler" if colon else f"holds {len(schedulers)} schedulers"
        raise ValueError(f"{import_name!r} {what}; name one as in 'mysite.tasks:scheduler'")
    scheduler: Scheduler = schedulers.pop()
    return scheduler
