"""Lock, claim, run, record, unlock. Every way of running a task ends up here."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from ._ledger import Books, Ending
from ._records import Problem
from ._run import Run, Stop, active_run, describe_error
from ._shift import Shift
from ._spec import Spec, check_ran
from ._store import Store
from ._store.rows import FOREVER, RECURRING, JobRow, RunRow
from ._text import storable

log = logging.getLogger("piggycron")

Context = Callable[[], AbstractContextManager[object]]

_TURN_SECONDS = 1.0
# Giving up on recording an outcome makes a finished run look interrupted, so be slow to.
_RUN_PATIENCE = 60.0


class Turn(NamedTuple):
    runs: list[RunRow]
    wait: float | None
    """Seconds until the task is next due, if we know."""
    backlog: bool = False
    """Whether a one-off job is due already."""


class CannotStart(Exception):
    """Raised in place of a task whose process did not start. Its job is not to blame."""


class Runner:
    def __init__(self, store: Store, on_problem: Callable[[Problem], object] | None) -> None:
        self.store = store
        self.specs: dict[str, Spec] = {}
        self.contexts: dict[str, Context] = {}
        self.on_error: Callable[[BaseException], object] | None = None
        self._on_problem = on_problem

    def turn(self, spec: Spec, shift: Shift) -> Turn | None:
        """Run the task's due jobs for up to a second. None means that its lock is held."""
        books = None
        try:
            with self.store.session(patience=_RUN_PATIENCE) as db, db.locks(*spec.locks) as held:
                if not held:
                    return None
                books = Books(db)
                return self._drain(books, spec, shift)
        finally:
            self.report(books.alerts if books else ())

    def _drain(self, books: Books, spec: Spec, shift: Shift) -> Turn:
        db, ends = books.db, time.monotonic() + _TURN_SECONDS
        ending: Ending | None = None
        ours = None
        while True:
            # One commit ends a run and starts the next.
            with books.open(spec, room=db.has_room()) as [ledger]:
                if ending is None:
                    ledger.recover()
                    ledger.plan()
                    if shift.by_hand:
                        ledger.request_run()
                elif (ledger.row.running_job, ledger.row.runs) == ours:
                    ledger.settle(ending)
                else:
                    raise db.connection.failure(f"a run of {spec.name!r} has lost its lock")
                done = ending is not None and (
                    ending.outcome == "stopped"
                    or not ending.began
                    or shift.by_hand
                    or time.monotonic() > ends
                    or bool(books.alerts or ledger.alerts)
                )
                job = None
                if not (done or shift.stopping() or shift.spent()):
                    job = ledger.claim(shift.cutoff, shift.trigger)
                if job is None:
                    following = None if ledger.paused else db.due_job(spec.name, FOREVER)
                    break
            ours = (job.id, ledger.row.runs)
            shift.on_run(True)
            ending = self._execute(spec, job, Run(self.store, db, spec, job, ledger.row, shift))
            shift.on_run(False)
        if following is None or following.due_at is None or (ending and not ending.began):
            return Turn(books.runs, None)
        wait = following.due_at - ledger.now
        return Turn(books.runs, wait, wait <= 0 and following.job_key != RECURRING)

    def _execute(self, spec: Spec, job: JobRow, run: Run) -> Ending:
        pid, began, token = os.getpid(), time.monotonic(), active_run.set(run)
        failure: BaseException | None = None
        try:
            with self._in_context():
                try:
                    result = check_ran(spec.func(**json.loads(job.kwargs)))
                    detail = run._progress or "" if result is None else storable(str(result), 1000)
                except BaseException as error:
                    failure = error  # even if the context swallows it
                    raise
                finally:
                    if os.getpid() != pid:  # the task forked, and this child has no run to record
                        os._exit(_exit_code(failure))
        except BaseException as error:
            failure = error
        finally:
            active_run.reset(token)
        duration = time.monotonic() - began
        # A stop stands even if the task caught it, since work was left undone.
        failure = run._stop or failure
        if failure is None:
            return Ending("ok", detail, duration)
        if isinstance(failure, KeyboardInterrupt):
            raise failure
        if isinstance(failure, Stop) and failure.outcome in ("stopped", "cancelled"):
            return Ending(failure.outcome, str(failure), duration)
        if self.on_error is not None:
            self.on_error(failure)
        if isinstance(failure, Stop):
            return Ending(failure.outcome, str(failure), duration)
        if isinstance(failure, CannotStart):
            return Ending("failed", str(failure), began=False)
        return Ending("failed", describe_error(failure), duration)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A framework's context comes last in the dict, and goes outside the user's own.
            for context in reversed(self.contexts.values()):
                stack.enter_context(context())
            yield

    def report(self, problems: Iterable[Problem]) -> None:
        """Call the hook. No lock is held by now, so a slow one delays no task."""
        if self._on_problem is None:
            return
        for problem in problems:
            try:
                with self._in_context():
                    check_ran(self._on_problem(problem))
            except (Exception, SystemExit):
                log.exception("on_problem failed while reporting: %s", problem)


def _exit_code(failure: BaseException | None) -> int:
    code = failure.code if isinstance(failure, SystemExit) else failure
    return code if isinstance(code, int) else int(code is not None)
