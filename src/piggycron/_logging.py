"""The handler that puts log records into the log of the run that they come from."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from ._system.threads import running_loop
from ._worker.current import active_run

if TYPE_CHECKING:
    from ._worker.run import Run


class RunLogHandler(logging.Handler):
    """Add it to any logger. Records from outside a run are passed over."""

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock, which would make every thread wait for one run's commit.
        verdict: object = active_run.get() is not None and self.filter(record)
        if verdict:  # since Python 3.12 a filter may give a record to use in its place
            self.emit(verdict if isinstance(verdict, logging.LogRecord) else record)
        return bool(verdict)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (run := active_run.get()) is not None:
                _log(run, self.format(record))
        except Exception:
            self.handleError(record)


def _log(run: Run, line: str) -> None:
    """Code on a shared event loop may have inherited a run's context, and work for others."""
    if run.control.is_owner() or not (run.control.terms.loop or running_loop()):
        run.log(line)
    else:
        from ._worker.aio.belonging import log_if_own

        log_if_own(run.control, run.log, line)
