"""Helpers that work on POSIX and on Windows."""

import os
import runpy
import signal
import sys
from contextlib import suppress

import pytest
import support

WINDOWS = sys.platform == "win32"
only_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows; .ci/windows runs it")


def is_alive(pid):
    if not WINDOWS:
        return support.is_alive(pid)
    import _winapi

    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(pid))
    except OSError:
        return False
    try:
        return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
    finally:
        _winapi.CloseHandle(handle)


def kill(pid):
    """With no warning. On Windows every signal is that."""
    with suppress(OSError):
        os.kill(int(pid), signal.SIGTERM if WINDOWS else signal.SIGKILL)
    support.wait_for(lambda: not is_alive(pid))


def script(code, *args):
    return [sys.executable, "-c", code, *map(str, args)]


def load_site(path, source, monkeypatch):
    """Write a module that another process can import, and give its scheduler."""
    monkeypatch.syspath_prepend(path.parent)
    path.write_text(source, encoding="utf-8")
    return runpy.run_path(path)["scheduler"]
