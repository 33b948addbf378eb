"""One look at the store: what is due, and what has gone wrong since the last look."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .._model.rows import RunRow, TaskRow
from .._model.spec import TaskSpec
from .._model.states import ProblemKind
from .._store import Store, Tables, TaskView
from .assess import ABANDONED_AFTER, Assessment, Trouble
from .lane_locks import lane_if_free
from .queue import REMINDER_PERIOD, TIDY_EVERY, UNTIDY_LIMIT, Reported, TaskQueue, read_reported
from .site import Site, edit_task, report_lock, run_locks, task_lock

if TYPE_CHECKING:
    from .terms import Terms

_NOTE_LOOK_EVERY = 60
_AWAITED = ("run_due", "sandbox")
_REPORTS_OF_FAILURE = [ProblemKind.FAILED, ProblemKind.INTERRUPTED, ProblemKind.EXPIRED]

OnFault = Callable[[str, Exception], object]
"""Hears of one task's trouble, which must stop no other task."""


class Due(NamedTuple):
    spec: TaskSpec
    job_due: float
    slot_due: float

    @property
    def at(self) -> float:
        return min(self.job_due, self.slot_due)

    def is_under(self, terms: Terms, now: float) -> bool:
        return self.job_due <= min(terms.jobs_by, now) or self.slot_due <= min(terms.slots_by, now)


class Look:
    def __init__(self, now: float) -> None:
        self.now = now
        self.due: list[Due] = []
        """Earliest first."""
        self.next_due = math.inf
        self.is_held_up = False
        """Whether something is due that has to wait for a run to end."""
        self.stuck: set[str] = set()
        self.to_report: list[str] = []
        """Tasks with problems that `on_problem` has not heard of."""
        self.is_untidy = False
        # What has to be seen to before any of the above can be relied on.
        self.is_unnoted = self.clock_is_off = self.outbox_is_due = False
        self.unplanned: list[TaskSpec] = []
        self.unreported: list[TaskSpec] = []
        self.orphans: list[str] = []
        """Those that have work."""
        self.undeclared: list[str] = []
        self.running: list[RunRow] = []

    def due_under(self, terms: Terms) -> list[TaskSpec]:
        return [due.spec for due in self.due if due.is_under(terms, self.now)]


def survey(site: Site, on_fault: OnFault, patience: float | None = None) -> Look:
    """Read the store and change nothing."""
    with site.store.read(background=patience is None, patience=patience) as db:
        found, views, looked_at = Look(db.now), db.views(), db.site.looked_at or 0
        found.is_unnoted = not 0 <= db.now - looked_at <= _NOTE_LOOK_EVERY
        found.clock_is_off = db.now < looked_at or db.site.clock_peak is not None
        found.is_untidy = abs(db.now - db.site.tidied_at) > TIDY_EVERY or db.can_shrink()
        found.to_report = db.tasks_with_problems_to_deliver() if site.on_problem else []
        found.outbox_is_due = site.outbox is not None and site.outbox.is_due(db)
        for name in {**site.specs, **views} if site.only is None else sorted(site.only):
            try:
                _consider(found, db, site.spec(name), views.get(name))
            except Exception as error:
                on_fault(name, error)
    found.due.sort(key=lambda due: due.at)
    return found


def _consider(found: Look, db: Tables, spec: TaskSpec, view: TaskView | None) -> None:
    task = Assessment(db, spec, view or TaskView(TaskRow(spec.name)))
    running = task.view.running
    if view is None or not task.is_planned:
        found.unplanned.append(spec)
    if view is not None and any(_unreported(task, db.now)):
        found.unreported.append(spec)
    found.is_untidy |= task.row.untidy >= UNTIDY_LIMIT
    if spec.is_orphan:  # another version of the code may know better what to do with its runs
        found.orphans += [spec.name] if task.has_work else []
        found.running += running if task.is_abandoned else ()
        return
    found.running += running
    if task.has_work and abs(db.now - task.row.declared_at) > ABANDONED_AFTER / 4:
        found.undeclared.append(spec.name)
    if any(map(task.is_stuck, running)):
        found.stuck.add(spec.name)
    due = Due(spec, task.job_due, task.slot_due)
    lanes = 1 if db.is_shared else spec.concurrency
    has_lane = sum(run.lock < lanes for run in running) < lanes
    if due.at <= db.now and has_lane:
        found.due.append(due)
    for at in (due.job_due, due.slot_due, math.inf if task.paused else task.declared_due):
        if at > db.now:
            found.next_due = min(found.next_due, at)
        elif running:
            found.is_held_up = True


def _unreported(task: Assessment, now: float) -> Iterator[tuple[Trouble, bool]]:
    """Each trouble that is new or is owed a reminder, and which of the two."""
    for trouble in task.troubles():
        reported = read_reported(task.row)
        kinds = _REPORTS_OF_FAILURE if trouble.kind == ProblemKind.FAILED else [trouble.kind]
        latest = max(reported.get(kind, Reported()).latest for kind in kinds)
        is_new = latest < trouble.since <= now
        if is_new or abs(now - latest) >= REMINDER_PERIOD:
            yield trouble, is_new


def look(site: Site, on_fault: OnFault, mode: str) -> Look:
    """Survey the store, after settling dead runs, planning new tasks and reporting trouble."""
    store = site.store
    with store.connection.kept_open():
        found = survey(site, on_fault)
        with isolated("", on_fault):
            is_due = found.outbox_is_due or mode in _AWAITED
            if site.outbox is not None and site.outbox.sweep(is_due=is_due):
                found = survey(site, on_fault)
        if site.look_for(found.orphans):
            found = survey(site, on_fault)
        if _repair(site, found, on_fault, mode):
            found = survey(site, on_fault)
        for spec in found.unreported:
            with isolated(spec.name, on_fault):
                edit_task(store, spec, _report)
                found.to_report += [spec.name] if site.on_problem else []
    return found


def _repair(site: Site, found: Look, on_fault: OnFault, mode: str) -> bool:
    store, changed = site.store, False
    if found.is_unnoted or found.undeclared:
        store.update(partial(note_look, found=found, mode=mode))
        changed = found.clock_is_off
    for run in found.running:
        with isolated(run.task, on_fault):
            changed |= recover_if_dead(store, site.spec(run.task), run)
    if found.unplanned:
        changed = True
        store.update(partial(_plan, specs=found.unplanned, on_fault=on_fault))
    return changed


def note_look(db: Tables, found: Look, mode: str) -> None:
    from . import slots

    slots.follow_clock(db)
    db.note_declared(found.undeclared)
    db.update_site(looked_at=db.now, look_mode=mode)


def _plan(db: Tables, specs: list[TaskSpec], on_fault: OnFault) -> None:
    from . import slots

    for spec in specs:
        try:
            with TaskQueue(db, spec) as queue:
                slots.plan(queue)
        except (ValueError, TypeError) as error:
            on_fault(spec.name, error)


def _report(queue: TaskQueue) -> None:
    task = Assessment(queue.db, queue.spec, queue.db.views(queue.row.name)[queue.row.name])
    for trouble, is_new in list(_unreported(task, queue.now)):
        queue.report(trouble.kind, trouble.key, trouble.detail, is_new=is_new)


def recover_if_dead(store: Store, spec: TaskSpec, run: RunRow) -> bool:
    """Settle a run that was seen unfinished, if its lock is free. Says whether it was."""
    from . import claims

    with lane_if_free(store, run.task, run.lock) as free:
        if free:
            edit_task(store, spec, lambda queue: claims.recover(queue, run.lock))
        return free


def is_due(store: Store, spec: TaskSpec, terms: Terms) -> bool:
    with store.read(background=True) as db:
        task = Assessment(
            db, spec, db.views(spec.name).get(spec.name, TaskView(TaskRow(spec.name)))
        )
        return Due(spec, task.job_due, task.slot_due).is_under(terms, db.now)


def is_free(store: Store, *locks: str) -> bool:
    with store.locks(*locks) as free:
        return bool(free)


def needs_work(store: Store, found: Look) -> bool:
    """Whether a full look, and what follows from it, would get anything done."""
    if found.unplanned or found.unreported or found.is_untidy or found.outbox_is_due:
        return True
    wanted = [
        *(run_locks(due.spec, n) for due in found.due for n in range(due.spec.concurrency)),
        *([task_lock(run.task, run.lock)] for run in found.running),
        *([report_lock(name)] for name in found.to_report),
    ]
    return any(is_free(store, *locks) for locks in wanted)


@contextmanager
def isolated(name: str, on_fault: OnFault) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        on_fault(name, error)
