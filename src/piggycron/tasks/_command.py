"""`run_command`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from .._model.durations import Duration, describe_duration, parse_duration
from .._model.text import PathLike, absolute_path
from .._system import processes
from .._system.testruns import PRETENDED, is_pretending

# Leads the command's process group, and kills it when our end of the pipe closes. So a command
# cannot outlive a killed worker and overlap the next run. No user text reaches this shell.
_WATCHDOG = ["/bin/sh", "-c", "read line; kill -s KILL 0"]


class CommandFailed(Exception):
    pass


def run_command(
    argv: Sequence[PathLike], *, timeout: Duration, cwd: PathLike | None = None
) -> Callable[[], str]:
    """Run a program with no shell, and return the end of its output."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence) or not argv:
        raise TypeError(f"argv={argv!r} must be a list, such as ['tar', '-czf', 'a.tgz', 'a']")
    for argument in argv:
        if not isinstance(argument, str | os.PathLike) or "\x00" in os.fspath(argument):
            raise TypeError(f"argv: {argument!r} must be text or a path, with no NUL")
    arguments = [os.fspath(argument) for argument in argv]
    seconds = parse_duration("timeout", timeout)
    folder = None if cwd is None else absolute_path("cwd", cwd)
    if folder is None and os.sep in arguments[0]:
        arguments[0] = absolute_path("argv[0]", arguments[0])

    def run_command() -> str:
        if is_pretending():
            return PRETENDED
        code, tail = _run(arguments, folder, seconds)
        output = tail.decode(errors="replace").strip()
        if code is None:
            limit = describe_duration(seconds)
            raise TimeoutError(f"{arguments[0]!r} was killed after {limit}\n{output}")
        if code != 0:
            how = f"exited with status {code}" if code > 0 else f"died of signal {-code}"
            last_line = output.rpartition("\n")[2][-200:]
            raise CommandFailed(f"{arguments[0]!r} {how}: {last_line}\n{output}")
        return output[-900:]

    return run_command


def _run(arguments: list[str], cwd: str | None, seconds: float) -> tuple[int | None, bytes]:
    import signal
    from subprocess import DEVNULL, PIPE, STDOUT

    from .._system.pipes import read_tail

    deadline = time.monotonic() + seconds
    quiet = {"stdout": DEVNULL, "stderr": DEVNULL}
    with (
        processes.popen(_WATCHDOG, stdin=PIPE, process_group=0, **quiet) as watchdog,
        processes.popen(
            arguments,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            cwd=cwd,
            process_group=watchdog.pid,
        ) as command,
    ):
        try:
            tail, _ = read_tail(command.stdout, deadline, exited=lambda: command.poll() is not None)
            while command.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            return command.poll(), tail
        finally:
            if command.poll() is None:
                os.killpg(watchdog.pid, signal.SIGKILL)
                command.kill()  # in case it left the group
            watchdog.kill()  # a finished command may leave a daemon behind on purpose
