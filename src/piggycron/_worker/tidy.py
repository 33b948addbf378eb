"""Drop what is no longer needed, in commits small enough for a full disk, and give space back."""

from __future__ import annotations

from functools import partial

from .._model.spec import TaskSpec
from .._store import Store, Tables
from .._store.tables.jobs import EndedAt
from .queue import TIDY_EVERY, UNTIDY_LIMIT
from .site import TIDY_LOCK, Site
from .terms import Terms

KEPT_JOBS = 10_000
KEPT_SECONDS = 7 * 86400
KEPT_RESULT_BYTES = 100_000_000
KEPT_ARGUMENT_BYTES = 2_000_000
_SMALL = 1000
"""Arguments and results up to this size count toward neither limit."""


def tidy(site: Site, terms: Terms) -> None:
    """If it is cut short, the next look finds the rest."""
    store = site.store
    with store.connection.kept_open(), store.locks(TIDY_LOCK) as held:
        if not held:
            return
        with store.read(background=True) as db:
            is_time = abs(db.now - db.site.tidied_at) > TIDY_EVERY
            names = [name for name, view in db.views().items() if view.row.untidy >= UNTIDY_LIMIT]
            names += db.tasks_with_jobs_ended_before(db.now - KEPT_SECONDS) if is_time else []
            spent = db.jobs_with_spent_items()
        for job in spent:
            while store.update(partial(_delete_items, job=job)):
                if terms.is_over():
                    return
        for name in dict.fromkeys(names):
            site.look_for([] if name in site.specs else [name])
            _prune_jobs(store, site.spec(name), terms)
        if is_time:
            store.update(partial(_finish, has_hook=site.on_problem is not None))
        store.shrink()


def _delete_items(db: Tables, job: str) -> bool:
    are_left = db.delete_some_items(job, 200 if db.short_of_room else 10_000)
    db.note_spent_items(job, are_left=are_left)
    return are_left


def _prune_jobs(store: Store, spec: TaskSpec, terms: Terms) -> None:
    task = spec.name
    with store.read(background=True) as db:
        through, bulky = _choose_jobs(db, spec)

    def prune_some(db: Tables) -> bool:
        return db.delete_some_ended_jobs(task, through, _jobs_at_once(db))

    while store.update(prune_some):
        if terms.is_over():
            return
    while bulky:
        if terms.is_over():
            return
        del bulky[: store.update(partial(_forget_some_arguments, ids=bulky))]
    store.update(partial(_note_tidy, task=task))


def _choose_jobs(db: Tables, spec: TaskSpec) -> tuple[EndedAt, list[str]]:
    """The latest ended job that must go, and the ids of those that must lose their arguments."""
    task, through = spec.name, (db.now - KEPT_SECONDS, "")
    through = max(through, db.ended_job_behind(task, KEPT_JOBS) or through)
    bulky: list[str] = []
    result_bytes = argument_bytes = 0
    for (ended_at, job), arguments, result in db.large_ended_jobs(task, _SMALL, KEPT_JOBS):
        if spec.keeps_arguments:
            arguments, result = 0, arguments + result
        result_bytes += result
        if result_bytes > KEPT_RESULT_BYTES:
            return max(through, (ended_at, job)), bulky
        if arguments > _SMALL:
            argument_bytes += arguments
            if argument_bytes > KEPT_ARGUMENT_BYTES:
                bulky.append(job)
    return through, bulky


def _jobs_at_once(db: Tables) -> int:
    return 10 if db.short_of_room else 500


def _forget_some_arguments(db: Tables, ids: list[str]) -> int:
    db.forget_arguments(some := ids[: _jobs_at_once(db)])
    return len(some)


def _note_tidy(db: Tables, task: str) -> None:
    if row := db.task(task):
        db.update_task(row, row.copy(untidy=0))


def _finish(db: Tables, has_hook: bool) -> None:
    # With no hook, a call waits a while for another version of the code that has one.
    db.prune_problems(db.now - (KEPT_SECONDS if has_hook else TIDY_EVERY))
    db.update_site(tidied_at=db.now)
