"""A run's log: bounded, and stored while the run goes on, so that a kill loses little of it."""

from __future__ import annotations

import _thread
import os
import time
from contextlib import suppress
from typing import NamedTuple

from .._model.text import storable
from .._store import Store, StoreError
from .._system import threads

LONGEST_LOG = 20_000

_PROMPT_SAVES = 5
_SAVE_EVERY = 1.0
_LONGEST_SAVE = 30.0


class Excerpt(NamedTuple):
    """The start and the end of a text."""

    head: str = ""
    tail: str = ""
    left_out: int = 0

    def add(self, text: str) -> Excerpt:
        room = LONGEST_LOG // 2 - len(self.head)
        rest = self.tail + text[room:]
        tail = rest[-(LONGEST_LOG // 2 - 100) :]
        return Excerpt(self.head + text[:room], tail, self.left_out + len(rest) - len(tail))

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tail)

    def __str__(self) -> str:
        gap = f"\n[{self.left_out:,} characters left out]\n" if self.left_out else ""
        return f"{self.head}{gap}{self.tail}"


class StoredLog:
    """The first lines are saved at once, and the rest soon after."""

    def __init__(self, store: Store, task: str, number: int) -> None:
        self._store, self._run = store, (task, number)
        self._pid = os.getpid()
        self._mutex = _thread.RLock()
        self._late_save = threads.real_lock()
        self._text = Excerpt()
        self._saves, self._saved_at = 0, 0.0
        self._is_saving = self._save_is_planned = self._is_closed = False

    def write(self, text: str) -> None:
        text = storable(text, len(text))
        with self._mutex:
            if self._is_closed or self._pid != os.getpid():
                return
            self._text = self._text.add(text)
            is_time = self._saves < _PROMPT_SAVES or time.monotonic() - self._saved_at > _SAVE_EVERY
        if is_time and not (self._is_saving or threads.running_loop()):
            self.save()
        elif not self._save_is_planned:
            # While a run goes on, a thread does too, even on a server without threads.
            self._save_is_planned = True
            try:
                threads.start_thread(self._save_later)
            except RuntimeError:  # the host refuses one, so each line is saved at once
                if not self._is_saving:
                    self.save()
                self._save_is_planned = False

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
                db.save_log(*self._run, str(self._text))
        finally:
            self._is_saving = False

    def close(self) -> str:
        with self._mutex:
            self._is_closed = True
        # Once the run is over, its server may freeze a thread in the middle of a transaction.
        if threads.acquire(self._late_save, _LONGEST_SAVE):
            self._late_save.release()
        return str(self._text)
