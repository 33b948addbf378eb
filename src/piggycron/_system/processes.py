"""Start other programs, from any server."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from types import SimpleNamespace
from typing import Any

from .hosts import gevent_monkey


def python() -> str:
    """sys.executable is the server's own binary under uWSGI and mod_wsgi."""
    path = os.path.join(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    return path if os.path.exists(path) else sys.executable


def popen(argv: list[str], **options: Any) -> Any:
    """subprocess.Popen, which gevent's replacement cannot be outside the main thread."""
    import subprocess

    return (_pristine_subprocess() if gevent_monkey() else subprocess).Popen(argv, **options)


@functools.cache
def _pristine_subprocess() -> Any:
    spec = importlib.util.find_spec("subprocess")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # gevent's os.close waits for an event loop that Popen never lets run.
    vars(module)["os"] = SimpleNamespace(**{**vars(os), **gevent_monkey().saved.get("os", {})})
    return module
