"""Report a job that may not have shared the fate of the site's own transaction."""

from __future__ import annotations

import atexit
import time
import traceback

from django.core.signals import request_finished

from .._model import values
from .._model.records import Problem
from .._model.requests import JobRequest
from .._model.rows import ProblemRow, new_id
from .._model.states import ProblemKind
from .._model.text import storable
from .._store import StoreError, Tables
from .._system.log import logger
from .._worker.queue import TaskQueue
from .._worker.site import Site

_RECORD_EVERY = 5.0


def excuse_loss(site: Site, task: str, requests: list[JobRequest], error: StoreError) -> bool:
    """In an `on_commit` callback the visitor's change is made, so an error page would lie."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if "run_and_clear_commit_hooks" not in callers:
        return False
    report_loss(site, task, requests, error)
    return True


def report_loss(site: Site, task: str, requests: list[JobRequest], error: BaseException) -> None:
    lost = "its job" if len(requests) == 1 else f"a batch of {len(requests):,} jobs"
    report(site, task, requests, f"{lost} could not be stored, and is lost: {error}")


def report(site: Site, task: str, requests: list[JobRequest], what: str) -> None:
    detail = f"{what}\n{arguments_of(requests)}"
    _losses.report(site, Problem(task, ProblemKind.IN_DOUBT, requests[0].key, detail))


def arguments_of(requests: list[JobRequest]) -> str:
    return "Arguments: " + " ".join(values.preview(each.kwargs, 2000) for each in requests[:20])


def note_doubt(db: Tables, site: Site, task: str, key: str | None, detail: str) -> None:
    """Once, until it is dismissed."""
    with TaskQueue(db, site.spec(task)) as queue:
        doubts = db.doubts(task, queue.row.doubts)
        if not any((doubt.key, doubt.detail) == (key, detail) for doubt in doubts):
            queue.report(ProblemKind.IN_DOUBT, key, detail, is_new=True)


class _Losses:
    """The log and `on_problem` hear at once. The page and the health URL do when they can."""

    def __init__(self) -> None:
        self._unrecorded: list[tuple[Site, Problem, bool]] = []
        self._next_try = 0.0

    def report(self, site: Site, problem: Problem) -> None:
        logger().error("%s\n%s", problem, problem.detail.rpartition("\n")[2])
        hook, was_heard = site.on_problem, False
        try:
            if hook is not None:
                hook(problem)
                was_heard = True
        except Exception:
            logger().exception("on_problem failed while reporting: %s", problem)
        self._unrecorded.append((site, problem, was_heard))
        request_finished.connect(self._after_request)
        atexit.unregister(self._record)
        atexit.register(self._record)  # a command has no next request

    def _after_request(self, **signal: object) -> None:
        if time.monotonic() >= self._next_try:
            self._record()

    def _record(self) -> None:
        if not self._unrecorded:
            return
        losses, self._unrecorded = self._unrecorded, []
        site = losses[0][0]  # a Django process has one
        try:
            with site.store.write(patience=0.1) as db:
                for _, problem, was_heard in losses:
                    with TaskQueue(db, site.spec(problem.task)) as queue:
                        facts = (problem.key, storable(problem.detail, 8000), db.now)
                        row = (problem.task, ProblemKind.IN_DOUBT, *facts, int(not was_heard))
                        db.insert(ProblemRow(new_id(), *row, db.now, needs_person=1))
                        queue.row.doubts += 1
        except StoreError:
            self._unrecorded += losses
            self._next_try = time.monotonic() + _RECORD_EVERY


_losses = _Losses()
