"""The usual mistakes in a command, put into words."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress

_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}
# These hand their arguments to a shell, which then sees the operators.
_PASS_TO_A_SHELL = {"cmd", "powershell", "pwsh", "ssh"}
_SEPARATORS = {"|", "|&", "||", "&&", ";"}
_OPERATOR = r"&|<<<?|(?:[\d&]?>>?|<)(?:&[\d-])?"
_EXPANSION = r"\$[A-Za-z_]|\$\{\w+\}|\$\([^()]*\)"
# A slash, an extension or a variable marks a file: "<html>", ">1.0rc1" and ">chr1" are plain text.
_FILE = rf"(?!v?\d+\.\d)(?=.*[a-zA-Z])(?=\S*(?:/|\.\w|\$))(?:{_EXPANSION}|[\w./~-])+"
_REDIRECTION = rf"(?:[\d&]?>>?|<) *{_FILE}(?: 2>&1)?"
# Only into a well-known program, since "|foo" may be a pattern.
_PIPE = (
    r"\| *(?:/[\w/]*/)?(?:gzip|gunzip|pigz|bzip2|xz|zstd|gpg|tee|logger|mailx?|sendmail|xargs"
    r"|grep|sed|awk|sort|uniq|head|tail|wc|mysql|psql)(?: [^|]*)?"
)
_READS_ARGUMENTS = r"\$\{?[!#]?[\d@*#]|\b(?:for|getopts|source)\b|(?<![^\s;&|])\. "
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_CRLF = "has Windows line endings (CRLF); save it with Unix ones (LF)"


def check_no_shell_syntax(argv: list[str]) -> None:
    if _name(argv[0]) in _PASS_TO_A_SHELL:
        return
    first = 0
    if _name(argv[0]) in _SHELLS and len(argv) > 2 and re.fullmatch("-[a-z]*c", argv[1]):
        if re.search(_READS_ARGUMENTS, argv[2]):
            return  # what follows the shell's line is data for it
        first = 3
    for place, argument in enumerate(argv[first:], first):
        if (
            _is_separator(argv, place)
            or re.fullmatch(_OPERATOR, argument)
            or _is_clause(argv, place)
        ):
            raise ValueError(
                f"argv: {argument!r} means something only to a shell, and none is used. Give the "
                "whole line to sh -c, as in ['sh', '-c', 'mysqldump site > site.sql'] (on Windows, "
                "['cmd', '/c', ...]). If it is meant as text, put it in quotes in that line"
            )


def _is_separator(argv: list[str], place: int) -> bool:
    """Only with a command after it: in `cut -d | -f 2` and `find -exec ... ;` it is a value."""
    if argv[place] not in _SEPARATORS or place + 1 == len(argv):
        return False
    ends_an_action = argv[place] == ";" and not _FIND_ACTIONS.isdisjoint(argv[:place])
    return not (ends_an_action or argv[place + 1].startswith("-"))


def _is_clause(argv: list[str], place: int) -> bool:
    """A sign with its target in one item. As grep's pattern, that is text to look for."""
    if not re.fullmatch(f"{_REDIRECTION}|{_PIPE}", argv[place]):
        return False
    is_pattern = argv[place - 1] == "-e" or all(word.startswith("-") for word in argv[1:place])
    return not (is_pattern and _name(argv[0]).endswith("grep"))


def explain_start(error: OSError, argv: list[str], cwd: str | None) -> str:
    """The system blames the script when it is the script's interpreter that is missing."""
    if cwd is not None and not os.path.isdir(cwd):
        return f"cwd={cwd!r} is not a folder"
    path = _locate(argv[0], cwd)
    line = _first_line(path)
    if error.errno == errno.ENOENT and line.startswith(b"#!"):
        interpreter = os.fsdecode(b"".join(line[2:].split()[:1]))
        missing = f"its first line names the interpreter {interpreter!r}, which does not exist"
        return explain_failure(argv, cwd) or missing
    if error.errno == errno.ENOENT and not os.path.exists(path):
        if " " in argv[0].strip():
            return "there is no such program; make each argument its own item of the list"
        if not os.path.dirname(argv[0]):
            return "there is no such program on the site's PATH; give its full path"
    if error.errno == errno.ENOEXEC and line.startswith(b"\xef\xbb\xbf#!"):
        return "it starts with a byte order mark; save it as UTF-8 without one"
    if error.errno == errno.ENOEXEC:
        return "it is no program, and has no #! line that works here; put its interpreter first"
    if error.errno == errno.EACCES and os.path.isfile(path):
        return "it is not executable; set its permissions to 755, or put its interpreter first"
    return error.strerror or str(error)


def explain_failure(argv: list[str], cwd: str | None) -> str | None:
    if _name(argv[0]) in _SHELLS:
        scripts = [argument for argument in argv[1:] if not argument.startswith("-")][:1]
        line = b"".join(_first_line(os.path.join(cwd or "", script)) for script in scripts)
        return f"{scripts[0]!r} {_CRLF}" if line.endswith(b"\r\n") else None
    line = _first_line(_locate(argv[0], cwd))
    return f"the script {_CRLF}" if line.startswith(b"#!") and line.endswith(b"\r\n") else None


def _name(program: str) -> str:
    return os.path.basename(program).lower().removesuffix(".exe")


def _locate(program: str, cwd: str | None) -> str:
    import shutil

    if os.path.dirname(program):
        return os.path.join(cwd or "", program)
    return shutil.which(program) or ""


def _first_line(path: str) -> bytes:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.readline(500)
    return b""
