"""One process's background threads. Each lives only while there is a chore for it."""

from __future__ import annotations

import _thread
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._model.spec import TaskSpec
from .._system.threads import start_thread
from .._worker.look import Look
from .._worker.terms import Terms
from .engine import Engine

SHUTDOWN_WAIT = 5.0
STARVED_AFTER = 2.0

_MOST_SIDE_CHORES = 16
_TIDYING = ""

_Chore = Callable[[], object]


class _Wish(NamedTuple):
    """For a look. One that follows a turn takes no slot that came after the request."""

    terms: Terms
    is_follow_up: bool
    at: float


class ThreadPool:
    def __init__(self, engine: Engine) -> None:
        self.pid = os.getpid()
        self.stop_signal = threading.Event()
        self._engine = engine
        # Never held across I/O. This kind of lock stays a real one under gevent.
        self._mutex = _thread.RLock()
        # Threads count themselves, since one that is short of memory dies before its first line.
        self._threads = 0
        self._wish: _Wish | None = None
        self._looking = self._watching = self._stopped = False
        self._queue: list[tuple[TaskSpec, Terms]] = []
        self._active: list[tuple[TaskSpec, float]] = []
        self._stuck: set[str] = set()
        self._stalled: set[str] = set()  # these wait for the next request
        self._side_queue: dict[str, _Chore] = {}
        self._side_active: set[str] = set()

    @property
    def is_idle(self) -> bool:
        with self._mutex:
            return not self._threads and (self._wish is None or self.stop_signal.is_set())

    def look_soon(self, terms: Terms) -> None:
        """Raises RuntimeError if the host refuses a thread."""
        now = time.monotonic()
        with self._mutex:
            earlier = self._wish
            is_pending = earlier is not None and not earlier.is_follow_up and now - earlier.at < 1
            self._wish = _Wish(terms, False, earlier.at if earlier and is_pending else now)
            if self._looking or is_pending or self.stop_signal.is_set():
                return
        try:
            # The pause lets the response leave before we compete for the interpreter.
            start_thread(partial(self._serve, 0.002, now))
        except BaseException:
            self._wish = None
            raise

    def _hire(self) -> None:
        with suppress(RuntimeError):  # then the threads that we have do the chores one by one
            start_thread(partial(self._serve, 0, time.monotonic()))

    def _serve(self, pause: float, hired_at: float) -> None:
        with self._mutex:
            self._threads += 1
        try:
            time.sleep(pause)
            self._engine.was_starved |= time.monotonic() - hired_at > STARVED_AFTER
            while True:
                with self._mutex:
                    chore = self._take()
                    has_more = chore is not None and self._has_chore()
                if chore is None:
                    return
                if has_more:
                    self._hire()
                chore()
        finally:
            with self._mutex:
                self._threads -= 1

    def _has_chore(self) -> bool:
        wants_look = self._wish is not None and not self._looking
        return wants_look or self._next_turn() is not None or self._next_side_chore() is not None

    def _take(self) -> _Chore | None:
        if not self.stop_signal.is_set():
            if (place := self._next_turn()) is not None:
                spec, terms = self._queue.pop(place)
                self._active.append(entry := (spec, time.monotonic()))
                self._stuck.discard(spec.name)
                return partial(self._take_turn, entry, terms)
            if self._wish is not None and not self._looking:
                wish, self._wish, self._looking = self._wish, None, True
                return partial(self._take_look, wish)
        if (name := self._next_side_chore()) is not None:
            self._side_active.add(name)
            return partial(self._take_side_chore, name, self._side_queue.pop(name))
        return None

    def _next_turn(self) -> int | None:
        active = [spec for spec, _ in self._active]
        # A stuck task gives up its place, or a few of them would stop all the rest.
        busy = sum(spec.name not in self._stuck for spec in active)
        if not self._queue or self.stop_signal.is_set() or busy >= self._engine.max_threads():
            return None
        names, locks = [spec.name for spec in active], {spec.lock for spec in active} - {None}
        for place, (spec, _) in enumerate(self._queue):
            if spec.lock not in locks and names.count(spec.name) < spec.concurrency:
                return place
        return None

    def _next_side_chore(self) -> str | None:
        """Reports and tidying take no task's place, so a hook that blocks holds up no task."""
        if len(self._side_active) >= _MOST_SIDE_CHORES:
            return None
        return next((name for name in self._side_queue if name not in self._side_active), None)

    def _take_side_chore(self, name: str, chore: _Chore) -> None:
        try:
            chore()
        finally:
            with self._mutex:
                self._side_active.discard(name)

    def _take_look(self, wish: _Wish) -> None:
        found = None
        try:
            found = self._engine.look_in_background(wish.terms.trigger)
        finally:
            with self._mutex:
                self._looking = False
                if found is not None:
                    self._accept(found, wish)

    def _accept(self, found: Look, wish: _Wish) -> None:
        terms = wish.terms if wish.is_follow_up else wish.terms._replace(slots_by=found.now)
        self._stuck, queued = found.stuck, {spec.name for spec, _ in self._queue}
        if not wish.is_follow_up:
            self._stalled.clear()
        for spec in found.due_under(terms):
            if spec.name not in queued and spec.name not in self._stalled:
                self._queue.append((spec, terms))
        if wish.is_follow_up and len(found.due) > len(self._queue) + len(self._active):
            self._engine.gate.open_within(0)  # a slot has come since; the next request takes it
        for task in found.to_report:
            self._side_queue[task] = partial(self._engine.report_in_background, task)
        if found.is_untidy:
            self._side_queue[_TIDYING] = partial(self._engine.tidy_in_background, terms)

    def _take_turn(self, entry: tuple[TaskSpec, float], terms: Terms) -> None:
        spec, turn = entry[0], None
        try:
            self._start_watching()
            widen = partial(self._add_lane, spec, terms)
            turn = self._engine.turn_in_background(spec, terms._replace(on_backlog=widen))
        finally:
            with self._mutex:
                self._active.remove(entry)
                if turn and turn.was_cut_short and turn.runs:
                    self._queue.append((spec, terms))
                # A job may have come just as the turn ended, and there may be news to report.
                if turn and turn.runs and self._wish is None:
                    self._wish = _Wish(terms, True, time.monotonic())
                if turn and turn.is_stalled:
                    self._stalled.add(spec.name)

    def _add_lane(self, spec: TaskSpec, terms: Terms) -> None:
        with self._mutex:
            lanes = sum(other.name == spec.name for other, _ in (*self._active, *self._queue))
            if lanes < spec.concurrency:
                self._queue.append((spec, terms))
            has_chore = self._next_turn() is not None
        if has_chore:
            self._hire()

    def _start_watching(self) -> None:
        if not self._watching:
            with suppress(RuntimeError):
                start_thread(self._watch)

    def _watch(self) -> None:
        """While tasks run, notice if the whole process is made to stand still."""
        with self._mutex:
            if self._watching:
                return
            self._watching = True
        try:
            while self._active:
                wall, cpu = time.monotonic(), time.process_time()
                time.sleep(0.2)
                gap = time.monotonic() - wall
                self._engine.was_starved |= (
                    gap > STARVED_AFTER and time.process_time() - cpu < gap / 10
                )
        finally:
            self._watching = False

    def stop(self) -> None:
        """Signal the runs, and wait a bounded time for them."""
        if self._stopped:
            return
        self._stopped, began = True, time.monotonic()
        # Work that the last request set off gets a moment first. Otherwise a host that recycles
        # its worker after every request would never run anything.
        while self._has_fresh_work() and time.monotonic() - began < 1:
            time.sleep(0.005)
        self.stop_signal.set()
        while self._threads > self._looking and time.monotonic() - began < SHUTDOWN_WAIT:
            time.sleep(0.005)

    def _has_fresh_work(self) -> bool:
        with self._mutex:
            settled = [since for _, since in self._active if since < time.monotonic() - 0.5]
            is_awaited = self._wish is not None and not self.stop_signal.is_set()
            return self._threads > len(settled) or is_awaited
