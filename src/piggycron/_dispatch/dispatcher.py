"""The choice of where due work runs: in threads, after the response, or in a fork."""

from __future__ import annotations

import inspect
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from .._store import Busy, Room
from .._system import hosts, threads
from .._system.testruns import outwards
from .._worker import look as looking
from .._worker import monitors
from .._worker.current import active_run
from .._worker.site import Site
from .engine import Engine
from .timer import Timer

if TYPE_CHECKING:
    from .._worker.terms import Terms
    from .threads import ThreadPool

NO_TIMER = (
    "a timer needs threads and a lasting process, which this server lacks. Tasks still run on "
    "requests; point an uptime monitor at HealthApp, or under uWSGI set enable-threads"
)

request_handlers: set[CodeType] = set()
"""Code that calls an app, and afterwards starts what the app has scheduled."""

Environ = Mapping[str, Any]


class Dispatcher:
    def __init__(self, site: Site, max_threads: int | None, is_enabled: Callable[[], bool]) -> None:
        self.site = site
        self.engine = Engine(site, max_threads)
        self.gate, self.complaints = self.engine.gate, self.engine.complaints
        self.timer = Timer(self._tick)
        self.loop: Any = None
        """The app's event loop, once an ASGI server has shown it."""
        self._is_enabled = is_enabled
        self._pool: ThreadPool | None = None
        self._after_request = hosts.AfterRequest()
        self._exit_hooked = False
        self._serving_pid = 0
        self._wakes_seen = 0

    @property
    def pool(self) -> ThreadPool:
        from .threads import ThreadPool

        # uWSGI forks without running Python's fork hooks, so compare process ids.
        if self._pool is None or self._pool.pid != os.getpid():
            self._pool = ThreadPool(self.engine)
            if not self._exit_hooked:
                self._exit_hooked = True
                threads.at_shutdown(self._at_exit)
        return self._pool

    def _at_exit(self) -> None:
        self.pool.stop()
        monitors.flush(wait=True)

    @property
    def is_automatic(self) -> bool:
        """Whether requests, pokes and timers start anything."""
        return self._is_enabled() and not self.site.is_under_test

    def terms(self, trigger: str, **more: Any) -> Terms:
        from .._worker.terms import Terms

        return Terms(trigger, self.pool.stop_signal, **more)

    def poke(self, trigger: str, environ: Environ | None = None) -> Callable[[], None] | None:
        """Set off a look. Never waits or raises. May return work to do after the response."""
        self.gate.close()
        try:
            if not self.is_automatic:
                return None
            self.note_serving(environ, is_request=trigger != "poke")
            if hosts.is_cgi(environ) or hosts.is_litespeed():
                self._fork_if_needed(trigger, "cgi" if hosts.is_cgi(environ) else "fork")
                return None
            work = partial(self._work_after_response, trigger)
            if hosts.lacks_threads():
                return None if self._after_request.defer(work) else work
            try:
                self.pool.look_soon(self.terms(trigger, loop=self.loop))
            except RuntimeError as error:
                message = f"cannot start a thread ({error}); tasks run after responses instead"
                self.complaints.complain("thread", message)
                return work
        except Exception as error:
            with self.complaints.contained():
                self.gate.after_failure()
                raise error
        return None

    def note_serving(self, environ: Environ | None, *, is_request: bool = True) -> None:
        if is_request:
            self._serving_pid = os.getpid()
        if self.timer.is_wanted and self.is_automatic and not hosts.is_forking_master():
            if hosts.is_cgi(environ) or not hosts.threads_run():
                self.complaints.complain("timer", NO_TIMER)
                return
            try:
                self.timer.keep()
            except RuntimeError as error:
                self.complaints.complain("timer", f"cannot start the timer's thread ({error})")

    def job_is_due_in(self, seconds: float) -> None:
        """In a process that serves, a job that is due starts now, or when its view returns."""
        if seconds > 0:
            self.gate.open_within(seconds)
            return
        self.gate.wake()
        is_left_to_a_run = active_run.get() is not None and not hosts.threads_run()
        if self._serving_pid != os.getpid() or is_left_to_a_run or _is_in_request():
            return
        if self.poke("request") is not None:  # work that only the next request can do
            self.gate.wake()

    def _tick(self) -> float:
        if self.pool.stop_signal.is_set():
            self.timer.stop()
        elif time.monotonic() >= self.gate.opens_at and (work := self.poke("timer")):
            work()
        return self.gate.opens_at - time.monotonic()

    def drain(self) -> None:
        """The server is shutting down. A timer comes back if it serves again, as in tests."""
        had_timer = self.timer.is_wanted
        self.stop()
        self.timer.is_wanted, self.loop = had_timer, None

    def stop(self) -> None:
        self.timer.stop()
        self.pool.stop()
        self._pool, self._serving_pid = None, 0
        self.gate.wake()
        self.site.store.close()

    # Without threads

    def _work_after_response(self, trigger: str) -> None:
        deadline = time.monotonic() + hosts.budget()
        self._work_here(self.terms(trigger, deadline=deadline), "after-response")
        if time.monotonic() >= deadline:  # serve the visitors who queued up meanwhile
            self.gate.opens_at = time.monotonic() + 1

    def _work_here(self, terms: Terms, mode: str) -> None:
        with self.complaints.contained():
            deque(self.engine.run_due(terms, mode, is_awaited=False), maxlen=0)

    def _fork_if_needed(self, trigger: str, mode: str) -> None:
        from .markers import Marker

        store, marker = self.site.store, None
        was_woken, self._wakes_seen = self.gate.wakes != self._wakes_seen, self.gate.wakes
        if store.folder is None:
            # A database server may be slow to answer, so only the fork asks one.
            marker = Marker(f"{store} look")
            self.gate.open_within(1)
            if marker.seconds_left(self.gate.period) and not was_woken:
                return
            marker.set(self.gate.period)
        elif not self._folder_needs_work(mode):
            return

        def work() -> None:
            self.gate.close()
            self._work_here(self.terms(trigger), mode)
            monitors.flush(wait=True)
            if marker is not None:
                marker.set(self.gate.opens_at - time.monotonic())

        from .fork import detach

        detach(work, server_lasts=mode != "cgi")

    def _folder_needs_work(self, mode: str) -> bool:
        store, needs_work = self.site.store, False
        with self.complaints.contained():
            try:
                found = looking.survey(self.site, self.complaints.about_task, patience=0.02)
                self.gate.after_look(found)
                is_unsure = (found.clock_is_off and found.is_unnoted) or bool(
                    found.orphans and self.site.declare_late
                )
                has_work = is_unsure or looking.needs_work(store, found)
                # Writing also shows a fault, which the fork may have no log to complain to.
                if has_work or found.is_unnoted or found.undeclared:
                    with store.write(patience=0.02, room=Room.NONE) as db:
                        looking.note_look(db, found, mode)
                needs_work = has_work
            except Busy:
                needs_work = True  # the fork can wait for it
        return needs_work


def _is_in_request() -> bool:
    return any(frame.f_code in request_handlers for frame in outwards(inspect.currentframe()))
