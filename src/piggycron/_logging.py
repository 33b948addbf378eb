"""The handler that puts log records into the log of the run that they come from."""

from __future__ import annotations

import logging

from ._worker.current import active_run


class RunLogHandler(logging.Handler):
    """Add it to any logger. Records from outside a run are passed over."""

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock, which would make every thread wait for one run's commit.
        if is_wanted := active_run.get() is not None and bool(self.filter(record)):
            self.emit(record)
        return is_wanted

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (run := active_run.get()) is not None:
                run.log(self.format(record))
        except Exception:
            self.handleError(record)
