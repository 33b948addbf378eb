"""The gate, and the choice of where due work runs: a thread, after the response, or a fork."""

from __future__ import annotations

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from . import _hosts
from ._crew import Crew
from ._ledger import Books
from ._look import Look, has_work, look
from ._runner import Runner, Turn
from ._shift import Shift
from ._spec import Spec
from ._store import Busy, StoreError
from ._store.rows import RunRow

log = logging.getLogger("piggycron")

_LOOK_EVERY = 1.0
_COMPLAIN_EVERY = 3600.0

NO_TIMER = (
    "a timer needs threads and a lasting process, which this server lacks. Tasks still run on "
    "requests; point an uptime monitor at HealthApp, or under uWSGI set enable-threads"
)


class Dispatcher:
    def __init__(self, runner: Runner, max_threads: int) -> None:
        self.gate = 0.0
        """Requests need do nothing until this time on the monotonic clock."""
        self.runner = runner
        self.origin: dict[str, str] = {}
        """How another process can load this scheduler."""
        self.sandboxed = False
        self.timer_wanted = False
        self._max_threads = max_threads
        self._crew: Crew | None = None
        self._exit_hooked = False
        self._after_request = _hosts.AfterRequest()
        self._woken = False  # since the last look
        self.wakes = 0
        self._failing: set[str] = set()
        self._complained: dict[str, float] = {}

    def wake(self) -> None:
        """Something changed in this process, so look again at the first chance."""
        self._woken, self.gate = True, 0.0
        self.wakes += 1

    def poke(
        self, trigger: str, environ: Mapping[str, Any] | None = None
    ) -> Callable[[], None] | None:
        """Set off a look. Never waits or raises. May return work to do after the response."""
        self.gate = time.monotonic() + _LOOK_EVERY
        if self.sandboxed:
            return None
        try:
            self.keep_timer(environ)
            if _hosts.is_cgi(environ):
                self._detach_if_due(trigger)
            elif _hosts.threads_freeze():
                work = partial(self._work_after_response, trigger)
                return None if self._after_request.defer(work) else work
            else:
                try:
                    self.crew().look_soon(trigger)
                except RuntimeError as error:
                    message = f"cannot start a thread ({error}); tasks run after responses instead"
                    self.complain("thread", message)
                    return partial(self._work_after_response, trigger)
        except Exception as error:
            self.complain("dispatch", "cannot start background work", error)
        return None

    def crew(self) -> Crew:
        # uWSGI forks without running Python's fork hooks, so compare process ids.
        if self._crew is None or self._crew.pid != os.getpid():
            self._crew = Crew(self._max_threads, self._look, self._turn, self.runner.report)
            if not self._exit_hooked:
                self._exit_hooked = True
                _hosts.at_shutdown(lambda: self.crew().stop())
        return self._crew

    # In threads

    def _look(self, trigger: str) -> Look | None:
        with self._contained(""):
            return self.look("timer" if trigger == "timer" else "thread")
        return None

    def _turn(self, spec: Spec, shift: Shift) -> bool:
        with self._contained(spec.name):
            turn = self.turn(spec, shift, wait=False)
            # One-off jobs go on with no further traffic; a recurring task waits to be asked.
            return bool(turn and turn.runs and (turn.backlog or self._woken))
        return False

    def keep_timer(self, environ: Mapping[str, Any] | None = None) -> None:
        if not self.timer_wanted or self.sandboxed or _hosts.is_forking_master():
            return
        if _hosts.is_cgi(environ) or _hosts.threads_freeze():
            self.complain("timer", NO_TIMER)
        elif not (crew := self.crew()).has_timer:
            crew.has_timer = True
            try:
                _hosts.start_thread(partial(self._tick, crew))
            except RuntimeError as error:
                crew.has_timer = False
                self.complain("timer", f"cannot start the timer's thread ({error})")

    def _tick(self, crew: Crew) -> None:
        while self.timer_wanted and not crew.stopping:
            if time.monotonic() >= self.gate and (work := self.poke("timer")) is not None:
                work()
            time.sleep(min(0.1, max(0.005, self.gate - time.monotonic())))
        crew.has_timer = False

    def stop(self) -> None:
        self.timer_wanted = False
        self.crew().stop()
        self._crew, self.gate = None, 0.0

    # Without threads

    def _work_after_response(self, trigger: str) -> None:
        self._run_contained(trigger, "after-response", _hosts.budget())

    def _detach_if_due(self, trigger: str) -> None:
        store = self.runner.store
        # A database server may be slow to answer, so only the fork asks one.
        if store.folder is not None:
            try:
                with store.session(patience=0.02) as db:
                    if not has_work(db, list(self.runner.specs.values())):
                        return
                    with db.transaction(write=True):  # the fork may have no log to complain to
                        pass
            except Busy:
                pass  # the fork can wait for it
            except StoreError as error:
                self.complain("store", str(error))
                return
        _hosts.detach(partial(self._run_contained, trigger, "cgi", math.inf))

    def _run_contained(self, trigger: str, mode: str, budget: float) -> None:
        with self._contained("inline"):
            deque(self.run_due(trigger, mode, budget=budget, wait=False), maxlen=0)

    def run_due(
        self, trigger: str, mode: str, *, budget: float = math.inf, wait: bool = True
    ) -> Iterator[RunRow]:
        """Run in this thread whatever is due now, giving the tasks turns."""
        crew, deadline = self.crew(), time.monotonic() + budget
        found = self.look(mode)
        self.runner.report(found.alerts)
        shift = Shift(trigger, found.now, lambda: crew.stopping, deadline)
        queue = deque(spec for _, spec in found.due)
        while queue and not shift.stopping() and not shift.spent():
            spec = queue.popleft()
            turn = self.turn(spec, shift, wait=wait)
            if turn and turn.runs:
                yield from turn.runs
                if turn.wait is not None and turn.wait <= 0:
                    queue.append(spec)
        if shift.spent():  # serve the visitors who queued up meanwhile
            self.gate = time.monotonic() + _LOOK_EVERY

    # Either way

    def look(self, mode: str | None) -> Look:
        self._woken = False
        with self.runner.store.session() as db:
            books = Books(db)
            try:
                found = look(books, list(self.runner.specs.values()), mode)
            except StoreError:
                self.runner.report(books.alerts)  # they are committed, and no one else will
                raise
        self.gate = min(self.gate, time.monotonic() + found.next_due - found.now)
        self._failing &= {"", "inline", *(spec.name for _, spec in found.due)}
        return found

    def turn(self, spec: Spec, shift: Shift, *, wait: bool) -> Turn | None:
        if spec.process and not self.sandboxed:
            from ._launch import launch

            return launch(self.runner, self.origin, spec, shift, wait=wait)
        turn = self.runner.turn(spec, shift)
        if turn is not None and turn.runs and turn.wait is not None:
            self.gate = min(self.gate, time.monotonic() + turn.wait)
        return turn

    @contextmanager
    def _contained(self, source: str) -> Iterator[None]:
        """Log a fault once, however many tasks meet it, and again only after it has cleared."""
        try:
            yield
        except StoreError as error:
            self._failing.add(source)
            self.complain("store", str(error))
        except BaseException as error:
            self.complain("unexpected", "background work failed", error)
        else:
            if source in self._failing:
                self._failing.discard(source)
                if not self._failing:
                    self._complained.pop("store", None)

    def complain(self, topic: str, message: str, error: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._complained.get(topic, -math.inf) < _COMPLAIN_EVERY:
            return
        self._complained[topic] = now
        subject = f"{self.runner.store} {topic}"
        if not _hosts.is_cgi() or _hosts.is_first_in(_COMPLAIN_EVERY, subject):
            log.error("%s", message, exc_info=error)
