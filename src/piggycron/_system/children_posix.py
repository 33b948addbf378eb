"""Child processes on POSIX: forks, sessions and process groups."""

from __future__ import annotations

import _socket
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from posix import close  # gevent's os.close may put the closing off
from subprocess import PIPE
from typing import Any

from . import pipes, processes
from .link import Link

__all__ = ["Command", "Detached", "Twin", "close", "fork"]

_SUPERVISOR = os.path.join(os.path.dirname(__file__), "supervisor.py")

# The first process exits at once, so its child is nobody's zombie and outlives any worker.
_DETACH = """\
import os, signal
if os.fork(): os._exit(0)
os.nice(19)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
"""


class Command:
    """A program that dies with this process, along with whatever it has started.

    Making one raises OSError if the program cannot start.
    """

    def __init__(self, argv: list[str], cwd: str | None) -> None:
        self._supervisor = processes.popen(
            [processes.python(), "-S", "-P", _SUPERVISOR, *argv],
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            bufsize=0,
            cwd=cwd,
            process_group=0,
        )
        self.output: int = self._supervisor.stderr.fileno()
        try:
            self._pid = self._expect(b"started")
        except OSError:
            self.close()
            raise

    def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        return bool(pipes.readable([self._supervisor.stdout.fileno()], seconds))

    def status(self) -> int:
        """For one call, once it has ended. A signal that killed it is negative."""
        try:
            return self._expect(b"status")
        except ChildProcessError:
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            raise

    def _expect(self, word: bytes) -> int:
        match self._supervisor.stdout.readline().split():
            case b"errno", code:
                raise OSError(int(code), os.strerror(int(code)))
            case said, number if said == word:
                return int(number)
        raise ChildProcessError("the process that watched it died, so its exit status is unknown")

    def close(self) -> None:
        """Kill it if it still runs. One that has finished may leave a daemon behind on purpose."""
        with self._supervisor, suppress(BrokenPipeError):
            if not self.wait(0):
                # Closing the pipe would not do if a fork of this process has it too.
                self._supervisor.stdin.write(b"\n")


class Detached:
    """`processes.call` at the lowest priority, in a process that outlives this one."""

    def __init__(self, function: str, argument: object) -> None:
        self._first = processes.call(
            function, argument, prelude=_DETACH, stdout=2, stderr=PIPE, start_new_session=True
        )
        self._first.wait()
        self.errors: int = self._first.stderr.fileno()

    def kill(self) -> None:
        with suppress(OSError):
            os.killpg(self._first.pid, signal.SIGKILL)

    def close(self) -> None:
        self._first.stderr.close()


class Twin:
    """The child of `fork`, as its parent sees it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None
        with suppress(OSError):
            os.setpgid(pid, pid)
        signal.signal(signal.SIGTERM, self._pass_on)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # whatever the site's code has set

    def _pass_on(self, number: int, _: object) -> None:
        if self._status is None:
            os.kill(self._pid, number)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def kill(self) -> None:
        """With all that it has started, also if it is dead itself."""
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)  # in case it left its group
        self._reap(0)

    def _reap(self, options: int) -> int | None:
        if self._status is None and (ended := os.waitpid(self._pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def close(self) -> None:
        """What it has left running goes on."""


def fork(main: Callable[[Any], object], argument: dict[str, Any]) -> tuple[Twin | None, Link]:
    """Returns in two processes, with no twin in the new one.

    This process must be in `main(argument)`, since Windows gets here by making that call again.
    """
    # The site's code may have had them ignored or reaped, which would hide the twin's end.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ours, theirs = _socket.socketpair()  # gevent replaces the one in `socket`
    if pid := os.fork():
        theirs.close()
        return Twin(pid), _SocketLink(ours)
    ours.close()
    os.setpgid(0, 0)
    return None, _SocketLink(theirs)


class _SocketLink(Link):
    def __init__(self, socket: Any) -> None:
        super().__init__(socket.fileno(), socket.fileno())
        socket.setblocking(True)
        self._socket = socket

    def send_descriptor(self, descriptor: int) -> None:
        import socket

        socket.send_fds(self._socket, [b"\n"], [descriptor])

    def receive_descriptor(self) -> int:
        import socket

        for descriptor in socket.recv_fds(self._socket, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            return descriptor
        raise BrokenPipeError
