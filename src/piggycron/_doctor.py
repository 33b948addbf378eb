"""Check that the store can keep its promises on this host."""

from __future__ import annotations

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from ._model.durations import describe_moment
from ._model.records import moment
from ._model.rows import SiteRow
from ._scheduler import Scheduler
from ._store import DATABASE_FILE, Room, Store, StoreError, Tables

_NETWORK = ("nfs", "cifs", "smb", "9p", "ceph", "glusterfs", "lustre", "afs", "fuse")
_USE_A_SERVER = "Move the store to a local disk, or use a postgresql:// or mysql:// store."
_MODES = {
    "thread": "in a background thread",
    "timer": "on a timer",
    "after-response": "after a response, as threads cannot run there",
    "cgi": "under CGI",
    "fork": "in a separate process, as threads stand still under LiteSpeed",
    "run_due": "from run_due() or the command line",
}


SWITCHED_OFF = "piggycron is switched off here: jobs are stored, but requests start nothing"
STARVED_FIX = (
    "Have the host keep the CPU on between requests, or have its scheduler call `piggycron run`. "
    "Until then, tasks advance only while visitors are being served."
)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    fix: str = ""


def examine(scheduler: Scheduler) -> Iterator[Finding]:
    store = scheduler.dispatcher.site.store
    if not scheduler.enabled:
        fix = "On the live site, remove enabled=False and PIGGYCRON_ENABLED=0."
        yield Finding("warning", "switch", SWITCHED_OFF, fix)
    if store.folder is not None:
        yield _permissions(store.folder)
        yield from _file_system(store.folder)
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
        yield Finding("ok", "store", f"{store} can be read and written; it was made {age}")
        yield _exclusion(store)
        yield _last_look(db)
        yield from _cpu(db)
        yield from _tasks(scheduler)
    except StoreError as error:
        fix = "Check the URL, the account's rights, and that the server is up."
        if store.folder is not None:
            fix = "Remove that cause. A damaged file can be restored from a backup, or moved away."
        yield Finding("error", "store", str(error), fix)


def _nearest(folder: str) -> str:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return folder


def _permissions(folder: str) -> Finding:
    existing, quoted = _nearest(folder), shlex.quote(folder)
    if not os.path.isdir(existing):
        return Finding(
            "error", "permissions", f"{existing} is a file", "Name a folder as the store."
        )
    paths = [existing]
    if existing == folder:
        with suppress(OSError):
            paths += [entry.path for entry in os.scandir(folder) if entry.is_file()]
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK):
            fix = f"Run this as the site's user, or: chmod -R u+rwX {shlex.quote(existing)}"
            return Finding("error", "permissions", f"this user cannot write to {path}", fix)
    if existing != folder:
        return Finding("ok", "permissions", f"{folder} can be created")
    owner = os.stat(folder).st_uid
    if strays := [path for path in paths if os.stat(path).st_uid != owner]:
        message = f"{strays[0]} belongs to another user than its folder does"
        return Finding("warning", "permissions", message, f"chown -R SITE_USER {quoted}")
    for path in (path for path in paths if not os.path.basename(path).startswith(".")):
        facts = os.stat(path)
        if facts.st_mode & (0o022 if stat.S_ISDIR(facts.st_mode) else 0o066):
            message = f"{path} is open to other users"
            return Finding("warning", "permissions", message, f"chmod -R go= {quoted}")
    return Finding("ok", "permissions", "the store is private to its owner")


def _file_system(folder: str) -> Iterator[Finding]:
    path, kind, longest = os.path.realpath(_nearest(folder)), "of an unknown kind", -1
    with suppress(OSError), open("/proc/mounts", errors="replace") as mounts:
        for line in mounts:
            _, point, mounted, *_ = line.split()
            point = point.replace("\\040", " ").rstrip("/")
            if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
                kind, longest = mounted, len(point)
    if kind.startswith(_NETWORK):
        message = f"the file system ({kind}) may not carry locks between machines"
        yield Finding("warning", "file system", message, _USE_A_SERVER)
    elif kind in ("tmpfs", "ramfs"):
        message = f"the file system ({kind}) is emptied when the machine restarts"
        yield Finding("warning", "file system", message, _USE_A_SERVER)
    else:
        yield Finding("ok", "file system", f"the file system is {kind}")
    if shutil.disk_usage(path).free < 5_000_000:
        fix = "Delete something. Tasks still run, but new jobs may be refused."
        yield Finding("warning", "space", "under 5 MB of disk space is left", fix)


def _exclusion(store: Store) -> Finding:
    def taken_by_child() -> int:
        if (pid := os.fork()) == 0:
            code = 2
            try:
                with store.locks("doctor") as held:
                    code = int(bool(held))
                store.close()
            finally:
                os._exit(code)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    try:
        with store.locks("doctor"):
            while_held = taken_by_child()
        afterwards = taken_by_child()
    except StoreError as error:
        return Finding("error", "lock", str(error), _USE_A_SERVER)
    except OSError as error:
        fix = "Try again when fewer processes are running."
        return Finding("warning", "lock", f"cannot start a second process: {error}", fix)
    if (while_held, afterwards) == (0, 1):
        return Finding("ok", "lock", "a held lock keeps a second process out")
    message = "took a lock that was held" if while_held == 1 else "could not take a free lock"
    return Finding("error", "lock", f"a second process {message}", _USE_A_SERVER)


def _never_looked() -> Finding:
    fix = "Wrap the app in SchedulerMiddleware with this same store, restart it and open a page."
    return Finding("warning", "last look", "the site has never looked for work", fix)


def _last_look(db: Tables) -> Finding:
    if db.site.looked_at is None:
        return _never_looked()
    when, mode = describe_moment(moment(db.site.looked_at)), _MODES.get(db.site.look_mode or "")
    message = f"the site last looked for work {when}, {mode} (noted once a minute)"
    if db.now - db.site.looked_at < 3600:
        return Finding("ok", "last look", message)
    fix = "With no requests nothing runs. Point an uptime monitor at HealthApp, or use timer=True."
    return Finding("warning", "last look", message, fix)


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
        if not status.healthy:
            fix = f"See why with: piggycron history -v {shlex.quote(name)}"
            yield Finding("warning", "tasks", f"task {name!r} is {status.state}", fix)
        elif from_config and spec and not (spec.rule or status.last_started or status.next_due):
            message = f"task {name!r} has no schedule, and has never been asked to run"
            yield Finding(
                "warning", "tasks", message, 'To make it recur, add every = "1h" or cron.'
            )
