"""What each button would do to the store as it is now, and the words for that."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

from .._model.records import Schedule
from .._model.rows import JobRow, RunRow, ScheduleRow, TaskRow
from .._model.states import JobState, Outcome
from .._model.text import check_name, count, summarise
from .._store import Tables, browsing
from .._worker import orders
from .._worker.queue import TaskQueue
from ._clock import Clock
from ._words import name_job, outcome_of, quoted

_JOBS_AT_ONCE = 500


class Refused(Exception):
    """The action does not apply to the store as it is. The text tells the owner why."""


class Order(NamedTuple):
    """What a form asks for."""

    action: str
    task: str | None = None
    target: str = ""
    """The id of a job or of the last doubt shown, a `schedule_target` or a `failure_mark`."""
    seen: str | None = None
    """The `state` of the plan when the form was made."""
    is_confirmed: bool = False


class Question(NamedTuple):
    title: str
    text: str
    button: str


class Plan(NamedTuple):
    apply: Callable[[], object]
    notice: str
    question: Question | None = None
    must_ask: bool = False
    state: str | None = None
    """If the owner saw another state than this, the question is put in any case."""
    go_on: Callable[[TaskQueue], bool] | None = None
    """If `apply` does only a part: this does the next, and says whether there may be more."""


def job_state(job: JobRow) -> str:
    return f"{job.state} {job.run}"


def schedule_target(row: ScheduleRow) -> str:
    """Its key, in a form that no browser alters. Its id changes whenever it is saved."""
    return (row.key or "").encode().hex()


def schedule_state(row: ScheduleRow) -> str:
    return blake2b(repr((row.rule, row.kwargs)).encode(), digest_size=8).hexdigest()


def run_state(latest: RunRow | None) -> str:
    return str(latest.number if latest else 0)


def failure_mark(row: TaskRow, now: float) -> str:
    """Tells the jobs that have failed by now from those that fail later."""
    return f"{row.runs} {float(now)!r}"


def _batch_size(queue: TaskQueue) -> int:
    return 10 if queue.db.short_of_room else _JOBS_AT_ONCE


def plan_for_site(db: Tables, order: Order) -> Plan:
    pause = order.action == "pause"
    if bool(db.site.paused) == pause:
        raise Refused(f"The site {'was already paused' if pause else 'was not paused'}.")
    notice = "Resumed the site. A task that was paused by itself stays paused."
    if pause:
        notice = "Paused all tasks. A run that has started stops at its next checkpoint."
    return Plan(lambda: db.pause_site(pause), notice)


class TaskPlanner:
    """Each method changes nothing. It gives a plan, or raises `Refused`."""

    def __init__(self, queue: TaskQueue, order: Order, clock: Clock, *, enabled: bool) -> None:
        self._queue, self._order, self._clock, self._enabled = queue, order, clock, enabled
        self._name = quoted(queue.row.name)

    def pause(self) -> Plan:
        if self._queue.row.paused:
            raise Refused(f"{self._name} was already paused.")
        notice = f"Paused {self._name}. A run that has started stops at its next checkpoint."
        return Plan(lambda: orders.pause(self._queue), notice)

    def resume(self) -> Plan:
        if not self._queue.row.paused:
            raise Refused(f"{self._name} was not paused by itself.")
        rest = " It waits until the site is resumed too." if self._queue.db.site.paused else ""
        return Plan(lambda: orders.resume(self._queue), f"Resumed {self._name}.{rest}")

    def run(self) -> Plan:
        queue = self._queue
        if reason := queue.spec.why_not_runnable():
            raise Refused(f"Nothing was started: {reason}.")
        job = orders.job_to_take_up(queue)
        if job and job.state == JobState.RUNNING:
            raise Refused(f"{self._name} is already running, so no second run was started.")
        latest = browsing.latest_run_without_key(queue.db, queue.row.name)
        state, has_key = run_state(latest), job is not None and job.key is not None
        if job and has_key:
            # The button knows nothing of this job, so only the question's answer names it.
            if self._order.is_confirmed or self._order.seen != state:
                state += f" {job.id}"
            latest = next(iter(browsing.runs_of_job(queue.db, job, 1)), None)
        name = name_job(job) if job and has_key else self._name
        if job and job.resumable:
            title, button = f"Go on with {name}?", "Go on with it"
            effect = "goes on from where it stopped, and finished work is not repeated"
        else:
            title, button = f"Run {self._name} again?", "Run it again"
            effect = "starts from the beginning"
        repeats = job.begun_at is not None and not job.resumable if job else queue.row.runs > 0
        text = f"{self._tell_of(latest)}The new run {effect}."
        text += " Whatever the task did before, such as sending mail, it may do again." * repeats
        return Plan(
            lambda: orders.run_now(queue),
            f"Queued a run of {name}, which {effect}.{self._delay(by_hand=True)}",
            Question(title, text, button),
            must_ask=repeats or has_key,
            state=state,
        )

    def _tell_of(self, run: RunRow | None) -> str:
        if run is None:
            return ""
        words = "finished" if run.outcome == Outcome.OK else f"ended as {outcome_of(run).text}"
        result = f" ({summarise(run.detail)})" if run.detail else ""
        return f"Its last run started at {self._clock.exact(run.started_at)} and {words}{result}. "

    def _delay(self, *, by_hand: bool = False) -> str:
        queue = self._queue
        if not self._enabled:
            return " piggycron is switched off here, so this copy of the site will not run it."
        if queue.paused and not by_hand:
            return " Nothing runs until the pause is lifted."
        if queue.row.rate_until > queue.now:
            return f" Its rate allows no start before {self._clock.exact(queue.row.rate_until)}."
        return ""

    def _job(self) -> JobRow:
        job = self._queue.db.job(self._order.target)
        if job is None or job.task != self._queue.row.name:
            raise Refused("Nothing was changed: that job has ended, or another has its key now.")
        if job.state in (JobState.DONE, JobState.CANCELLED):
            raise Refused(f"Nothing was changed: {name_job(job)} is already {job.state}.")
        return job

    def _require_code(self) -> None:
        if self._queue.spec.is_orphan:
            raise Refused(f"{self._name} is no longer in the site's code, so nothing can run it.")

    def retry(self) -> Plan:
        self._require_code()
        job = self._job()
        if job.state != JobState.FAILED:
            raise Refused(f"Nothing was changed: {name_job(job)} is already {job.state} again.")
        effect = "takes only what is left" if job.resumable else "starts from the beginning"
        text = f"It failed with: {summarise(job.error or '')}. A retry {effect}."
        return Plan(
            lambda: orders.retry_job(self._queue, job),
            f"Queued a retry of {name_job(job)}, which {effect}.{self._delay()}",
            Question(f"Retry {name_job(job)}?", text, "Retry the job"),
            state=job_state(job),
        )

    def cancel(self) -> Plan:
        job = self._job()
        name, verb = name_job(job), "Cancel"
        if job.cancel_asked:
            raise Refused(f"Nothing was changed: {name} has already been asked to stop.")
        if job.state == JobState.RUNNING:
            text = "It is running. It stops at its next checkpoint, and may still finish."
            notice = f"Asked {name} to stop. It was running, and may still finish."
        elif job.state == JobState.FAILED:
            text = "It has failed. Once it is dismissed, it cannot be retried."
            notice, verb = f"Dismissed {name}.", "Dismiss"
        else:
            text = f"It is due at {self._clock.exact(job.due_at)}. It will be deleted, and not run."
            notice = f"Cancelled {name}."
        text += " Its saved progress is deleted, so a new job would start over." * job.resumable
        text += " Its schedule goes on making jobs." * job.is_slot
        return Plan(
            lambda: orders.cancel_job(self._queue, job),
            notice,
            Question(f"{verb} {name}?", text, f"{verb} the job"),
            must_ask=True,
            state=job_state(job),
        )

    def cancel_schedule(self) -> Plan:
        queue = self._queue
        row = None
        with suppress(ValueError):
            key = check_name("key", bytes.fromhex(self._order.target).decode())
            [row] = queue.db.schedules_with_key(queue.row.name, key)
        if row is None:
            raise Refused("Nothing was changed: that schedule is already gone.")
        name = f"the schedule {quoted(key)} of {self._name}"
        jobs = queue.db.jobs_with_key(row.task, key)
        is_running = any(job.state == JobState.RUNNING for job in jobs)
        running = " Its job is running, and may still finish." * is_running
        text = f"It runs {Schedule.of(row).schedule}. It will be deleted, with any job of its own."
        return Plan(
            lambda: orders.cancel(queue, key),
            f"Cancelled {name}.{running}",
            Question(f"Cancel {name}?", f"{text}{running}", "Cancel the schedule"),
            must_ask=True,
            state=schedule_state(row),
        )

    def retry_all(self) -> Plan:
        self._require_code()
        text = "A job that saved its progress takes only what is left. Any other starts over."
        plan = self._for_all_failed(orders.retry_job, "Retry", "Queued a retry of", text)
        return plan._replace(notice=f"{plan.notice}{self._delay()}")

    def dismiss_all(self) -> Plan:
        text = "Their saved progress is deleted, and they cannot be retried afterwards."
        return self._for_all_failed(orders.cancel_job, "Dismiss", "Dismissed", text)

    def _for_all_failed(
        self, change: Callable[[TaskQueue, JobRow], None], verb: str, done: str, text: str
    ) -> Plan:
        queue = self._queue
        if not (seen := re.fullmatch(r"(\d{1,18}) (\d{1,12}\.\d+)", self._order.target)):
            raise Refused("Nothing was changed: the form was incomplete.")
        limits = (queue.row.name, int(seen[1]), float(seen[2]))
        if not (total := browsing.count_failed_by(queue.db, *limits)):
            raise Refused("Nothing was changed: those jobs have already been dealt with.")

        def do_some(queue: TaskQueue) -> bool:
            some = browsing.jobs_failed_by(queue.db, *limits, _batch_size(queue))
            for job in some:
                change(queue, job)
            return bool(some)

        jobs = f"{count(total, 'failed job')} of {self._name}"
        question = Question(f"{verb} {jobs}?", text, f"{verb} {count(total, 'job')}")
        return Plan(
            lambda: do_some(queue),
            f"{done} {jobs}.",
            question,
            must_ask=True,
            go_on=do_some if total > _batch_size(queue) else None,
        )

    def dismiss_doubts(self) -> Plan:
        queue = self._queue
        doubts, last = queue.db.doubts(queue.row.name, queue.row.doubts), self._order.target
        if not (total := sum(doubt.id <= last for doubt in doubts)):
            raise Refused("Nothing was changed: that work in doubt has already been dismissed.")
        work = f"{count(total, 'report')} of work in doubt for {self._name}"
        text = "Check first whether the work was done. Dismissing runs nothing, and ends the alarm."
        return Plan(
            lambda: orders.dismiss_doubts(queue, last),
            f"Dismissed {work}.",
            Question(f"Dismiss {work}?", text, "I have checked; dismiss"),
            must_ask=True,
        )


TASK_ACTIONS: dict[str, Callable[[TaskPlanner], Plan]] = {
    "pause": TaskPlanner.pause,
    "resume": TaskPlanner.resume,
    "run": TaskPlanner.run,
    "retry": TaskPlanner.retry,
    "cancel": TaskPlanner.cancel,
    "cancel-schedule": TaskPlanner.cancel_schedule,
    "retry-all": TaskPlanner.retry_all,
    "dismiss-all": TaskPlanner.dismiss_all,
    "dismiss-doubts": TaskPlanner.dismiss_doubts,
}
SITE_ACTIONS = ("pause", "resume")
