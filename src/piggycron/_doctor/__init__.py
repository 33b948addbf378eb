"""Check that the store can keep its promises on this host."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from .._model.durations import describe_moment
from .._model.rows import SiteRow
from .._model.zones import moment
from .._scheduler import Scheduler
from .._store import DATABASE_FILE, Full, Room, Store, StoreError, Tables
from .finding import Finding
from .folder import check_disk, check_permissions, check_release
from .guards import check_guards
from .locks import check_locks

__all__ = ["STARVED_FIX", "SWITCHED_OFF", "Finding", "examine", "is_starved"]

_YOUNG = 7 * 86400
_MODES = {
    "thread": "in a background thread",
    "timer": "on a timer",
    "after-response": "after a response, as threads cannot run there",
    "cgi": "under CGI",
    "fork": "in a separate process, as threads stand still under LiteSpeed",
    "run_due": "from the command line or a script",
}


SWITCHED_OFF = "piggycron is switched off here: jobs are stored, but requests start nothing"
STARVED_FIX = (
    "Have the host keep the CPU on between requests, or have its scheduler call `piggycron run`. "
    "Until then, tasks advance only while visitors are being served."
)


def examine(scheduler: Scheduler) -> Iterator[Finding]:
    """Safe in any thread of a web worker. It starts one short-lived process."""
    store = scheduler.dispatcher.site.store
    if not scheduler.enabled:
        fix = "On the live site, remove enabled=False and PIGGYCRON_ENABLED=0."
        yield Finding("warning", "switch", SWITCHED_OFF, fix)
    if store.folder is not None:
        yield check_permissions(store.folder)
        yield from check_disk(store.folder)
        if not os.path.exists(os.path.join(store.folder, DATABASE_FILE)):
            yield _never_looked()
            return
    try:
        with store.write(room=Room.NONE) as db:
            # Every other check passes on a file whose middle is damaged.
            verdict = db.execute("PRAGMA quick_check(1)") if store.folder else []
        if verdict and verdict[0][0] != "ok":
            raise store.connection.failure(f"it is damaged: {verdict[0][0]}")
        age = describe_moment(moment(db.site.created_at))
        yield _room(store) or Finding(
            "ok", "store", f"{store} can be read and written; it was made {age}"
        )
        if store.folder is not None:
            yield from check_guards(store.folder)
            yield from check_release(store.folder) if db.now - db.site.created_at < _YOUNG else ()
        yield check_locks(store)
        yield _last_look(db)
        yield from _cpu(db)
        yield from _tasks(scheduler)
    except StoreError as error:
        fix = "Check the URL, the account's rights, and that the server is up."
        if store.folder is not None:
            fix = "Remove that cause. A damaged file can be restored from a backup, or moved away."
        yield Finding("error", "store", str(error), fix)


def _room(store: Store) -> Finding | None:
    try:
        with store.write(room=Room.AMPLE):
            return None
    except Full:
        fix = "Delete files to free space. A cleanup's trash folder uses space too."
        return Finding("error", "store", f"{store} has no room, so new jobs are refused", fix)


def _never_looked() -> Finding:
    fix = "Wrap the app in SchedulerMiddleware with this same store, restart it and open a page."
    return Finding("warning", "last check", "the site has never checked for due work", fix)


def _last_look(db: Tables) -> Finding:
    if db.site.looked_at is None:
        return _never_looked()
    when, mode = describe_moment(moment(db.site.looked_at)), _MODES.get(db.site.look_mode or "")
    message = f"the site last checked for due work {when}, {mode} (noted once a minute)"
    if db.now - db.site.looked_at < 3600:
        return Finding("ok", "last check", message)
    fix = "With no visitors nothing runs. Have an uptime monitor call the site's health URL."
    return Finding("warning", "last check", message, fix)


def is_starved(site: SiteRow, now: float) -> bool:
    return site.starved_at is not None and abs(now - site.starved_at) < 86400


def _cpu(db: Tables) -> Iterator[Finding]:
    if is_starved(db.site, db.now):
        when = describe_moment(moment(db.site.starved_at))
        message = f"background work got no CPU {when}: the host froze the site between requests"
        yield Finding("warning", "CPU", message, STARVED_FIX)


def _tasks(scheduler: Scheduler) -> Iterator[Finding]:
    from_config = "config" in scheduler.dispatcher.engine.origin
    for status in scheduler.status():
        name, spec = status.name, scheduler.dispatcher.site.specs.get(status.name)
        if status.orphan and not status.paused and (status.waiting_jobs or status.stored_schedules):
            message = f"task {name!r} is not in the code, so nothing runs the work that it has"
            fix = "Declare it again under that name, or cancel its jobs on its page."
            yield Finding("warning", "tasks", message, fix)
        elif status.doubts:
            fix = f"Check it on the task's page, or with: piggycron dismiss {shlex.quote(name)}"
            yield Finding("warning", "tasks", f"task {name!r} has work in doubt", fix)
        elif not status.healthy:
            fix = f"See why on the task's page, or with: piggycron history -v {shlex.quote(name)}"
            yield Finding("warning", "tasks", f"task {name!r} is {status.state}", fix)
        elif from_config and spec and not (spec.rule or status.last_started or status.next_due):
            message = f"task {name!r} has no schedule, and has never been asked to run"
            yield Finding(
                "warning", "tasks", message, 'To make it recur, add every = "1h" or cron.'
            )
