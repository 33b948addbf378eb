"""A run's log: bounded, and stored while the run goes on, so that a kill loses little of it."""

from __future__ import annotations

import _thread
import os
import sys
import time
from contextlib import suppress

from .._model.text import storable
from .._store import Store, StoreError
from .._system import threads

LONGEST_LOG = 20_000

_PROMPT_SAVES = 5
_SAVE_EVERY = 1.0
_LONGEST_SAVE = 30.0


class StoredLog:
    """Keeps the start and the end. The first lines are saved at once, and the rest soon after."""

    def __init__(self, store: Store, task: str, number: int) -> None:
        self._store, self._run = store, (task, number)
        self._pid = os.getpid()
        self._mutex = _thread.RLock()
        self._late_save = threads.real_lock()
        self._head = self._tail = ""
        self._left_out = 0
        self._saves, self._saved_at = 0, 0.0
        self._is_saving = self._save_is_planned = self._is_closed = False

    def write(self, text: str) -> None:
        text = storable(text, len(text))
        with self._mutex:
            if self._is_closed or self._pid != os.getpid():
                return
            room = LONGEST_LOG // 2 - len(self._head)
            self._head += text[:room]
            tail = self._tail + text[room:]
            self._tail = tail[-(LONGEST_LOG // 2 - 100) :]
            self._left_out += len(tail) - len(self._tail)
            is_time = self._saves < _PROMPT_SAVES or time.monotonic() - self._saved_at > _SAVE_EVERY
        if is_time and not (self._is_saving or _is_on_event_loop()):
            self.save()
        elif not self._save_is_planned:
            # While a run goes on, a thread does too, even on a server without threads.
            self._save_is_planned = True
            with suppress(RuntimeError):
                threads.start_thread(self._save_later)

    def _save_later(self) -> None:
        time.sleep(_SAVE_EVERY / 4)
        self._save_is_planned = False
        with self._late_save:
            if not self._is_closed:
                self.save()

    def save(self) -> None:
        # Saving may log in its turn, as database drivers do.
        self._is_saving, self._saves, self._saved_at = True, self._saves + 1, time.monotonic()
        try:
            with suppress(StoreError), self._store.write(background=True, patience=1) as db:
                db.save_log(*self._run, self._text())
        finally:
            self._is_saving = False

    def _text(self) -> str:
        with self._mutex:
            gap = f"\n[{self._left_out:,} characters left out]\n" if self._left_out else ""
            return f"{self._head}{gap}{self._tail}"

    def close(self) -> str:
        self._is_closed = True
        # Once the run is over, its server may freeze a thread in the middle of a transaction.
        if threads.acquire(self._late_save, _LONGEST_SAVE):
            self._late_save.release()
        return self._text()


def _is_on_event_loop() -> bool:
    with suppress(RuntimeError, KeyError, AttributeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False
