"""The `piggycron` logger."""

from __future__ import annotations

import logging

from .._model.text import printable

_logger = logging.getLogger("piggycron")


def logger() -> logging.Logger:
    # fileConfig() and dictConfig() disable every logger that exists and that they do not name.
    _logger.disabled = False
    return _logger


def log_with_detail(level: int, line: str, detail: str, error: BaseException | None) -> None:
    """Log a line and the detail under it. Handlers such as Sentry's get the error itself."""
    if not logger().isEnabledFor(level):
        return
    # Indented, so that no text from a task can pass for a log entry.
    rest = "\n".join(f"  {printable(line)}" for line in detail.split("\n")[1:])
    if error is None:
        _logger.log(level, "%s", f"{line}\n{rest}".rstrip("\n"))
        return
    facts = (type(error), error, error.__traceback__)
    record = _logger.makeRecord(_logger.name, level, __file__, 0, "%s", (line,), facts)
    record.exc_text = rest or " "
    _logger.handle(record)
