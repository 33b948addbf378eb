"""Start other programs, from any server."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from .hosts import gevent_monkey

# Nothing is in the arguments, where other users of the host could read it.
_CALL = """\
import json, sys
sys.path[:], function, argument = json.load(sys.stdin)
import pkgutil
pkgutil.resolve_name(function)(argument)
"""


def python() -> str:
    """sys.executable is the server's own binary under uWSGI and mod_wsgi."""
    path = os.path.join(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    return path if os.path.exists(path) else sys.executable


def popen(argv: list[str], **options: Any) -> Any:
    """subprocess.Popen, which gevent's replacement cannot be outside the main thread."""
    return (_pristine_subprocess() if gevent_monkey() else subprocess).Popen(argv, **options)


def call(
    function: str,
    argument: object,
    *,
    prelude: str = "",
    start: Callable[..., Any] = popen,
    **options: Any,
) -> Any:
    """Start a fresh Python with our import path, which calls "module:name" with a JSON value."""
    order = json.dumps([[os.path.abspath(entry) for entry in sys.path], function, argument])
    environ = {name: value for name, value in os.environ.items() if name != "GATEWAY_INTERFACE"}
    argv = [python(), "-P", "-u", "-c", prelude + _CALL]
    process = start(argv, stdin=subprocess.PIPE, env=environ, **options)
    with suppress(OSError), process.stdin:  # it has died, and its output says why
        process.stdin.write(order.encode())
    return process


@functools.cache
def _pristine_subprocess() -> Any:
    spec = importlib.util.find_spec("subprocess")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # gevent's os.close waits for an event loop that Popen never lets run.
    vars(module)["os"] = SimpleNamespace(**{**vars(os), **gevent_monkey().saved.get("os", {})})
    return module
