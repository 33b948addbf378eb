"""The one loop that runs jobs: lock, claim, call, record."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from typing import NamedTuple

from .._model.rows import RunRow
from .._model.spec import TaskSpec
from .._model.states import Outcome
from .._model.transitions import Ending
from .._store import release
from .._system.log import logger
from . import monitors
from .call import Ended, call
from .control import Control
from .errors import ends_process
from .lane_locks import try_lane
from .lanes import Lane, exchange
from .sharing import Seat, SharedCommits
from .site import Listener, Site, run_locks
from .terms import RunLost, Terms

_TURN_SECONDS = 1.0
_NEVER_CALLED = Ending(Outcome.STOPPED, "its worker was in trouble before it began")


class Turn(NamedTuple):
    runs: list[RunRow]
    was_cut_short: bool = False
    """Whether it ended only to give others their turn, so that more may be due."""
    is_stalled: bool = False
    """Whether running the task again at once would get nowhere."""


class Worker:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._commits: defaultdict[tuple[int, str], SharedCommits] = defaultdict(SharedCommits)
        self._unrecorded: list[tuple[int, Lane]] = []

    def turn(self, spec: TaskSpec, terms: Terms) -> Turn | None:
        """Run the task's due jobs for about a second. None means that its locks are all held."""
        store, only = self._site.store, self._site.only
        if only is not None and spec.name not in only:
            return Turn([])
        with store.connection.kept_open():
            for number in range(spec.concurrency):
                if locks := try_lane(store, spec.name, number, run_locks(spec, number)):
                    return self._in_lane(Lane(store, spec, terms, number, locks))
        return None

    def _in_lane(self, lane: Lane) -> Turn:
        commits, seat = self._commits[os.getpid(), lane.spec.name], Seat(lane)
        commits.lanes.add(lane)
        try:
            return self._run_jobs(seat, commits)
        except RunLost:
            seat.lane.ended = seat.lane.claim = seat.lane.attempted = None
            raise
        finally:
            commits.leave(seat)
            self._let_go(seat.lane)

    def _let_go(self, lane: Lane) -> None:
        if uncalled := lane.claim:  # as after Ctrl+C
            lane.ended = Ended(uncalled, uncalled.run, _NEVER_CALLED)
        if lane.ended is None and lane.attempted is None:
            release(lane.locks)
            return
        # While its lock is held, nobody takes the run for interrupted.
        self._unrecorded.append((os.getpid(), lane))
        if uncalled:
            self.record_leftovers()

    def _run_jobs(self, seat: Seat, commits: SharedCommits) -> Turn:
        # Lanes end their turns together, so that their last commits are shared too.
        if len(commits.lanes) < 2 or time.monotonic() >= commits.turn_ends:
            commits.turn_ends = time.monotonic() + _TURN_SECONDS
        spec, terms, ends = seat.lane.spec, seat.lane.terms, commits.turn_ends
        seat.lane.wants_job = not terms.is_over()
        commits.exchange(seat)
        if seat.lane.claim and spec.concurrency > 1 and terms.on_backlog:
            terms.on_backlog()
        while claim := (lane := seat.lane).claim:
            monitors.announce(lane.store, spec, Outcome.RUNNING)
            control = Control(lane.store, spec, claim, lane.terms, lane.locks)
            lane.claim = None
            ended = lane.ended = call(self._site, control, claim)
            lane.is_stalled = ended.ending.outcome == Outcome.STOPPED or not ended.ending.began
            is_done = lane.is_stalled or terms.by_hand or terms.is_over()
            wants_job = not is_done and time.monotonic() < ends
            # A kill in a listener must cost neither this job nor the next.
            lane.wants_job = wants_job and not isinstance(spec.func, Listener)
            terms.persist(lambda: commits.exchange(seat))
            if isinstance(spec.func, Listener):
                self._tell(spec.func, ended)
                lane.wants_job = wants_job and not (lane.alerted or terms.is_over())
                if lane.wants_job:
                    terms.persist(lambda: commits.exchange(seat))
        has_expired = bool(lane.runs) and lane.runs[-1].outcome == Outcome.EXPIRED
        was_cut_short = not lane.wants_job or lane.alerted or has_expired
        is_over = lane.is_stalled or terms.by_hand
        return Turn(lane.runs, was_cut_short and not is_over, lane.is_stalled)

    def _tell(self, listener: Listener, ended: Ended) -> None:
        try:
            with self._site.in_context():
                listener.after_record(ended.claim.job, ended.run, ended.ending)
        except BaseException as error:
            if ends_process(error):
                raise
            logger().exception("task %r: what follows its run failed", ended.run.task)

    def record_leftovers(self) -> None:
        """Try again with runs whose end could not be recorded in the time that their host gave."""
        for _ in range(len(self._unrecorded)):
            pid, lane = self._unrecorded.pop(0)
            if pid != os.getpid():
                continue
            lane.wants_job, ended = False, lane.ended
            try:
                exchange([lane])
                if ended and isinstance(lane.spec.func, Listener):
                    self._tell(lane.spec.func, ended)
                if claim := lane.claim:  # its commit had gone through, and nobody called it
                    lane.ended = Ended(claim, claim.run, _NEVER_CALLED)
                    exchange([lane])
            except RunLost:
                pass
            except Exception:
                self._unrecorded.append((pid, lane))
                continue
            release(lane.locks)
