"""A management command as a task."""

from __future__ import annotations

import io
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from .._model.text import suggest
from .._worker.current import active_run

_LONGEST_LINE = 10_000


class ManagementCommand:
    def __init__(self, command: object, args: object) -> None:
        """`args` are more words, or as a dict the options that `call_command` takes."""
        words = _words("command", command)
        if not words:
            raise ValueError('command is empty; name one, such as "clearsessions"')
        self._name, *self._args = words
        self._options = dict(args) if isinstance(args, dict) else {}
        self._args += [] if isinstance(args, dict) else _words("args", args)

    def __call__(self) -> str | None:
        """Gives the last line of output, as the run's summary."""
        run = active_run.get()
        with _Lines(run.log if run else sys.stdout.write) as output:
            self._call(self._load(), stdout=output, stderr=output)
        return output.last

    def check(self) -> None:
        """Raises what a run would raise for a wrong name or wrong arguments."""
        command = self._load()
        command.execute = lambda *args, **options: None
        self._call(command)

    def _load(self) -> Any:
        from django.core.management import CommandError, get_commands, load_command_class

        apps = get_commands()
        if self._name not in apps:
            raise CommandError(f"there is no command {self._name!r}.{suggest(self._name, apps)}")
        return load_command_class(apps[self._name], self._name)

    def _call(self, command: Any, **streams: object) -> None:
        from django.core.management import call_command

        options = {"no_color": True, **streams}
        if command.create_parser("", self._name).get_default("interactive"):
            options["interactive"] = False  # nobody is there to answer
        call_command(command, *self._args, **{**options, **self._options})


def _words(key: str, value: object) -> list[str]:
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list | tuple) and all(
        isinstance(word, str | int | float | os.PathLike) for word in value
    ):
        return [str(word) for word in value]
    raise TypeError(f"{key} = {value!r:.120} must be text, or a list of words")


class _Lines(io.TextIOBase):
    """Passes whole lines on, since a command may write one in several pieces."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self.last: str | None = None
        self._log, self._unfinished = log, ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._pass_on(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self._finish_line()
        return len(text)

    def close(self) -> None:
        self._finish_line()
        super().close()

    def _finish_line(self) -> None:
        line, self._unfinished = self._unfinished, ""
        if line:
            self._pass_on(line)

    def _pass_on(self, lines: str) -> None:
        self._log(f"{lines}\n")
        self.last = lines.strip().rpartition("\n")[2] or self.last
