"""The detached process of a `process=True` task.

It forks a worker, which takes the locks and runs the task. The parent only watches, so it can
keep the worker's output, kill a worker that is hung even in C code, and report on one that died.
"""

from __future__ import annotations

import codecs
import os
import re
import select
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from ._dispatch.process import READY, context_names
from ._loader import load_scheduler
from ._model.durations import Rate
from ._model.rows import RunRow
from ._model.schedules import read_rule
from ._model.spec import TaskSpec
from ._model.states import Outcome
from ._model.transitions import Ending
from ._scheduler import Scheduler
from ._store import StoreError
from ._worker import claims, monitors
from ._worker.look import recover_if_dead
from ._worker.problems import deliver
from ._worker.queue import TaskQueue
from ._worker.runlog import StoredLog
from ._worker.site import Site, edit_task
from ._worker.terms import Terms
from ._worker.worker import Worker

_KILL_GRACE = 2.0
"""Seconds past its timeout that a run has in which to reach a checkpoint."""
_KILLED = Ending(Outcome.TIMEOUT, "killed: it ran past its timeout and reached no checkpoint")
# The worker's output says where each run starts, by its number, and where it ends, by a zero.
_BOUNDARY = b"\x00piggycron run %d\x00"


def main(order: dict[str, Any]) -> None:
    site, spec = _load(order)
    launcher = os.dup(2)  # open until we exit, for a launcher that waits
    os.dup2(1, 2)
    sys.stdout.flush()
    output, worker_output = os.pipe()
    worker = os.fork()
    if worker == 0:
        for descriptor in (1, 2):
            os.dup2(worker_output, descriptor)
        for descriptor in (launcher, output, worker_output):
            os.close(descriptor)
        _work(site, spec, order["terms"])
    os.close(worker_output)
    with suppress(OSError):
        os.setpgid(worker, worker)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGTERM))
    _Watcher(site, spec, worker, launcher).watch(output)
    if site.on_problem is not None:
        deliver(site, spec.name)
    monitors.flush(wait=True)
    site.store.close()
    os._exit(0)


def _load(order: dict[str, Any]) -> tuple[Site, TaskSpec]:
    if "import_name" in order:
        scheduler = load_scheduler(order["import_name"])
    else:
        scheduler = Scheduler.from_toml(order["config"])
    scheduler.stop()  # in case importing it started a timer
    site = scheduler.dispatcher.site
    spec = site.specs.get(order["task"])
    if spec is None or str(site.store) != order["store"]:
        sys.exit(
            f"importing the scheduler afresh gave no task {order['task']!r} in the store "
            f"{order['store']}; import_name must lead to a module that declares or imports it"
        )
    if len(site.contexts) < len(order["contexts"]):
        missing = ", ".join(set(order["contexts"]) - set(context_names(site)))
        sys.exit(
            f"importing the scheduler afresh did not add its context {missing}; "
            "import_name must name the WSGI module, which makes the app"
        )
    return site, spec._replace(
        rule=order["rule"] and read_rule(order["rule"]),
        rate=order["rate"] and Rate(*order["rate"]),
        lock=order["lock"],
        concurrency=order["concurrency"],
    )


class _PipedLog:
    """The run's log goes the way of its output, so that the two stay in order."""

    def __init__(self, run: RunRow) -> None:
        self._send(_BOUNDARY % run.number)

    def write(self, text: str) -> None:
        self._send(text.encode(errors="backslashreplace"))

    def close(self) -> None:
        self._send(_BOUNDARY % 0)

    def _send(self, data: bytes) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        with suppress(OSError), open(2, "wb", closefd=False) as pipe:
            pipe.write(data)


def _work(site: Site, spec: TaskSpec, given: dict[str, Any]) -> None:
    terms = Terms(stop=threading.Event(), open_log=_PipedLog, **given)
    signal.signal(signal.SIGTERM, lambda *_: terms.stop.set())
    try:
        os.setpgid(0, 0)
        with suppress(AttributeError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        worker = Worker(site)
        # Until a turn finds nothing, since a job may come just as one ends.
        while (turn := worker.turn(spec, terms)) and turn.runs:
            if turn.is_stalled or terms.by_hand:
                break
        monitors.flush(wait=True)
        site.store.close()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(0)


class _Watcher:
    def __init__(self, site: Site, spec: TaskSpec, worker: int, launcher: int) -> None:
        self._store, self._spec, self._worker = site.store, spec, worker
        self._launcher: int | None = launcher
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._number = 0  # of the worker's latest run
        self._is_running = False
        self._log: StoredLog | None = None
        self._kill_at: float | None = None
        self._status: int | None = None

    def watch(self, output: int) -> None:
        while self._status is None:
            pid, status = os.waitpid(self._worker, os.WNOHANG)
            self._status = status if pid else None
            if select.select([output], [], [], 0 if pid else 0.2)[0]:
                self._take(data) if (data := os.read(output, 1 << 20)) else time.sleep(0.005)
            if not pid and self._kill_at and time.monotonic() > self._kill_at:
                self._kill_for_timeout()
        self._end_run()
        self._tell_launcher()
        if self._status != 0:
            with suppress(OSError):  # what it started must not overlap the next run
                os.killpg(self._worker, signal.SIGKILL)
        self._recover()

    def _take(self, data: bytes) -> None:
        text, *rest = re.split(_BOUNDARY.replace(b"%d", rb"(\d+)"), data)
        self._pass_on(text)
        for number, text in zip(map(int, rest[::2]), rest[1::2], strict=True):
            self._end_run()
            if number:
                self._number, timeout = number, self._spec.timeout
                self._kill_at = timeout and time.monotonic() + timeout + _KILL_GRACE
                self._tell_launcher()
            self._is_running = bool(number)
            self._pass_on(text)

    def _pass_on(self, data: bytes) -> None:
        if data and self._is_running:
            self._log = self._log or StoredLog(self._store, self._spec.name, self._number)
            self._log.write(self._decode(data))
        with suppress(OSError):
            os.write(2, data)

    def _end_run(self) -> None:
        log, self._log, self._kill_at = self._log, None, None
        if log is not None:
            log.close()
            log.save()

    def _tell_launcher(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher is not None:
            with suppress(BrokenPipeError):  # it has been recycled
                os.write(launcher, READY)

    def _unfinished(self, runs: list[RunRow]) -> RunRow | None:
        return next((run for run in runs if run.number == self._number), None)

    def _kill(self) -> None:
        if self._status is None:
            os.killpg(self._worker, signal.SIGKILL)
            self._status = os.waitpid(self._worker, 0)[1]

    def _kill_for_timeout(self) -> None:
        # Inside the transaction, so that nobody else finds the run dead first.
        def kill_and_record(queue: TaskQueue) -> None:
            if run := self._unfinished(queue.db.unfinished_runs(self._spec.name)):
                self._kill()
                claims.recover(queue, run.lock, _KILLED)

        try:
            edit_task(self._store, self._spec, kill_and_record)
        except StoreError:
            self._kill()
        self._kill_at = None

    def _recover(self) -> None:
        # A database server takes a moment to notice that the worker is gone.
        for _ in range(10):
            with self._store.read() as db:
                run = self._unfinished(db.unfinished_runs(self._spec.name))
            if run is None or recover_if_dead(self._store, self._spec, run):
                return
            time.sleep(0.05)
