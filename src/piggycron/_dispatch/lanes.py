"""Run one task's jobs side by side for a caller that waits, such as `run_due`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from .._system.threads import Helper, start_thread
from .._worker.terms import Terms
from .._worker.worker import Turn

_TOGETHER_SECONDS = 0.02


def in_lanes(turn: Callable[[Terms], Turn | None], terms: Terms, width: int) -> Turn | None:
    """One turn in this thread, and more in others for as long as each finds a job."""
    helpers: list[Helper] = []
    turns: list[Turn | None] = []
    in_first_turn: list[None] = []

    def widen() -> None:
        if len(helpers) + 1 < width:
            helpers.append(helper := Helper(work))
            try:
                start_thread(helper.run)
            except RuntimeError:
                helpers.remove(helper)

    def work() -> None:
        in_first_turn.append(None)
        try:
            turns.append(last := turn(wide_terms))
        finally:
            in_first_turn.pop()
        # The caller has to wait for a long job anyway, so the other lanes go on beside it.
        while last and last.was_cut_short and last.runs and _lasts(in_first_turn):
            turns.append(last := turn(wide_terms))

    wide_terms = terms._replace(on_backlog=widen)
    try:
        work()
    finally:
        for helper in helpers:
            with suppress(Exception):
                helper.result()
    for helper in helpers:
        helper.result()
    if not (ran := [one for one in turns if one is not None]):
        return None
    runs = sorted(run for one in ran for run in one.runs)
    is_stalled = any(one.is_stalled for one in ran)
    return Turn(runs, any(one.was_cut_short for one in ran) and not is_stalled, is_stalled)


def _lasts(lanes: list[None]) -> bool:
    ends = time.monotonic() + _TOGETHER_SECONDS
    while lanes and time.monotonic() < ends:
        time.sleep(0.001)
    return bool(lanes)
