"""Start the detached process of a `process=True` task, and see that it got going."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from . import _hosts
from ._pipes import read_tail
from ._runner import CannotStart, Runner, Turn
from ._shift import Shift
from ._spec import Spec, launch_lock
from ._store.session import KEPT_RUNS

READY = b"\x00piggycron ready\x00"
_START_LIMIT = 60.0

# The first process exits at once, so its child is nobody's zombie and outlives any worker.
_BOOTSTRAP = """\
import os, sys
if os.fork(): os._exit(0)
os.nice(19)
import json
order = json.load(sys.stdin)
sys.path[:] = order["path"]
from piggycron._child import main
main(order)
"""


def launch(
    runner: Runner, origin: dict[str, str], spec: Spec, shift: Shift, *, wait: bool
) -> Turn | None:
    """Like `Runner.turn`, but the runs are known only if we `wait` for them."""
    # Held until the child has claimed its job, so that other workers do not start one too.
    with runner.store.session() as db, db.locks(launch_lock(spec.name)) as first:
        if not first:
            return None
        with db.locks(*spec.locks) as free:
            if not free:
                return None
            with db.transaction(write=False):
                row, due_at, now = db.find_task(spec.name), db.due_at(spec.name), db.now()
        forced = shift.by_hand or (row is not None and row.forced_key is not None)
        if not forced and (due_at is None or due_at > min(now, shift.cutoff)):
            return Turn([], None)
        order = {
            **origin,
            "path": [os.path.abspath(entry) for entry in sys.path],
            "store": str(runner.store),
            "task": spec.name,
            "trigger": shift.trigger,
            "cutoff": shift.cutoff,
            "by_hand": shift.by_hand,
            "awaited": wait,
            "contexts": list(runner.contexts),
        }
        try:
            _spawn(order, wait)
        except (CannotStart, OSError) as error:
            failure = CannotStart(f"its process could not start: {error}")
        else:
            if not wait:
                return Turn([], None)
            with db.transaction(write=False):
                runs = db.runs(spec.name, KEPT_RUNS)
            return Turn([run for run in runs[::-1] if run.number > (row.runs if row else 0)], None)

    def fail(**kwargs: object) -> None:
        raise failure

    return runner.turn(spec._replace(func=fail), shift)


def _spawn(order: dict[str, object], wait: bool) -> None:
    environ = {name: value for name, value in os.environ.items() if name != "GATEWAY_INTERFACE"}
    # Until it is ready the child's errors come to us. Then they join its output in our log.
    child = _hosts.popen(
        [_hosts.python(), "-P", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=2,
        stderr=subprocess.PIPE,
        env=environ,
        start_new_session=True,
    )
    with child:
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(order).encode())
        child.wait()
        output, in_time = read_tail(child.stderr, time.monotonic() + _START_LIMIT, until=READY)
        if READY not in output:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            text = output.decode(errors="replace").strip()
            gist = text.rpartition("\n")[2] if in_time else f"it took over {_START_LIMIT:g} s"
            raise CannotStart(f"{gist or 'it exited without a word'}\n{text}")
        if wait:
            read_tail(child.stderr, math.inf)
