"""The run in progress, as its task sees it: checkpoints, steps and items."""

from __future__ import annotations

import _thread
import json
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Literal, TypeVar

from ._durations import describe_duration
from ._items import Tally, item_label
from ._records import moment
from ._shift import Shift
from ._spec import Spec, check_plain_function, check_ran
from ._store import Session, Store, StoreError
from ._store.rows import JobRow, Mark, TaskRow
from ._text import storable, to_json

Item = TypeVar("Item")

_HERE = os.path.dirname(__file__)
_VALUES = (str, int, float, tuple, list, dict, os.PathLike)
_POLL_SECONDS = 0.005
_PROGRESS_SECONDS = 0.25

active_run: ContextVar[Run] = ContextVar("piggycron_run")


def current_run() -> Run:
    """The run in progress. Only a task that the scheduler called has one."""
    try:
        return active_run.get()
    except LookupError:
        raise RuntimeError(
            "current_run() works only in the thread of a task that the scheduler is running; "
            "use task.schedule(), or piggycron.testing.sandbox in tests"
        ) from None


class Stop(BaseException):
    """Ends a run at a checkpoint. Not an Exception, so that a task's handlers let it pass."""

    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


def describe_error(error: BaseException) -> str:
    """The error's gist on the first line, and then its traceback."""
    report = traceback.TracebackException.from_exception(error)
    while len(report.stack) > 1 and os.path.dirname(report.stack[0].filename) == _HERE:
        del report.stack[0]
    gist = f"{type(error).__name__}: {report}".partition("\n")[0].rstrip(": ")
    return f"{gist}\n{''.join(report.format()).rstrip()}"


class Run:
    due_at: datetime
    """The slot that this run is for."""
    attempt: int
    """1, plus one for each retry."""
    key: str | None
    """A one-off job's key."""
    last_success: datetime | None
    """When the task's last successful job began."""

    def __init__(
        self, store: Store, db: Session, spec: Spec, job: JobRow, row: TaskRow, shift: Shift
    ) -> None:
        self.due_at = moment(job.slot)
        self.attempt = row.attempt
        self.key = row.job_key or None
        self.last_success = moment(row.last_success)

        self._store, self._db, self._spec, self._job, self._shift = store, db, spec, job, shift
        self._number = row.runs
        self._owner = (os.getpid(), _thread.get_ident())
        self._began = time.monotonic()
        self._polled = (-1, 0.0)
        self._marks: dict[str, Mark] | None = {} if job.begun_at is None else None
        self._unsaved: tuple[Mark, bool] | None = None  # and whether it has a row already
        self._scope = ""
        self._calls: Counter[str] = Counter()
        self._unrepeatable = 0  # how many "skip" items we are inside
        self._progress: str | None = None
        self._progress_shown = 0.0
        self._progressed = False
        self._stop: Stop | None = None

    def checkpoint(self) -> None:
        """End the run here if it must yield: to shutdown, pause, cancel, timeout or the budget."""
        orders, polled = self._polled
        row = None
        stale = orders != self._store.orders or time.monotonic() - polled > _POLL_SECONDS
        if stale and self._stop is None and self._is_owner():
            with self._transaction(write=False) as row:
                pass
        self._decide(row, budget=True)
        self._obey()

    def step(self, name: str, func: Callable[..., Any], *args: object) -> Any:
        """Call `func(*args)` and store its JSON result, or return the stored one on resuming."""
        check_plain_function(f"step {name!r}", func)
        mark_name = self._name(f"step {name}")
        mark = self._stored().get(mark_name)
        if mark is None:
            self._advance()
            with self._inside(mark_name):
                result = check_ran(func(*args))
            mark = Mark(mark_name, "done", to_json(f"the result of step {name!r}", result))
            self._unsaved, self._progress = (mark, False), f"step {name!r:.200} done"
            self._save()
        return json.loads(mark.value or "null")

    def each(
        self,
        items: Iterable[Item],
        action: Callable[[Item], object],
        *,
        in_doubt: Literal["skip", "repeat"],
        key: Callable[[Item], object] = str,
    ) -> None:
        """Call `action(item)` for each item that this job has not done yet.

        `in_doubt` says what becomes of an item that was under way when the process was killed.
        If any item fails, the rest are still done, and then this raises.
        """
        if in_doubt not in ("skip", "repeat"):
            raise ValueError(f"in_doubt={in_doubt!r} must be 'skip' or 'repeat'")
        if isinstance(items, str | bytes):
            raise TypeError("each() needs a collection of items, not one string")
        check_plain_function("the action", action)
        scope, marks, skip = self._name("each"), self._stored(), in_doubt == "skip"
        tally = Tally(len(items) if isinstance(items, Sized) else None)
        seen: set[str] = set()
        try:
            for item in items:
                label = item_label(key(item))
                name = _digest(scope, label)
                if name in seen:
                    # Equal text is one item; two objects that merely print alike may be two.
                    tally.add_repeat(label, unclear=key is str and not isinstance(item, _VALUES))
                    self._progress = str(tally)
                    continue
                seen.add(name)
                if name not in marks:
                    started = Mark(name, "started", storable(label, 200))
                    self._advance(started if skip else None)
                    marks[name] = self._do(action, item, started, skip, tally)
                    self._unsaved = (marks[name], skip)
                tally.add(marks[name])
                self._progress = str(tally)
        finally:
            if self._is_owner():
                self._save()
        tally.raise_failures()

    def _do(
        self, action: Callable[[Item], object], item: Item, mark: Mark, skip: bool, tally: Tally
    ) -> Mark:
        self._unrepeatable += skip
        try:
            with self._inside(mark.name):
                check_ran(action(item))
        except Exception as error:
            if not self._is_owner():  # the action forked
                raise
            tally.first_error = tally.first_error or error
            gist = describe_error(error).partition("\n")[0]
            return Mark(mark.name, "failed", storable(f"{mark.value!r}: {gist}", 400))
        finally:
            self._unrepeatable -= skip
        if self._stop is not None:  # the action caught our Stop, and so did not finish
            raise self._stop
        return Mark(mark.name, "done")

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), _thread.get_ident())

    def _name(self, call: str) -> str:
        """Name a call by what encloses it, and by how often it has been made there."""
        if not self._is_owner():
            raise RuntimeError("step() and each() work only in the task's own thread and process")
        self._calls[call] += 1
        return _digest(self._scope, f"{self._calls[call]} {call}")

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        outer = self._scope, self._calls
        self._scope, self._calls = name, Counter()
        try:
            yield
        finally:
            self._scope, self._calls = outer

    def _stored(self) -> dict[str, Mark]:
        if self._marks is None:
            with self._transaction(write=False):
                self._marks = {mark.name: mark for mark in self._db.marks(self._job.id)}
        return self._marks

    @contextmanager
    def _transaction(self, *, write: bool, urgent: bool = False) -> Iterator[TaskRow]:
        orders = self._store.orders
        try:
            if write:
                self._db.connection.make_room(urgent=urgent)
            with self._db.transaction(write=write):
                row = self._db.find_task(self._spec.name)
                if row is None or (row.running_job, row.runs) != (self._job.id, self._number):
                    raise self._db.connection.failure("this run has lost its lock")
                yield row
        except StoreError as error:
            self._stop = Stop("failed", str(error))
            raise self._stop from None
        self._polled = (orders, time.monotonic())

    def _advance(self, started: Mark | None = None) -> None:
        """Be a checkpoint before new work. One commit ends the last item and starts the next."""
        self._obey()
        with self._transaction(write=bool(started or self._unsaved)) as row:
            # The budget waits for some progress, or a slow start would repeat for ever.
            self._decide(row, budget=self._progressed or self._unsaved is not None)
            self._write(row, started if self._stop is None else None)
        self._obey()

    def _save(self) -> None:
        if self._unsaved is not None:
            self._progress_shown = 0.0
            # Urgent, so that on a full disk the steps of a long cleanup are still saved.
            with self._transaction(write=True, urgent=True) as row:
                self._write(row, None)

    def _write(self, row: TaskRow, started: Mark | None) -> None:
        unsaved, self._unsaved = self._unsaved, None
        if unsaved is None and started is None:
            return
        if unsaved is not None and unsaved[1]:
            self._db.change_marks(self._job.id, [unsaved[0]])
        elif unsaved is not None:
            self._db.add_mark(self._job.id, unsaved[0])
        if started is not None:
            self._db.add_mark(self._job.id, started)
        self._progressed = True
        if self._stop or time.monotonic() - self._progress_shown > _PROGRESS_SECONDS:
            self._progress_shown = time.monotonic()
            row.progressed_at, row.progress = self._db.now(), self._progress
            self._db.save_task(row)

    def _decide(self, row: TaskRow | None, *, budget: bool) -> None:
        timeout = self._spec.timeout
        if self._stop is not None:
            return
        if timeout is not None and time.monotonic() - self._began > timeout:
            self._stop = Stop("timeout", f"ran past its timeout of {describe_duration(timeout)}")
        elif self._unrepeatable:  # yielding here would leave the item in doubt
            return
        elif row and row.flagged == "cancelled":
            self._stop = Stop("cancelled", "its job was cancelled")
        elif row and (row.paused or self._db.site.paused) and row.forced_key != row.job_key:
            self._stop = Stop("stopped", "paused; it goes on when resumed")
        elif self._shift.stopping():
            self._stop = Stop("stopped", "its process is shutting down; it goes on in another")
        elif budget and self._shift.spent():
            self._stop = Stop("stopped", "the time budget is spent; it goes on at a later request")

    def _obey(self) -> None:
        if self._stop is not None:
            raise self._stop


def _digest(scope: str, label: str) -> str:
    import hashlib

    text = f"{scope} {label}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()
