"""One process's background threads. Each lives only while there is a chore for it."""

from __future__ import annotations

import _thread
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import _hosts
from ._look import Look
from ._records import Problem
from ._shift import Shift
from ._spec import Spec

SHUTDOWN_WAIT = 5.0

_Chore = Callable[[], object]


class Crew:
    def __init__(
        self,
        size: int,
        look: Callable[[str], Look | None],
        turn: Callable[[Spec, Shift], bool],
        report: Callable[[list[Problem]], None],
    ) -> None:
        """The callbacks must not raise. `turn` says whether another look is called for."""
        self.pid = os.getpid()
        self.stopping = False
        self.has_timer = False
        self._stopped = False
        self._size, self._look, self._turn, self._report = size, look, turn, report
        # Never held across I/O. This kind of lock stays a real one under gevent.
        self._mutex = _thread.RLock()
        self._threads = 0
        self._looking = False
        self._asked: str | None = None  # the trigger of a look that is wanted now
        self._follow_up: str | None = None  # and of one that can wait for the queue
        self._queue: dict[str, tuple[Spec, Shift]] = {}
        self._active: dict[str, tuple[Spec, float]] = {}
        self._stuck: set[str] = set()
        self._alerts: list[Problem] = []

    def look_soon(self, trigger: str) -> None:
        """Raises RuntimeError if the host refuses a thread."""
        with self._mutex:
            covered = self._looking or self._asked is not None
            self._asked = trigger
        if not covered and not self.stopping:
            try:
                # The pause lets the response leave before we compete for the interpreter.
                self._hire(pause=0.002)
            except BaseException:
                self._asked = None
                raise

    def _hire(self, pause: float = 0) -> None:
        with self._mutex:
            self._threads += 1
        try:
            _hosts.start_thread(partial(self._serve, pause))
        except RuntimeError:
            with self._mutex:
                self._threads -= 1
            raise

    def _serve(self, pause: float) -> None:
        try:
            time.sleep(pause)
            while True:
                with self._mutex:
                    chore = self._take()
                    more = bool(self._alerts or self._next_task() or self._wants_look())
                if chore is None:
                    return
                if more and not self.stopping:
                    with suppress(RuntimeError):  # then this thread does them one by one
                        self._hire()
                chore()
        finally:
            with self._mutex:
                self._threads -= 1

    def _wants_look(self) -> str | None:
        return None if self._looking else self._asked or self._follow_up

    def _next_task(self) -> str | None:
        # A stuck task gives up its place, or a few of them would stop all the rest.
        if len(self._active.keys() - self._stuck) >= self._size:
            return None
        taken = {spec.lock for spec, _ in self._active.values()} - {None}
        return next((name for name, (s, _) in self._queue.items() if s.lock not in taken), None)

    def _take(self) -> _Chore | None:
        if self._alerts and (self.stopping or not self._next_task()):
            alerts, self._alerts = self._alerts, []
            return partial(self._report, alerts)
        if self.stopping:
            return None
        if (name := self._next_task()) is not None:
            spec, shift = self._queue.pop(name)
            self._active[name] = (spec, time.monotonic())
            self._stuck.discard(name)
            return partial(self._take_turn, spec, shift)
        if (trigger := self._wants_look()) is not None:
            self._looking, self._asked, self._follow_up = True, None, None
            return partial(self._take_look, trigger)
        return None

    def _take_look(self, trigger: str) -> None:
        found = self._look(trigger)
        with self._mutex:
            self._looking = False
            if found is None:
                return
            self._stuck = found.stuck
            self._alerts += found.alerts
            shift = Shift(trigger, found.now, lambda: self.stopping)
            for _, spec in found.due:
                if spec.name not in self._active:
                    self._queue[spec.name] = (spec, shift)

    def _take_turn(self, spec: Spec, shift: Shift) -> None:
        again = self._turn(spec, shift)
        with self._mutex:
            del self._active[spec.name]
            if again:
                self._follow_up = shift.trigger

    def stop(self) -> None:
        """Signal the runs, and wait a bounded time for them."""
        if self._stopped:
            return
        self._stopped, began = True, time.monotonic()
        # Work that the last request set off gets a moment first. Otherwise a host that recycles
        # its worker after every request would never run anything.
        while self._has_fresh_work() and time.monotonic() - began < 1:
            time.sleep(0.005)
        self.stopping = True
        while self._threads > self._looking and time.monotonic() - began < SHUTDOWN_WAIT:
            time.sleep(0.005)

    def _has_fresh_work(self) -> bool:
        with self._mutex:
            settled = [
                since for _, since in self._active.values() if since < time.monotonic() - 0.5
            ]
            return self._threads > len(settled)
