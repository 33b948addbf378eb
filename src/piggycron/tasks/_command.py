"""`run_command`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from .._model.durations import Duration, describe_duration, parse_duration
from .._model.text import PathLike, absolute_path
from .._system.testruns import PRETENDED, is_pretending
from .._worker.current import active_run
from ._command_faults import check_no_shell_syntax, explain_failure, explain_start

_KEPT = 4000
_UNFINISHED_LINE_WAITS = 1.0


class CommandFailed(Exception):
    pass


def run_command(
    argv: Sequence[PathLike], *, timeout: Duration, cwd: PathLike | None = None
) -> Callable[[], str]:
    """Run a program with no shell. Its output goes to the run's log, and the end is returned."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence) or not argv:
        raise TypeError(f"argv={argv!r} must be a list, such as ['tar', '-czf', 'a.tgz', 'a']")
    for argument in argv:
        if not isinstance(argument, str | os.PathLike) or "\x00" in os.fspath(argument):
            raise TypeError(f"argv: {argument!r} must be text or a path, with no NUL")
    arguments = [os.fspath(argument) for argument in argv]
    if not arguments[0].strip():
        raise ValueError(f"argv={argv!r} must start with the name of a program")
    check_no_shell_syntax(arguments)
    seconds = parse_duration("timeout", timeout)
    folder = None if cwd is None else absolute_path("cwd", cwd)
    if folder is None and os.path.dirname(arguments[0]):
        arguments[0] = absolute_path("argv[0]", arguments[0])

    def run_command() -> str:
        return PRETENDED if is_pretending() else _run(arguments, folder, seconds)

    return run_command


def _run(argv: list[str], cwd: str | None, seconds: float) -> str:
    output = _Output()
    try:
        status = _follow(argv, cwd, time.monotonic() + seconds, output)
    except OSError as error:
        cause = explain_start(error, argv, cwd)
        raise type(error)(f"{argv[0]!r} failed: {cause}\n{output.end()}".strip()) from None
    text = output.end()
    if status is None:
        raise TimeoutError(f"{argv[0]!r} was killed after {describe_duration(seconds)}\n{text}")
    if status != 0:
        how = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
        cause = explain_failure(argv, cwd) or text.rpartition("\n")[2][-200:]
        raise CommandFailed(f"{argv[0]!r} {how}: {cause}\n{text}")
    return text[-900:]


def _follow(argv: list[str], cwd: str | None, deadline: float, output: _Output) -> int | None:
    """The exit status, or None if the command had to be killed."""
    from .._system import children, pipes

    with closing(children.Command(argv, cwd)) as command:
        # The pipe may outlast the command, in a program that it has started, or end before it.
        chunks = pipes.follow(
            command.output, lambda: command.wait(0) or time.monotonic() > deadline
        )
        for chunk in chunks:
            output.add(chunk)
        while not command.wait(0.05):
            if time.monotonic() > deadline:
                return None
        return command.status()


class _Output:
    """Keeps the end, and passes whole lines to the run's log."""

    def __init__(self) -> None:
        from .._system.pipes import text_decoder

        self._run, self._decoder = active_run.get(), text_decoder()
        self._tail = self._unlogged = ""
        self._line_began = 0.0

    def add(self, chunk: bytes, *, final: bool = False) -> None:
        text, now = self._decoder.decode(chunk, final), time.monotonic()
        self._tail = (self._tail + text)[-_KEPT:]
        if not self._unlogged or "\n" in text:
            self._line_began = now
        self._unlogged += text
        is_overdue = len(self._unlogged) > _KEPT or now - self._line_began > _UNFINISHED_LINE_WAITS
        cut = self._unlogged.rfind("\n") + 1
        if final or (is_overdue and not cut):
            cut = len(self._unlogged)
        lines, self._unlogged = self._unlogged[:cut], self._unlogged[cut:]
        if lines and self._run is not None:
            self._run.log(lines)

    def end(self) -> str:
        self.add(b"", final=True)
        return self._tail.strip()
