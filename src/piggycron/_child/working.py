"""The worker: it runs the task's due jobs, and tells the watcher where each run starts and ends."""

from __future__ import annotations

import io
import os
import signal
import sys
import threading
from contextlib import suppress
from enum import StrEnum
from typing import Any

from .._model.rows import RunRow
from .._model.spec import TaskSpec
from .._system import children
from .._system.link import Link
from .._worker.errors import describe_error
from .._worker.look import is_due
from .._worker.site import Site
from .._worker.terms import Terms
from .._worker.worker import Worker


class News(StrEnum):
    """What the worker tells the watcher. It waits for an answer to each."""

    RUN_STARTS = "run starts"  # answered with a pipe for the run's output
    RUN_ENDS = "run ends"  # answered with the run's log
    RECORDED = "recorded"
    CRASHED = "crashed"


def work(site: Site, spec: TaskSpec, order: dict[str, Any], link: Link) -> None:
    watcher = _Watcher(link)
    terms = Terms(stop=watcher.stop, open_log=lambda run: _PipedLog(watcher, run), **order["terms"])
    signal.signal(signal.SIGTERM, lambda *_: terms.stop.set())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        # A job may come after the last turn, while launchers still take this process for busy.
        while _take_turns(site, spec, order, terms, watcher) and is_due(site.store, spec, terms):
            pass
    except Exception as error:
        watcher.tell(News.CRASHED, describe_error(error))
        raise


def _take_turns(
    site: Site, spec: TaskSpec, order: dict[str, Any], terms: Terms, watcher: _Watcher
) -> bool:
    """Whether it ran jobs until none was left."""
    worker, has_run, locks = Worker(site), False, order["process_locks"]
    with site.store.locks(*locks) as held:
        while (held or not locks) and (turn := worker.turn(spec, terms)):
            if not turn.runs:
                return has_run
            has_run = True
            if order["awaited"]:
                watcher.tell(News.RECORDED, turn.runs)
            if turn.is_stalled or terms.by_hand:
                break
    return False


class _Watcher:
    """If it has died, no timeout is enforced any more, so the worker stops at a checkpoint."""

    def __init__(self, link: Link) -> None:
        self.stop = threading.Event()
        self._link = link

    def tell(self, news: News, value: object = None) -> Any:
        try:
            self._link.send([news, value])
            if news == News.RUN_STARTS:
                return self._link.receive_descriptor()
            return self._link.receive()
        except OSError:
            self.stop.set()
            return None


class _PipedLog:
    """Sends a run's output and its log down one pipe, so that the two stay in order.

    Each run has a pipe of its own, since a program that it leaves behind keeps writing there.
    """

    def __init__(self, watcher: _Watcher, run: RunRow) -> None:
        self._watcher, self._server_log = watcher, os.dup(2)
        pipe = watcher.tell(News.RUN_STARTS, [run.number, run.lock])
        self._pipe = io.FileIO(os.dup(2) if pipe is None else pipe, "w")
        _send_output_to(self._pipe.fileno())

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._pipe.write(text.encode(errors="backslashreplace"))

    def close(self) -> str | None:
        _send_output_to(self._server_log)
        children.close(self._server_log)
        self._pipe.close()
        text: str | None = self._watcher.tell(News.RUN_ENDS)
        return text


def _send_output_to(descriptor: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
