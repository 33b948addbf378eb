"""Run one task's jobs side by side for a caller that waits, such as `run_due`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._system.threads import Helper, start_thread
from .._worker.terms import Terms
from .._worker.worker import Turn


def in_lanes(turn: Callable[[Terms], Turn | None], terms: Terms, width: int) -> Turn | None:
    """One turn in this thread, and more in others for as long as each finds a job."""
    helpers: list[Helper] = []

    def widen() -> None:
        if len(helpers) + 1 < width:
            helpers.append(helper := Helper(partial(turn, wide_terms)))
            try:
                start_thread(helper.run)
            except RuntimeError:
                helpers.remove(helper)

    wide_terms = terms._replace(on_backlog=widen)
    try:
        turns = [turn(wide_terms)]
    finally:
        for helper in helpers:
            with suppress(Exception):
                helper.result()
    ran = [one for one in (*turns, *(helper.result() for helper in helpers)) if one is not None]
    if not ran:
        return None
    runs = sorted(run for one in ran for run in one.runs)
    is_stalled = any(one.is_stalled for one in ran)
    return Turn(runs, any(one.was_cut_short for one in ran) and not is_stalled, is_stalled)
