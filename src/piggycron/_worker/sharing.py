"""Lanes of one task that reach the store together share a commit.

While their jobs take less time than waking a thread does, one thread runs them all and the others
sleep. One sleeper keeps the time, and wakes the rest as soon as a job holds things up.
"""

from __future__ import annotations

import _thread
from contextlib import suppress

from .._system import threads
from .lanes import Lane, exchange

_GATHER_SECONDS = 0.002
_WAKING_SECONDS = 0.0003
_IN_CASE_THE_TIMEKEEPER_DIES = 0.1


class Seat:
    """A thread's place among the lanes. It may be given another lane at each exchange."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.keeps_time = False
        self.served = threads.real_lock()
        self.served.acquire()


class SharedCommits:
    """The lanes of one task in one process."""

    def __init__(self) -> None:
        self.lanes: set[Lane] = set()
        self.turn_ends = 0.0
        self._mutex = _thread.RLock()
        self._committing = threads.real_lock()
        self._waiting: list[Seat] = []
        self._dozing: list[Seat] = []
        """Those whose lane has its next job, and whose thread has been left asleep."""
        self._expected: set[Lane] = set()
        """Those of the last commit that are not back, and are likely to be soon."""
        self._swaps = 0

    def leave(self, seat: Seat) -> None:
        with threads.holding(self._committing), self._mutex:
            if seat in self._waiting:
                self._waiting.remove(seat)
            self.lanes.discard(seat.lane)
            self._wake_dozing()

    def exchange(self, seat: Seat) -> None:
        """Have the seat's ended run recorded, and leave it with a claim if there is one."""
        lane = seat.lane
        # After a failure a lane goes alone, so that its trouble is no other's.
        if len(self.lanes) < 2 or (lane.ended and not lane.is_sure):
            exchange([lane])
            return
        with self._mutex:
            lane.claim = None
            self._expected.discard(lane)
            if self._dozing and _may_swap(lane, (other := self._dozing[-1]).lane):
                seat.lane, other.lane = other.lane, lane
                self._waiting.append(self._dozing.pop())
                self._swaps += 1
                return
            self._wake_dozing()
            is_last = self._expected.isdisjoint(self.lanes)
            seat.keeps_time = not any(other.keeps_time for other in self._waiting)
            self._waiting.append(seat)
        if is_last:
            with threads.holding(self._committing):
                if seat in self._waiting:
                    self._commit_all(leader=seat)
        self._sleep(seat)
        if not seat.lane.is_sure:  # the shared commit failed
            exchange([seat.lane])

    def _sleep(self, seat: Seat) -> None:
        # Only one wakes often, since each that wakes slows the thread that is working.
        patience = _GATHER_SECONDS if seat.keeps_time else _IN_CASE_THE_TIMEKEEPER_DIES
        swaps = self._swaps
        while not threads.acquire(seat.served, patience):
            if swaps == self._swaps:
                with threads.holding(self._committing):
                    self._wake_dozing()
                    if seat in self._waiting or seat.keeps_time:
                        self._commit_all(leader=None)
            swaps = self._swaps

    def _wake_dozing(self) -> None:
        with self._mutex:
            while self._dozing:
                self._dozing.pop().served.release()

    def _commit_all(self, leader: Seat | None) -> None:
        with self._mutex:
            batch, self._waiting = self._waiting, []
            if not (lanes := [seat.lane for seat in batch]):
                return
            self._expected = {lane for lane in lanes if _took(lane) < _GATHER_SECONDS}
        others = [seat for seat in batch if seat is not leader]
        may_doze = leader and all(_may_swap(lane, leader.lane) for lane in lanes)
        try:
            with suppress(Exception):  # each lane tries again by itself, and meets its own error
                exchange(lanes)
        finally:
            with self._mutex:
                may_doze = may_doze and all(lane.claim and lane in self.lanes for lane in lanes)
                if may_doze and any(seat.keeps_time for seat in others):
                    self._dozing += others
                    batch = [seat for seat in batch if seat is leader]
                for seat in batch:
                    seat.served.release()


def _took(lane: Lane) -> float:
    duration = lane.ended and lane.ended.ending.duration
    return float("inf") if duration is None else duration


def _may_swap(lane: Lane, other: Lane) -> bool:
    return _took(lane) < _WAKING_SECONDS and lane.terms.for_claims == other.terms.for_claims
