"""Which server this is, and what it allows."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_BUDGET = 5.0


def _uwsgi() -> Any:
    module = sys.modules.get("uwsgi")
    return module if hasattr(module, "has_threads") else None


def gevent_monkey() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_anything_patched() else None


def lacks_threads() -> bool:
    """uWSGI without threads starts one happily, and then it stands still between requests."""
    return _uwsgi() is not None and not _uwsgi().has_threads


def is_litespeed() -> bool:
    """lswsgi keeps the interpreter lock between requests, so threads stand still there too."""
    arguments: list[str] = getattr(sys, "argv", [])
    return len(arguments) == 1 and arguments[0].startswith("lswsgi")


def threads_run() -> bool:
    """Whether a thread goes on when no request is being served."""
    return is_detached or not (lacks_threads() or is_litespeed() or is_cgi())


is_detached = False
"""Set in a fork that has left its server."""


def is_cgi(environ: Mapping[str, Any] | None = None) -> bool:
    if environ is not None and environ.get("wsgi.run_once"):
        return True
    return "GATEWAY_INTERFACE" in os.environ and "REQUEST_METHOD" in os.environ


def is_forking_master() -> bool:
    """uWSGI forks with no fork hooks, so its master must never hold one of our locks."""
    return _uwsgi() is not None and _uwsgi().worker_id() == 0


def budget() -> float:
    """Seconds of work after a response: well short of uWSGI's limit on a request."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return min(_BUDGET, float(_uwsgi().opt["harakiri"]) / 2 or _BUDGET)
    return _BUDGET


class AfterRequest:
    """uWSGI's hook for work after the connection is closed. It leaves the response untouched.

    uWSGI looks the hook up once, when the app has loaded, so make this at import time.
    """

    def __init__(self) -> None:
        self._work: Callable[[], object] | None = None
        self._earlier_hook = None
        if lacks_threads():
            self._earlier_hook = getattr(_uwsgi(), "after_req_hook", None)
            _uwsgi().after_req_hook = self._call

    def defer(self, work: Callable[[], object]) -> bool:
        """False if the hook was not called last time, being set too late or replaced."""
        works, self._work = self._work is None, work
        return works

    def _call(self) -> None:
        work, self._work = self._work, None
        try:
            if self._earlier_hook is not None:
                self._earlier_hook()
        finally:
            if work is not None:
                work()


def release_client() -> None:
    if _uwsgi() is not None:
        with suppress(Exception):
            _uwsgi().disconnect()


def is_short_lived() -> bool:
    """Whether this process remembers nothing of earlier looks."""
    return is_detached or is_cgi()
