"""Import the site afresh, and find the task that the launcher asked for."""

from __future__ import annotations

import sys
from typing import Any

from .._dispatch.process import context_names
from .._loader import load_scheduler
from .._model.durations import Rate
from .._model.schedules import read_rule
from .._model.spec import TaskSpec
from .._scheduler import Scheduler
from .._worker.site import Site


def load(order: dict[str, Any]) -> tuple[Site, TaskSpec]:
    """Exits with the fix if the site is not the launcher's."""
    if "import_name" in order:
        scheduler = load_scheduler(order["import_name"])
    else:
        scheduler = Scheduler.from_toml(order["config"])
    site, name = scheduler.dispatcher.site, order["task"]
    if name not in site.specs and site.declare_late is not None:
        site.declare_late(name)
    scheduler.stop()  # in case importing it started a timer
    if name not in site.specs or str(site.store) != order["store"]:
        sys.exit(
            f"importing the scheduler afresh gave no task {name!r} in the store "
            f"{order['store']}; import_name must lead to a module that declares or imports it"
        )
    if len(site.contexts) < len(order["contexts"]):
        missing = ", ".join(set(order["contexts"]) - set(context_names(site)))
        sys.exit(
            f"importing the scheduler afresh did not add its context {missing}; "
            "import_name must name the WSGI module, which makes the app"
        )
    return site, site.specs[name]._replace(
        rule=order["rule"] and read_rule(order["rule"]),
        rate=order["rate"] and Rate(*order["rate"]),
        lock=order["lock"],
        concurrency=order["concurrency"],
    )
