"""Work in a fork that the server neither waits for nor kills: under CGI and LiteSpeed."""

from __future__ import annotations

import gc
import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

from .._system import hosts


def detach(work: Callable[[], object], *, server_lasts: bool) -> None:
    if child := os.fork():
        if server_lasts:
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if server_lasts and os.fork():  # so that the work is nobody's zombie
            return
        hosts.is_detached = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _leave_the_server(server_lasts)
        _leave_the_sites_connections()
        work()
    finally:
        os._exit(0)


def _leave_the_server(server_lasts: bool) -> None:
    # A CGI server waits for our pipes to close, but an error log that is a file can stay open.
    keeps_log = server_lasts or stat.S_ISREG(os.fstat(2).st_mode)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if keeps_log else (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.close(nothing)


def _leave_the_sites_connections() -> None:
    """Two processes must not speak on one connection, so here each looks as if it had hung up."""
    import socket

    listing = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
    inherited = [int(name) for name in os.listdir(listing) if int(name) > 2]
    inherited = [descriptor for descriptor in inherited if _is_socket(descriptor)]
    dead, other_end = socket.socketpair()
    other_end.close()
    with dead:
        for descriptor in inherited:
            os.dup2(dead.fileno(), descriptor, inheritable=False)
    # Django reconnects for each run, and most pools notice a hang-up. SQLAlchemy's must be told.
    if engine_class := getattr(sys.modules.get("sqlalchemy.engine"), "Engine", None):
        for engine in gc.get_objects():
            if issubclass(type(engine), engine_class):
                engine.dispose(close=False)


def _is_socket(descriptor: int) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    return False
