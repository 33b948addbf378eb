"""Find things by their import names, written "module:name"."""

from __future__ import annotations

import inspect
import os
import pkgutil
import re
import sys
from types import ModuleType
from typing import Any

from ._edge import Middleware
from ._scheduler import Scheduler


def load_scheduler(import_name: str) -> Scheduler:
    """The scheduler so named, or the only one that a module holds, alone or in its middleware."""
    # The colon in C:\site\wsgi.py is a drive's.
    module, *names = re.split(r":(?![/\\])", import_name.strip(), maxsplit=1)
    name = "".join(names)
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
    if not name and (django_site := _django_site()) is not None:
        django_site.import_urlconf()
        schedulers = schedulers or {django_site.scheduler}
    if len(schedulers) != 1:
        what = "is not a Scheduler" if names else f"holds {len(schedulers)} schedulers"
        raise ValueError(f"{import_name!r} {what}; name one as in 'mysite.tasks:scheduler'")
    scheduler: Scheduler = schedulers.pop()
    return scheduler


def _django_site() -> Any:
    """Our Django app, if the import has set Django up. Its WSGI module need not mention us."""
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return apps.app_configs.get("piggycron") if apps and apps.ready else None
