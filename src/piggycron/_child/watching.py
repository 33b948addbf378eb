"""The watcher: it enforces the timeout, records a worker's death, and answers to the launcher."""

from __future__ import annotations

import math
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from .._dispatch.process import Report
from .._model.rows import RunRow
from .._model.spec import TaskSpec
from .._model.states import Outcome
from .._model.transitions import INTERRUPTED, Ending
from .._store import Lock, StoreError, Tables, release
from .._system import children, pipes
from .._system.link import Link
from .._worker import claims, monitors
from .._worker.lane_locks import watch_lock
from .._worker.look import recover_if_dead
from .._worker.problems import deliver
from .._worker.queue import TaskQueue
from .._worker.site import Site, edit_task
from .._worker.terms import Terms
from .output import Output
from .working import News

_KILL_GRACE = 2.0
"""Seconds past its timeout that a run has in which to reach a checkpoint."""
_EXITED = Ending(Outcome.OK, "")
_KILLED = Ending(Outcome.TIMEOUT, "killed: it ran past its timeout and reached no checkpoint")


class Watcher:
    def __init__(
        self,
        site: Site,
        spec: TaskSpec,
        order: dict[str, Any],
        worker: children.Twin,
        link: Link,
        launcher: int,
    ) -> None:
        self._site, self._store, self._spec = site, site.store, spec
        self._by_hand = order["terms"]["by_hand"]
        self._worker, self._link, self._launcher = worker, link, launcher
        self._output = Output(site.store, spec.name)
        self._is_linked = True
        self._number: int | None = None  # of the worker's latest run
        self._watch: list[Lock] = []
        self._kill_at = math.inf
        self._crash = ""

    def watch(self) -> None:
        while (status := self._worker.poll()) is None:
            self._listen()
            if time.monotonic() > self._kill_at:
                self._kill_for_timeout()
        died_in_a_run = self._output.end_run(save=True) is not None
        if status != 0 or died_in_a_run:
            self._worker.kill()  # what it started must not overlap the next run
        self._worker.close()
        if self._number is None and status != 0:
            gist = self._crash.partition("\n")[0] or f"its worker ended with status {status}"
            self._tell_launcher(f"{self._crash}\n{gist}\n".encode(errors="backslashreplace"))
            return
        if self._number is None:
            self._tell_launcher(Report.READY.line())
        if died_in_a_run:
            self._record(_EXITED if status == 0 else INTERRUPTED)
        else:
            self._recover()
        if self._site.on_problem is not None:
            deliver(self._site, self._spec.name)
        monitors.flush(wait=True)
        self._tell_launcher(Report.ENDED.line(died_in_a_run and not self._by_hand))

    def _listen(self) -> None:
        link = [self._link.reading] if self._is_linked else []
        ready = pipes.readable([*self._output.pipes, *link], 0.2 if link else 0.005)
        for pipe in set(ready) - set(link):
            self._output.read(pipe)
        if self._link.reading in ready:
            try:
                self._answer(*self._link.receive())
            except ConnectionError:
                self._is_linked = False

    def _answer(self, news: News, value: Any) -> None:
        match news:
            case News.RUN_STARTS:
                self._start_run(*value)
            case News.RUN_ENDS:
                self._kill_at = math.inf
                release(self._watch)
                self._link.send(self._output.end_run(save=False))
            case News.RECORDED:
                self._tell_launcher(Report.RUNS.line(value))
                self._link.send(None)
            case News.CRASHED:
                self._crash = value
                self._link.send(None)

    def _start_run(self, number: int, lane: int) -> None:
        if self._number is None:
            self._tell_launcher(Report.READY.line())
        self._number = number
        # The worker's lock goes when it exits or execs, and only we will learn its status.
        with suppress(StoreError):
            self._watch = self._store.try_locks(watch_lock(self._spec.name, lane))
        self._kill_at = time.monotonic() + (self._spec.timeout or math.inf) + _KILL_GRACE
        pipe = self._output.start_run(number)
        try:
            self._link.send_descriptor(pipe)
        finally:
            children.close(pipe)

    def _tell_launcher(self, data: bytes) -> None:
        with suppress(OSError):  # it is not waiting, or has been recycled
            pipes.write(self._launcher, data)

    def _unfinished_run(self, db: Tables) -> RunRow | None:
        runs = db.unfinished_runs(self._spec.name)
        return next((run for run in runs if run.number == self._number), None)

    def _kill_for_timeout(self) -> None:
        # Inside the transaction, so that nobody else finds the run dead first.
        def kill_and_record(queue: TaskQueue) -> None:
            self._worker.kill()
            self._settle(queue, _KILLED)

        with suppress(StoreError):
            edit_task(self._store, self._spec, kill_and_record)
        self._worker.kill()

    def _settle(self, queue: TaskQueue, ending: Ending) -> None:
        if run := self._unfinished_run(queue.db):
            claims.recover(queue, run.lock, ending)

    def _record(self, ending: Ending) -> None:
        """End the run that the worker died in."""
        settle = partial(self._settle, ending=ending)
        Terms("", threading.Event()).persist(lambda: edit_task(self._store, self._spec, settle))
        release(self._watch)

    def _recover(self) -> None:
        # A database server takes a moment to notice that the worker is gone.
        for _ in range(10):
            with self._store.read(background=True) as db:
                run = self._unfinished_run(db)
            if run is None or recover_if_dead(self._store, self._spec, run):
                return
            time.sleep(0.05)
