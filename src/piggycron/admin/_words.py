"""States in plain words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._model.records import TaskStatus
from .._model.rows import JobRow, RunRow, TaskRow
from .._model.states import JobState, Outcome, Wait
from .._model.text import count, printable

Tone = Literal["good", "busy", "warn", "bad", "quiet"]


class Phrase(NamedTuple):
    text: str
    tone: Tone


_OUTCOMES = {
    Outcome.RUNNING: Phrase("running", "busy"),
    Outcome.OK: Phrase("ok", "good"),
    Outcome.FAILED: Phrase("failed", "bad"),
    Outcome.TIMEOUT: Phrase("timed out", "bad"),
    Outcome.INTERRUPTED: Phrase("interrupted", "bad"),
    Outcome.STOPPED: Phrase("stopped", "warn"),
    Outcome.DEFERRED: Phrase("put off", "warn"),
    Outcome.CANCELLED: Phrase("cancelled", "quiet"),
    Outcome.EXPIRED: Phrase("expired", "warn"),
}
_JOB_STATES = {
    JobState.RUNNING: Phrase("running", "busy"),
    JobState.DONE: Phrase("done", "good"),
    JobState.FAILED: Phrase("failed", "bad"),
    JobState.CANCELLED: Phrase("cancelled", "quiet"),
}
_WAITS: dict[str | None, Phrase] = {
    Wait.RETRY: Phrase("will retry", "warn"),
    Wait.RESUME: Phrase("resuming", "busy"),
    Wait.DEFERRAL: Phrase("put off", "warn"),
    Wait.RATE: Phrase("waiting for its rate", "busy"),
}
_WHY_IT_WAITS: dict[str | None, str] = {
    Wait.RESUME: "Its job stopped part way, and resumes",
    Wait.DEFERRAL: "Its job was put off, and goes on",
    Wait.RATE: "It has used up its rate for now, and goes on",
}
_TRIGGERS = {
    "request": "a visit to the site",
    "manual": "“Run now”",
    "timer": "the site's timer",
    "poke": "the site's code",
    "sandbox": "a test",
}


def quoted(name: str) -> str:
    return f"“{printable(name[:80])}{'…' * (len(name) > 80)}”"


def name_job(job: JobRow) -> str:
    return f"the job {f'{quoted(job.key)} ' if job.key else ''}of {quoted(job.task)}"


def outcome_of(run: RunRow) -> Phrase:
    return _OUTCOMES[run.outcome]


def trigger_of(run: RunRow) -> str:
    return _TRIGGERS.get(run.trigger, "a command or a script")


def state_of_job(job: JobRow) -> Phrase:
    if job.state == JobState.WAITING:
        return _WAITS.get(job.wait, Phrase("waiting", "quiet"))
    if job.state == JobState.RUNNING and job.cancel_asked:
        return Phrase("stopping", "warn")
    return _JOB_STATES[job.state]


class TaskWords(NamedTuple):
    status: TaskStatus
    row: TaskRow
    reason: str
    """The gist of its failure, if it has one."""
    enabled: bool
    now: float

    @property
    def seconds_to_start(self) -> float | None:
        """None if nothing is going to start here."""
        status = self.status
        if not self.enabled or status.next_due is None:
            return None
        if status.paused and not self.row.forced_job:
            return None
        return max(0.0, status.next_due.timestamp() - self.now)

    def state(self) -> Phrase:
        status = self.status
        is_retrying = self.row.retrying_jobs and not status.failed_jobs
        candidates = (
            (status.orphan, Phrase("not in the code", "bad" if status.stranded else "quiet")),
            (status.stuck, Phrase("stuck", "bad")),
            (status.running, Phrase("running", "busy")),
            (status.paused, Phrase("paused", "warn")),
            (status.failing and not is_retrying, Phrase("failed", "bad")),
            (not self.enabled, Phrase("switched off", "quiet")),
            (status.overdue, Phrase("overdue", "bad")),
            (status.failing, _WAITS[Wait.RETRY]),
            (status.waiting_for in _WAITS, _WAITS.get(status.waiting_for)),
            (status.doubts, Phrase("in doubt", "bad")),
            (self.seconds_to_start == 0, Phrase("due", "busy")),
        )
        found = (phrase for applies, phrase in candidates if applies and phrase)
        return next(found, Phrase("idle", "good"))

    def notes(self) -> list[Phrase]:
        return [*self._troubles(), *self._activity()]

    def _troubles(self) -> Iterator[Phrase]:
        status = self.status
        if status.stranded:
            text = "This task has left the site's code, so nothing runs its jobs."
            yield Phrase(f"{text} Put it back, or cancel them.", "bad")
        elif status.orphan:
            yield Phrase(
                "This task has left the site's code or is disabled. It never runs.", "quiet"
            )
        if status.stuck:
            yield Phrase("It has run for too long. Restarting the site ends the run.", "bad")
        if status.overdue:
            text = "It is long overdue: the site had no visits, other work is in its way, or it "
            text += "keeps stopping or being put off with no progress saved."
            yield Phrase(text if self.enabled else "It is long overdue.", "bad")
        if status.failed_jobs:
            jobs = count(status.failed_jobs, "failed job")
            yield Phrase(f"{jobs} to retry or dismiss: {self.reason}", "bad")
        elif status.failing:
            lead = "It failed, and will be tried again" if self.row.retrying_jobs else "It failed"
            yield Phrase(f"{lead}: {self.reason}", "bad")
        if status.doubts:
            text = "of work in doubt: it may or may not have been done, so please check."
            yield Phrase(f"{count(status.doubts, 'report')} {text}", "bad")

    def _activity(self) -> Iterator[Phrase]:
        status = self.status
        progress = f" So far: {status.progress}." if status.progress else ""
        if status.running:
            text = f"{count(status.running_jobs, 'job')} running." * (status.running_jobs > 1)
            if status.paused and not self.row.forced_job:
                text += " It is paused, and stops at its next checkpoint."
            if text := f"{text}{progress}".strip():
                yield Phrase(text, "busy")
        elif status.waiting_for in _WHY_IT_WAITS and not status.orphan:
            when = "by itself" if self.enabled else "where the site is switched on"
            when = "when the pause is lifted" if status.paused and not self.row.forced_job else when
            yield Phrase(f"{_WHY_IT_WAITS[status.waiting_for]} {when}.{progress}", "busy")
        elif self.row.forced_job:
            yield Phrase("A run was asked for, and has not started yet.", "busy")
