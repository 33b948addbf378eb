"""Call `on_problem` for what the store holds, so that a kill loses no call."""

from __future__ import annotations

from functools import partial

from .._model.records import Problem
from .._model.rows import ProblemRow
from .._model.spec import check_ran
from .._store import Tables
from .._system.log import logger
from .site import Site, report_lock

_PAUSE_AFTER_ERROR = 15 * 60


def deliver(site: Site, task: str) -> None:
    """Each task has its own lock for this, so a call that blocks holds up only its later ones."""
    store = site.store
    with store.connection.kept_open(), store.locks(report_lock(task)) as held:
        while held and (row := store.update(partial(_take, task=task))):
            store.update(partial(_put_back, row=row, succeeded=_call(site, Problem.of(row))))


def _take(db: Tables, task: str) -> ProblemRow | None:
    # The try counts beforehand, or a hook that kills its process would do so for ever.
    if row := db.problem_to_deliver(task):
        db.schedule_call(row, row.calls_left - 1, row.call_at)
    return row


def _call(site: Site, problem: Problem) -> bool:
    assert site.on_problem is not None
    try:
        with site.in_context():
            check_ran(site.on_problem(problem))
    except (Exception, SystemExit):
        logger().exception("on_problem failed while reporting: %s", problem)
        return False
    return True


def _put_back(db: Tables, row: ProblemRow, succeeded: bool) -> None:
    db.schedule_call(row, 0 if succeeded else row.calls_left - 1, db.now + _PAUSE_AFTER_ERROR)
