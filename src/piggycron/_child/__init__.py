"""The detached process of a `process=True` task.

It splits in two. The worker takes the locks and runs the task. The watcher only watches, so it can
keep the worker's output, kill a worker that is hung even in C code, and report on one that died.
"""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import suppress
from typing import Any

from .._system import children
from .._worker import monitors
from .loading import load
from .watching import Watcher
from .working import work


def main(order: dict[str, Any]) -> None:
    site, spec = load(order)
    _flush()
    worker, link = children.fork(main, order)
    launcher = os.dup(2)
    os.dup2(1, 2)  # from here on, errors join the output in the server's log
    status = 1
    try:
        if worker is None:
            children.close(launcher)
            work(site, spec, order, link)
        else:
            Watcher(site, spec, order, worker, link, launcher).watch()
        monitors.flush(wait=True)
        site.store.close()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)  # the site's threads and exit hooks are the server's business


def _flush() -> None:
    with suppress(Exception):
        sys.stdout.flush()
