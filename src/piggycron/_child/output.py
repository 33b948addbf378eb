"""The worker's output, on its way to the server's log and to the log of the run that made it."""

from __future__ import annotations

import os
from contextlib import suppress

from .._store import Store
from .._system import children, pipes
from .._worker.runlog import StoredLog

_MOST_PIPES = 100


class Output:
    def __init__(self, store: Store, task: str) -> None:
        self.pipes: list[int] = []
        """The present run's, and those of earlier runs that have left a program behind."""
        self._store, self._task = store, task
        self._current: int | None = None
        self._log: StoredLog | None = None
        self._decoder = pipes.text_decoder()

    def start_run(self, number: int) -> int:
        """Gives the end that the run writes to."""
        if len(self.pipes) >= _MOST_PIPES:
            self._close(self.pipes[0])
        self._current, writing = os.pipe()
        self.pipes.append(self._current)
        self._log = StoredLog(self._store, self._task, number)
        return writing

    def read(self, pipe: int) -> None:
        if chunk := pipes.read(pipe):
            self._pass_on(pipe, chunk)
        else:
            self._close(pipe)

    def end_run(self, *, save: bool) -> str | None:
        """Gives the run's log, if a run was under way."""
        if self._log is None:
            return None
        if self._current is not None:
            for chunk in pipes.drain(self._current):
                self._pass_on(self._current, chunk)
        log, self._log, self._current = self._log, None, None
        if rest := self._decoder.decode(b"", final=True):
            log.write(rest)
        if (text := log.close()) and save:
            log.save()
        return text

    def _pass_on(self, pipe: int, chunk: bytes) -> None:
        if pipe == self._current and self._log is not None:
            self._log.write(self._decoder.decode(chunk))
        with suppress(OSError):
            pipes.write(2, chunk)

    def _close(self, pipe: int) -> None:
        self.pipes.remove(pipe)
        children.close(pipe)
        if pipe == self._current:
            self._current = None
