"""Prove with a second process that the store's locks work.

It is a fresh Python, since a fork of a web worker would inherit its threads' half-done work.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from subprocess import PIPE, STDOUT

from .._store import Store, StoreError
from .._store.folder import lock_path
from .._system import pipes, processes
from .._system.locks import FileLock
from .finding import USE_A_SERVER, Finding

_HELD, _RELEASED = "doctor", "doctor-released"
_PATIENCE = 20.0


def check_locks(store: Store) -> Finding:
    try:
        taken = _taken_by_another_process(store)
    except StoreError as error:
        return Finding("error", "lock", str(error), USE_A_SERVER)
    except OSError as error:
        fix = "Try again in a while. The host may limit the number of processes."
        return Finding("warning", "lock", f"the locks could not be tried: {error}", fix)
    if taken == [_RELEASED]:
        return Finding("ok", "lock", "a held lock keeps a second process out")
    message = "took a lock that was held" if _HELD in taken else "could not take a free lock"
    return Finding("error", "lock", f"a second process {message}", USE_A_SERVER)


def _taken_by_another_process(store: Store) -> list[str]:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with store.locks(_HELD) as held:  # which also keeps two checks apart
            if held:
                with store.locks(_RELEASED):
                    pass
                return _ask(store)
        time.sleep(0.05)
    raise TimeoutError("another check is taking long")


def _ask(store: Store) -> list[str]:
    deadline = time.monotonic() + _PATIENCE
    function = f"{__name__}:{try_locks.__name__}"
    with processes.call(function, store.location, stdout=PIPE, stderr=STDOUT) as process:
        output = b""
        for chunk in pipes.follow(process.stdout.fileno(), lambda: time.monotonic() > deadline):
            output += chunk
        if time.monotonic() > deadline:
            process.kill()
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    with suppress(ValueError):
        taken, trouble = json.loads(last_line)
        if trouble:
            raise StoreError(trouble)
        return list(taken)
    raise ChildProcessError(f"a second process gave no answer. {last_line:.200}".strip())


def try_locks(location: str) -> None:
    """This is the second process."""
    store, taken, trouble = Store(location), [], None
    try:
        taken = [name for name in (_HELD, _RELEASED) if _can_take(store, name)]
    except (StoreError, OSError) as error:
        trouble = str(error)
    store.close()
    print(f"\n{json.dumps([taken, trouble])}")
    os._exit(0)


def _can_take(store: Store, name: str) -> bool:
    if store.folder is None:
        return not store.connection.is_held(name)
    # The file alone, or the mark on its folder would hide a file system whose locks do nothing.
    if lock := FileLock.try_acquire(lock_path(store.folder, name)):
        lock.release()
    return lock is not None
