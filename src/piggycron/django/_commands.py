"""A management command as a task."""

from __future__ import annotations

import io
import os
import shlex
import sys
from argparse import PARSER, Action, ArgumentParser
from collections.abc import Callable
from typing import Any

from .._model.text import suggest
from .._system.pipes import text_decoder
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
        lines = _Lines(run.log if run else sys.stdout.write)
        with io.TextIOWrapper(lines, "utf-8", "backslashreplace", write_through=True) as output:
            self._call(self._load(), stdout=output, stderr=output)
        return lines.last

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

        parser = command.create_parser("", self._name)
        _refuse_positionals(parser, self._options)
        options = {"no_color": True, **streams, **self._options}
        call_command(command, *_no_input(parser), *self._args, **options)


def _arguments_of(parser: ArgumentParser) -> list[Action]:
    return parser._actions  # noqa: SLF001  # argparse has no public list, so Django reads this too


def _no_input(parser: ArgumentParser) -> list[str]:
    """The command's flag for when nobody is there to answer, if it has one."""
    switches = [argument for argument in _arguments_of(parser) if argument.nargs == 0]
    flags = {flag for switch in switches for flag in switch.option_strings}
    return sorted(flags & {"--no-input", "--noinput"})[:1]


def _refuse_positionals(parser: ArgumentParser, options: dict[str, Any]) -> None:
    """`call_command` cannot take a required one by name, and does not say so."""
    for argument in _arguments_of(parser):
        if argument.required and not argument.option_strings and argument.dest in options:
            raise TypeError(
                f'{argument.dest!r} is a positional argument, which a dict of "args" cannot give; '
                'put its value in "command", after the command\'s name'
            )
        if argument.nargs == PARSER and isinstance(argument.choices, dict):
            for subcommand in argument.choices.values():
                _refuse_positionals(subcommand, options)


def _words(key: str, value: object) -> list[str]:
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list | tuple) and all(
        isinstance(word, str | int | float | os.PathLike) for word in value
    ):
        return [str(word) for word in value]
    raise TypeError(f"{key} = {value!r:.120} must be text, or a list of words")


class _Lines(io.RawIOBase):
    """Passes whole lines on, since a command may write one in several pieces."""

    name = "<the run's log>"

    def __init__(self, log: Callable[[str], object]) -> None:
        self.last: str | None = None
        self._log, self._unfinished = log, ""
        self._decoder = text_decoder()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        text = self._decoder.decode(chunk := bytes(data))
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._pass_on(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self._finish_line()
        return len(chunk)

    def close(self) -> None:
        self._unfinished += self._decoder.decode(b"", final=True).removesuffix("\n")
        self._finish_line()
        super().close()

    def _finish_line(self) -> None:
        line, self._unfinished = self._unfinished, ""
        if line:
            self._pass_on(line)

    def _pass_on(self, lines: str) -> None:
        self._log(f"{lines}\n")
        self.last = lines.strip().rpartition("\n")[2] or self.last
