"""Start the detached process of a `process=True` task, and see that it got going."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from .._model.spec import TaskSpec
from .._system import processes
from .._system.pipes import read_tail
from .._worker.call import CannotStart
from .._worker.look import is_due, is_free
from .._worker.site import Site, launch_lock, run_locks
from .._worker.terms import Terms
from .._worker.worker import Turn, Worker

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


def context_names(site: Site) -> list[str]:
    return [
        str(getattr(context, "__qualname__", type(context).__name__)) for context in site.contexts
    ]


def launch(
    site: Site, worker: Worker, origin: dict[str, str], spec: TaskSpec, terms: Terms, *, wait: bool
) -> Turn | None:
    """Like `Worker.turn`, but the runs are in the history only."""
    store = site.store
    with ExitStack() as stack:
        # Held until the child has claimed its job, so that other workers do not start one too.
        with store.connection.kept_open(), store.locks(launch_lock(spec.name)) as first:
            lanes = range(spec.concurrency)
            if not first or not any(is_free(store, *run_locks(spec, n)) for n in lanes):
                return None
            if not (terms.by_hand or is_due(store, spec, terms)):
                return Turn([])
            try:
                child = stack.enter_context(_spawn())
                _await_start(child, _order(site, origin, spec, terms))
            except (CannotStart, OSError) as error:
                failure = CannotStart(f"its process could not start: {error}")

                def fail(**kwargs: object) -> None:
                    raise failure

                return worker.turn(spec._replace(func=fail), terms._replace(on_backlog=None))
        if spec.concurrency > 1 and terms.on_backlog:
            terms.on_backlog()
        if wait:
            read_tail(child.stderr, math.inf)
    return Turn([])


def _order(site: Site, origin: dict[str, str], spec: TaskSpec, terms: Terms) -> dict[str, object]:
    return {
        **origin,
        "path": [os.path.abspath(entry) for entry in sys.path],
        "store": str(site.store),
        "task": spec.name,
        "contexts": context_names(site),
        "terms": {
            name: getattr(terms, name) for name in ("trigger", "slots_by", "jobs_by", "by_hand")
        },
        # The code on disk may be newer than ours, and the child must find due what we found due.
        "rule": spec.rule and spec.rule.text,
        "rate": spec.rate,
        "lock": spec.lock,
        "concurrency": spec.concurrency,
    }


def _spawn() -> Any:
    environ = {name: value for name, value in os.environ.items() if name != "GATEWAY_INTERFACE"}
    # Until it is ready the child's errors come to us. Then they join its output in our log.
    return processes.popen(
        [processes.python(), "-P", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=2,
        stderr=subprocess.PIPE,
        env=environ,
        start_new_session=True,
    )


def _await_start(child: Any, order: dict[str, object]) -> None:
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
