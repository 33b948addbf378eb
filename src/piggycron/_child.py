"""The detached process of a `process=True` task.

It forks a worker, which takes the locks and runs the task. The parent only watches, so it can
kill a worker that is hung even in C code, and report at once on one that died.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

from ._launch import READY
from ._ledger import Books
from ._loader import load_scheduler
from ._look import recover_if_dead
from ._runner import Runner
from ._scheduler import Scheduler
from ._shift import Shift
from ._spec import Spec
from ._store import StoreError

_KILL_GRACE = 2.0
"""Seconds past its timeout that a run has in which to reach a checkpoint."""


def main(order: dict[str, Any]) -> None:
    if "import_name" in order:
        scheduler = load_scheduler(order["import_name"])
    else:
        scheduler = Scheduler.from_toml(order["config"])
    scheduler.stop()  # in case importing it started a timer
    runner = scheduler._runner
    spec = runner.specs.get(order["task"])
    if spec is None or str(runner.store) != order["store"]:
        sys.exit(
            f"importing the scheduler afresh gave no task {order['task']!r} in the store "
            f"{order['store']}; import_name must lead to a module that declares or imports it"
        )
    for missing in set(order["contexts"]) - runner.contexts.keys():
        sys.exit(
            f"importing the scheduler afresh did not set up its {missing} context; "
            "import_name must name the WSGI module, which makes the app"
        )
    launcher = os.dup(2)  # open until we exit, for a launcher that waits
    os.dup2(1, 2)
    sys.stdout.flush()
    starts, announce = os.pipe()
    worker = os.fork()
    if worker == 0:
        os.close(launcher)
        _work(runner, spec, order, announce)
    os.close(announce)
    with suppress(OSError):
        os.setpgid(worker, worker)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGTERM))
    _watch(runner, spec, worker, starts, launcher)
    os._exit(0)


def _work(runner: Runner, spec: Spec, order: dict[str, Any], announce: int) -> None:
    def on_run(started: bool) -> None:
        with suppress(BrokenPipeError):
            os.write(announce, b"+" if started else b"-")

    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    shift = Shift(
        *(order["trigger"], order["cutoff"], lambda: bool(signals)),
        by_hand=order["by_hand"],
        on_run=on_run,
    )
    try:
        os.setpgid(0, 0)
        while (turn := runner.turn(spec, shift)) and turn.runs and not shift.by_hand:
            if turn.wait is None or turn.wait > 0:
                break
            # Take jobs that came while we held the lock, too.
            if turn.backlog and not order["awaited"]:
                shift = shift._replace(cutoff=math.inf)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(0)


def _watch(runner: Runner, spec: Spec, worker: int, starts: int, launcher: int) -> None:
    started, told = None, False

    def tell_launcher() -> None:
        nonlocal told
        if not told:
            told = True
            with suppress(BrokenPipeError):  # it has been recycled
                os.write(launcher, READY)

    while (ended := os.waitpid(worker, os.WNOHANG))[0] == 0:
        if select.select([starts], [], [], 0.2)[0]:
            if news := os.read(starts, 65536):
                tell_launcher()
                started = time.monotonic() if news.endswith(b"+") else None
            else:
                time.sleep(0.005)
        elif started and spec.timeout and time.monotonic() - started > spec.timeout + _KILL_GRACE:
            with suppress(StoreError), runner.store.writing() as db:
                # Whoever finds the run dead then knows why.
                if (row := db.task(spec.name)).running_job is not None:
                    row.flagged = "killed"
                    db.save_task(row)
            os.killpg(worker, signal.SIGKILL)
            ended = os.waitpid(worker, 0)
            break
    tell_launcher()
    if ended[1] != 0:
        with suppress(OSError):
            os.killpg(worker, signal.SIGKILL)  # what it started must not overlap the next run
    _recover(runner, spec)


def _recover(runner: Runner, spec: Spec) -> None:
    with runner.store.session() as db:
        books = Books(db)
        # A database server takes a moment to notice that the worker is gone.
        for _ in range(10):
            with db.transaction(write=False):
                row = db.find_task(spec.name)
            if row is None or row.running_job is None or recover_if_dead(books, spec):
                break
            time.sleep(0.05)
    runner.report(books.alerts)
