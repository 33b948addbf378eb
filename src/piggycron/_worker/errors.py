"""A task's errors and results as text. Neither may raise, whatever the task handed us."""

from __future__ import annotations

import os
from contextlib import suppress

from .._model.text import storable

_HERE = os.path.dirname(__file__)
_CLICKS = {"click", "_click", "asyncclick", "typer"}
_LONGEST_PART = 3000
"""So that a long message cannot push the error's class out of the stored traceback."""


def describe_error(error: BaseException) -> str:
    """The error's gist on the first line, and then its traceback."""
    with suppress(Exception):
        import traceback

        report = traceback.TracebackException.from_exception(error)
        while len(report.stack) > 1 and os.path.dirname(report.stack[0].filename) == _HERE:
            del report.stack[0]
        parts = (storable(part, _LONGEST_PART) for part in report.format())
        return f"{gist(error)}\n{''.join(parts).rstrip()}"
    return gist(error)


def gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {as_text(error)}".partition("\n")[0].rstrip(": ")


def as_text(value: object) -> str:
    try:
        return str.__str__(str(value))
    except (Exception, SystemExit):
        return f"<a {type(value).__name__} that cannot be shown>"


def is_clean_exit(error: BaseException) -> bool:
    """As a click command ends, or a script's main()."""
    if isinstance(error, SystemExit):
        return error.code in (0, None) and not _is_from_signal(error)
    is_zero = _is_clicks_exit(error) and getattr(error, "exit_code", 1) in (0, None)
    return is_zero and not _is_from_signal(error)


def _is_clicks_exit(error: BaseException) -> bool:
    """By its name, since click is slow to import and other packages have their own copies."""
    return any(
        kind.__name__ == "Exit" and not _CLICKS.isdisjoint(str(kind.__module__).split("."))
        for kind in type(error).__mro__
    )


def is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception | SystemExit) and not ends_process(error)


def ends_process(error: BaseException) -> bool:
    """Whether a signal cut the function off, which is a kill and no word on its work."""
    if not isinstance(error, SystemExit):
        return isinstance(error, KeyboardInterrupt)
    return _is_from_signal(error)


def _is_from_signal(error: BaseException) -> bool:
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
