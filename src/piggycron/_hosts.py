"""Everything that a particular server needs."""

from __future__ import annotations

import _thread
import atexit
import functools
import importlib.util
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_BUDGET = 5.0


def _uwsgi() -> Any:
    module = sys.modules.get("uwsgi")
    return module if hasattr(module, "has_threads") else None


def _gevent() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_anything_patched() else None


def threads_freeze() -> bool:
    """uWSGI without threads starts one happily, and then it stands still between requests."""
    return _uwsgi() is not None and not _uwsgi().has_threads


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


def start_thread(work: Callable[[], object]) -> None:
    """Start a daemon thread. Raises RuntimeError if the host refuses."""
    if monkey := _gevent():  # a greenlet would hold up every request during a blocking call
        monkey.get_original("_thread", "start_new_thread")(_without_leaking_hub, (work,))
    else:
        _thread.start_new_thread(_in_named_thread, (work,))


def _in_named_thread(work: Callable[[], object]) -> None:
    """Thread.start() waits for the new thread to be scheduled, so a request does not call it."""
    try:
        threading.Thread(target=work, name="piggycron", daemon=True).start()
    except RuntimeError:
        work()


def _without_leaking_hub(work: Callable[[], object]) -> None:
    """gevent gives an event loop to each thread that sleeps, and never takes it back."""
    gevent = sys.modules["gevent"]
    hub = gevent.get_hub()
    try:
        work()
    finally:
        gevent.sleep(0.001)  # lets it finish the closes that it has put off
        hub.destroy(destroy_loop=True)


def at_shutdown(callback: Callable[[], object]) -> None:
    """The callback may be called twice."""
    # mod_wsgi's sub-interpreters never run atexit.
    subscribe = getattr(sys.modules.get("mod_wsgi"), "subscribe_shutdown", None)
    if subscribe is not None:
        subscribe(lambda *args, **kwargs: callback() and None)
        return
    atexit.register(callback)
    # By then executors refuse new work, which would fail tasks that use one. So go before them.
    with suppress(AttributeError, RuntimeError):
        from concurrent.futures.thread import _threads_queues as executor_threads

        def early() -> None:
            others = {thread for thread in threading.enumerate() if not thread.daemon}
            if others <= {threading.main_thread(), *executor_threads}:  # or the process goes on
                callback()

        threading._register_atexit(early)  # type: ignore[attr-defined]


class AfterRequest:
    """uWSGI's hook for work after the connection is closed. It leaves the response untouched.

    uWSGI looks the hook up once, when the app has loaded, so make this at import time.
    """

    def __init__(self) -> None:
        self._work: Callable[[], object] | None = None
        self._earlier_hook = None
        if threads_freeze():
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


def detach(work: Callable[[], object]) -> None:
    """Do the work in a fork that a CGI server neither waits for nor kills."""
    if os.fork():
        return
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        # The server waits for our pipes to close, but its error log can stay open.
        for descriptor in (0, 1) if stat.S_ISREG(os.fstat(2).st_mode) else (0, 1, 2):
            os.dup2(nothing, descriptor)
        work()
    finally:
        os._exit(0)


def is_first_in(seconds: float, topic: str) -> bool:
    """Under CGI each request is a new process, so only a file can recall what was logged."""
    import tempfile
    import zlib

    with suppress(OSError):
        name = f"piggycron-{os.getuid()}-{zlib.crc32(os.fsencode(topic)):08x}"
        path = os.path.join(tempfile.gettempdir(), name)
        with suppress(FileNotFoundError):
            marker = os.lstat(path)
            if marker.st_uid == os.getuid() and abs(time.time() - marker.st_mtime) < seconds:
                return False
            os.unlink(path)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    return True


def python() -> str:
    """sys.executable is the server's own binary under uWSGI and mod_wsgi."""
    path = os.path.join(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    return path if os.path.exists(path) else sys.executable


def popen(argv: list[str], **options: Any) -> Any:
    """subprocess.Popen, which gevent's replacement cannot be outside the main thread."""
    import subprocess

    return (_pristine_subprocess() if _gevent() else subprocess).Popen(argv, **options)


@functools.cache
def _pristine_subprocess() -> Any:
    spec = importlib.util.find_spec("subprocess")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # gevent's os.close waits for an event loop that Popen never lets run.
    vars(module)["os"] = SimpleNamespace(**{**vars(os), **_gevent().saved.get("os", {})})
    return module
