"""Start the detached process of a `process=True` task, and see that it got going."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from enum import StrEnum
from typing import Any

from .._model.rows import RunRow
from .._model.spec import TaskSpec
from .._model.states import Outcome
from .._store import Full, release
from .._system import pipes
from .._system.children import Detached
from .._worker.call import CannotStart
from .._worker.lane_locks import try_lane
from .._worker.look import is_due, is_free
from .._worker.site import Site, launch_lock, process_lock, run_locks
from .._worker.terms import Terms
from .._worker.worker import Turn, Worker

_START_LIMIT = 60.0
_KEPT_ERRORS = 4000
_REPORT = b"\x00piggycron "


class Report(StrEnum):
    """What the process tells its launcher, on the pipe that has its errors until it is ready."""

    READY = "ready"
    RUNS = "runs"
    ENDED = "ended"  # with whether a kill may have left jobs undone

    def line(self, value: object = None) -> bytes:
        return b"\n%s%s\n" % (_REPORT, json.dumps([self, value]).encode())


def context_names(site: Site) -> list[str]:
    return [
        str(getattr(context, "__qualname__", type(context).__name__)) for context in site.contexts
    ]


def launch(
    site: Site, worker: Worker, origin: dict[str, str], spec: TaskSpec, terms: Terms, *, wait: bool
) -> Turn | None:
    """Like `Worker.turn`, but it gives runs only if it waits, and a killed run not at all."""
    store = site.store
    with ExitStack() as stack:
        # Held until the child has claimed its job, so that other workers do not start one too.
        with store.connection.kept_open(), store.locks(launch_lock(spec.name)) as first:
            if not first or (locks := _process_locks(site, spec)) is None:
                return None
            if not (terms.by_hand or is_due(store, spec, terms)):
                return Turn([])
            order = {**origin, **_order(site, spec, terms), "process_locks": locks, "awaited": wait}
            try:
                child = stack.enter_context(closing(_Child(order)))
                child.await_start()
            except (CannotStart, OSError) as error:
                return _record_failure(worker, spec, terms, error)
        if spec.concurrency > 1 and terms.on_backlog:
            terms.on_backlog()
        return child.await_end() if wait else Turn([])


def _process_locks(site: Site, spec: TaskSpec) -> list[str] | None:
    """What a new process is to hold. None if the task has all its processes, or no free lane."""
    store, numbers = site.store, range(spec.concurrency)
    names = (process_lock(spec.name, number) for number in numbers)
    try:
        locks = [next(name for name in names if is_free(store, name))]
    except StopIteration:
        return None
    except Full:  # this lock only saves needless launches, so a cleanup goes without
        locks = []
    for number in numbers:
        if held := try_lane(store, spec.name, number, run_locks(spec, number)):
            release(held)
            return locks
    return None


def _order(site: Site, spec: TaskSpec, terms: Terms) -> dict[str, object]:
    return {
        "store": str(site.store),
        "task": spec.name,
        "contexts": context_names(site),
        "terms": {
            name: getattr(terms, name) for name in ("trigger", "slots_by", "jobs_by", "by_hand")
        },
        # The code on disk may be newer than ours, and the child must find due what we found due.
        "rule": spec.rule and spec.rule.text,
        "rate": spec.rate,
        "lock": spec.lock,
        "concurrency": spec.concurrency,
    }


def _record_failure(worker: Worker, spec: TaskSpec, terms: Terms, cause: Exception) -> Turn | None:
    def fail(**kwargs: object) -> None:
        raise CannotStart(f"its process could not start: {cause}")

    return worker.turn(spec._replace(func=fail), terms._replace(on_backlog=None))


class _Child:
    def __init__(self, order: dict[str, object]) -> None:
        self._process = Detached("piggycron._child:main", order)
        self._deadline = time.monotonic() + _START_LIMIT
        self._errors = b""
        self._runs: list[RunRow] = []
        self._reports = self._read_reports()

    def await_start(self) -> None:
        if any(report == Report.READY for report, _ in self._reports):
            self._deadline = math.inf
            return
        self._process.kill()
        text = self._errors.decode(errors="replace").strip()
        gist = f"it took over {_START_LIMIT:g} s" if self._is_late() else text.rpartition("\n")[2]
        raise CannotStart(f"{gist or 'it exited without a word'}\n{text}")

    def await_end(self) -> Turn:
        ends = (value for report, value in self._reports if report == Report.ENDED)
        return Turn(self._runs, was_cut_short=next(ends, False))

    def close(self) -> None:
        self._process.close()

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _read_reports(self) -> Iterator[tuple[str, Any]]:
        rest = b""
        for chunk in pipes.follow(self._process.errors, self._is_late):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if not line.startswith(_REPORT):
                    self._note_error(line.removesuffix(b"\r") + b"\n")
                    continue
                report, value = json.loads(line.removeprefix(_REPORT))
                if report == Report.RUNS:
                    runs = map(RunRow._make, value)
                    self._runs += [run._replace(outcome=Outcome(run.outcome)) for run in runs]
                yield report, value
        self._note_error(rest)

    def _note_error(self, text: bytes) -> None:
        self._errors = (self._errors + text)[-_KEPT_ERRORS:]
