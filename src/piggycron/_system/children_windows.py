"""Child processes on Windows: job objects and handles. The POSIX file explains the names."""

from __future__ import annotations

import _winapi
import ctypes
import errno
import msvcrt
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from functools import partial
from os import close
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from . import processes
from .link import Link

assert sys.platform == "win32"  # for the type checker

__all__ = ["Command", "Detached", "Twin", "close", "fork"]

_SUSPENDED = 0x4
_IGNORES_CTRL_C = subprocess.CREATE_NEW_PROCESS_GROUP
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_native = ctypes.WinDLL("ntdll")


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are used."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def _checked(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class _Job:
    """Windows kills a job's processes when its last handle closes, as it does when we die."""

    def __init__(self) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        self._set_flags(_KILL_ON_CLOSE)

    def _set_flags(self, flags: int) -> None:
        limits = _Limits(flags=flags)
        facts = (_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        _checked(_kernel.SetInformationJobObject(self._handle, *facts))

    def popen(self, argv: list[str], **options: Any) -> Any:
        # Python would write to a pipe in the system's code page, and we read UTF-8.
        options["env"] = {"PYTHONIOENCODING": "utf-8", **options.get("env", os.environ)}
        # Suspended, so that it starts nothing before it is in the job.
        process = subprocess.Popen(argv, creationflags=_SUSPENDED | _IGNORES_CTRL_C, **options)
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, process.pid)
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, wintypes.HANDLE(handle)))
            _native.NtResumeProcess(wintypes.HANDLE(handle))
        except BaseException:
            process.kill()
            raise
        finally:
            _winapi.CloseHandle(handle)
        return process

    def kill(self) -> None:
        _checked(_kernel.TerminateJobObject(self._handle, 1))

    def close(self) -> None:
        """Let its processes go on."""
        self._set_flags(0)
        _kernel.CloseHandle(self._handle)


class Command:
    def __init__(self, argv: list[str], cwd: str | None) -> None:
        argv = [_find(argv[0], cwd), *argv[1:]]
        _check_batch_arguments(argv)
        self._job = _Job()
        try:
            self._process = self._job.popen(
                argv, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, cwd=cwd
            )
        except BaseException:
            self._job.close()
            raise
        self.output: int = self._process.stdout.fileno()

    def wait(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def status(self) -> int:
        return int(self._process.returncode)

    def close(self) -> None:
        with self._process:
            if not self.wait(0):
                self._job.kill()
            self._job.close()


def _find(program: str, cwd: str | None) -> str:
    """Windows itself would not look in `cwd`, nor find `npm` as npm.cmd."""
    if cwd and os.path.dirname(program):
        program = os.path.join(cwd, program)
    return os.path.abspath(found) if (found := shutil.which(program)) else program


def _check_batch_arguments(argv: list[str]) -> None:
    """Windows runs a batch file in a shell, and no quoting keeps these characters from it."""
    if argv[0].rstrip(". ").lower().endswith((".bat", ".cmd")):
        for argument in argv[1:]:
            if re.search(r'[&|<>^%!"\r\n]', argument):
                cause = f"cmd.exe would take {argument!r} for code; call the program that it wraps"
                raise OSError(errno.EINVAL, f"a batch file cannot be given this text: {cause}")


class Detached:
    def __init__(self, function: str, argument: object) -> None:
        flags = _IGNORES_CTRL_C | subprocess.IDLE_PRIORITY_CLASS
        self._process = processes.call(
            function, argument, stdout=2, stderr=PIPE, creationflags=flags
        )
        self.errors: int = self._process.stderr.fileno()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.stderr.close()
        self._process.returncode = 0  # or Popen warns that it still runs


class Twin:
    def __init__(self, function: str, argument: object) -> None:
        self._job = _Job()
        start = partial(self._job.popen, stdout=1, stderr=2)
        self._process = processes.call(function, argument, start=start)

    def poll(self) -> int | None:
        status: int | None = self._process.poll()
        return status

    def kill(self) -> None:
        self._job.kill()
        self._process.wait()

    def close(self) -> None:
        self._job.close()


def fork(main: Callable[[Any], object], argument: dict[str, Any]) -> tuple[Twin | None, Link]:
    if "link" in argument:
        return None, _PipeLink(*map(_accept, argument["link"]))
    (our_reading, their_writing), (their_reading, our_writing) = os.pipe(), os.pipe()
    offers = [_offer(their_reading), _offer(their_writing)]
    close(their_reading)
    close(their_writing)
    twin = Twin(f"{main.__module__}:{main.__name__}", {**argument, "link": offers})
    return twin, _PipeLink(our_reading, our_writing)


class _PipeLink(Link):
    def send_descriptor(self, descriptor: int) -> None:
        self.send(_offer(descriptor))

    def receive_descriptor(self) -> int:
        return _accept(self.receive())


def _offer(descriptor: int) -> tuple[int, int]:
    """The taker fetches it, since in a virtual environment we know only its launcher's id."""
    return os.getpid(), _copy_handle(_winapi.GetCurrentProcess(), msvcrt.get_osfhandle(descriptor))


def _accept(offer: tuple[int, int]) -> int:
    owner = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, offer[0])
    try:
        handle = _copy_handle(owner, offer[1], _winapi.DUPLICATE_CLOSE_SOURCE)
    finally:
        _winapi.CloseHandle(owner)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _copy_handle(owner: int, handle: int, options: int = 0) -> int:
    options |= _winapi.DUPLICATE_SAME_ACCESS
    return _winapi.DuplicateHandle(owner, handle, _winapi.GetCurrentProcess(), 0, False, options)
