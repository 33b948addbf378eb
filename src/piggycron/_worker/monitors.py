"""Tell a task's `monitor=` URL of its runs, as Healthchecks expects, and never hold one up."""

from __future__ import annotations

import _thread
import time
from collections import deque
from contextlib import suppress
from functools import partial

from .._model.spec import TaskSpec
from .._model.states import FAILURES, Outcome
from .._store import Store
from .._system import hosts, threads
from .._system.locks import in_forked_child
from .._system.log import logger

_TIMEOUT = 5.0
_LONGEST_BACKLOG = 50
_START = "/start"
_ENDINGS = {Outcome.OK: "", Outcome.EXPIRED: "/fail", **dict.fromkeys(FAILURES, "/fail")}


class _Outbox:
    """One URL's pings, which go in order."""

    def __init__(self, url: str) -> None:
        from urllib.parse import urlsplit

        self.paths: deque[str] = deque(maxlen=_LONGEST_BACKLOG)
        self.is_sending = False
        self._url = urlsplit(url)
        self._mutex = _thread.RLock()
        self._is_down = False

    def add(self, path: str) -> None:
        with self._mutex:
            self.paths.append(path)
            # A start is followed by a run and a flush, through which any server lets a thread work.
            if self.is_sending or not (path == _START or hosts.threads_run()):
                return
            with suppress(RuntimeError):
                threads.start_thread(partial(self.send, float("inf")))
                self.is_sending = True

    def send(self, deadline: float) -> None:
        from .._system.http import get_status

        while True:
            with self._mutex:
                self.is_sending = bool(self.paths) and time.monotonic() < deadline
                if not self.is_sending:
                    return
                path = self.paths.popleft()
            url = self._url._replace(path=self._url.path.rstrip("/") + path) if path else self._url
            try:
                status = get_status(url, min(_TIMEOUT, max(0.1, deadline - time.monotonic())))
                trouble = None if 200 <= status < 300 else f"{url.hostname} answered {status}"
            except Exception as error:
                trouble = str(error)
            if trouble and not self._is_down:
                logger().warning("a monitor could not be told of a run: %s", trouble)
            self._is_down = trouble is not None


_outboxes: dict[str, _Outbox] = {}
in_forked_child(_outboxes.clear)


def announce(store: Store, spec: TaskSpec, outcome: Outcome) -> None:
    """A run that yields has neither succeeded nor failed."""
    path = _START if outcome == Outcome.RUNNING else _ENDINGS.get(outcome)
    if spec.monitor and path is not None and not store.is_scratch:
        _outboxes.setdefault(spec.monitor, _Outbox(spec.monitor)).add(path)


def flush(*, wait: bool) -> None:
    """Send what no thread is sending. With `wait`, also wait for threads, as before an exit."""
    deadline = time.monotonic() + _TIMEOUT
    wait = wait or not hosts.threads_run()  # they would stand still until the next request
    for outbox in list(_outboxes.values()):
        if not outbox.is_sending:
            outbox.send(deadline)
        while wait and outbox.is_sending and time.monotonic() < deadline:
            time.sleep(0.005)
