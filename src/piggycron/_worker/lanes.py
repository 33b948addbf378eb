"""A lane is one of a task's locks, under which jobs run one after another.

One commit ends a lane's run and starts its next.
"""

from __future__ import annotations

from itertools import groupby

from .._model.rows import JobRow, RunRow
from .._model.spec import TaskSpec
from .._model.states import JobState, Outcome
from .._store import Lock, Store
from . import claims, orders
from .call import Ended
from .claims import Claim
from .journal import write_items
from .queue import TaskQueue
from .site import edit_task
from .terms import RunLost, Terms


class Lane:
    def __init__(
        self, store: Store, spec: TaskSpec, terms: Terms, number: int, locks: list[Lock]
    ) -> None:
        self.store, self.spec, self.terms = store, spec, terms
        self.number, self.locks = number, locks
        self.ended: Ended | None = None
        self.wants_job = True
        self.claim: Claim | None = None
        self.runs: list[RunRow] = []
        self.alerted = self.is_stalled = False
        self.is_sure = False
        """Whether we know that no run but ours is recorded as running under this lock."""
        self.attempted: Claim | None = None
        """A claim whose commit may have gone through, though it seemed to fail."""

    @property
    def is_lost(self) -> bool:
        return any(lock.lost for lock in self.locks)


def exchange(lanes: list[Lane]) -> None:
    """Record what these lanes have ended, and claim a job for each that wants one."""
    first = lanes[0]
    try:
        queue, found = edit_task(first.store, first.spec, lambda queue: _exchange(queue, lanes))
    except BaseException:
        for lane in lanes:
            lane.is_sure = False
        raise
    for lane in lanes:
        lane.runs += [run for run in queue.finished if run.lock == lane.number]
        lane.ended, lane.attempted, lane.claim = None, None, found.get(lane.number)
        lane.is_sure, lane.alerted = True, queue.alerted


def _exchange(queue: TaskQueue, lanes: list[Lane]) -> tuple[TaskQueue, dict[int, Claim]]:
    db, runs_before, found = queue.db, queue.row.runs, {}
    if endings := [lane.ended for lane in lanes if lane.ended]:
        jobs = db.jobs_with_ids([ended.run.job for ended in endings])
        for ended in endings:
            _record(queue, jobs.get(ended.run.job), ended)
    for lane in lanes:
        if not (lane.is_sure or lane.is_lost):
            if lane.attempted and db.run(*lane.attempted.run[:2]) == lane.attempted.run:
                found[lane.number] = lane.attempted
            else:
                claims.recover(queue, lane.number)
    # Only this transaction may have shown that a lock went with its connection.
    wanting = [
        lane for lane in lanes if lane.wants_job and not (lane.is_lost or lane.number in found)
    ]
    if db.is_shared:
        wanting = [lane for lane in wanting if lane.number == 0]
    if queue.alerted:  # turns that have run a job end here, so that the problem is delivered
        wanting = [lane for lane in wanting if not lane.ended]
    for _, group in groupby(wanting, lambda lane: lane.terms.for_claims):
        alike = list(group)
        if (terms := alike[0].terms).by_hand:
            orders.run_now(queue)
        numbers = [lane.number for lane in alike]
        for lane, claim in zip(alike, claims.claim(queue, terms, numbers), strict=False):
            found[lane.number] = lane.attempted = claim
    claims.note_rate(queue)
    if queue.row.runs > runs_before:
        db.prune_runs(queue.row.name, queue.row.runs, queue.row.runs - runs_before)
    return queue, found


def _record(queue: TaskQueue, job: JobRow | None, ended: Ended) -> None:
    db, run, ending = queue.db, ended.run, ended.ending
    if job is None or job.state != JobState.RUNNING or job.run != run.number:
        _record_late(queue, job, ended)
        return
    if ended.unsaved or ended.undone:
        fitting = [i for i in ended.unsaved if not db.short_of_room or len(i.value or "") < 1000]
        write_items(db, fitting, ended.undone)
        run = run._replace(progressed_at=db.now) if fitting else run
    if ended.claim.rate_start and (limiter := claims.job_limiter(queue)):
        limiter.end(db, ended.claim.rate_start, run.started_at, ending.duration or 0)
    claims.settle(queue, job, run, ending)


def _record_late(queue: TaskQueue, job: JobRow | None, ended: Ended) -> None:
    """The run lost its lock and was taken for interrupted, or its end is recorded already."""
    run = queue.db.run(*ended.run[:2])
    if run is None and ended.run.number <= queue.row.runs:  # it has left the history
        return
    if run is None or run.job != ended.run.job:
        raise RunLost(f"the store was replaced during a run of {ended.run.task!r}")
    if run.outcome == Outcome.INTERRUPTED and ended.ending.outcome == Outcome.OK:
        if job is not None and job.run == run.number and job.state != JobState.CANCELLED:
            claims.settle(queue, job, run, ended.ending)
        else:
            claims.record(queue, run, ended.ending)
            queue.row.slot_failed &= run.key is not None
