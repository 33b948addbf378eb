"""The named states. Each is stored, and compares equal to its text."""

from enum import StrEnum, auto


class JobState(StrEnum):
    WAITING = auto()
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class Wait(StrEnum):
    """What a job is waiting for, or last waited for."""

    START = auto()
    RETRY = auto()
    RESUME = auto()
    DEFERRAL = auto()
    RATE = auto()
    MANUAL_RETRY = auto()


class Outcome(StrEnum):
    RUNNING = auto()
    OK = auto()
    FAILED = auto()
    TIMEOUT = auto()
    INTERRUPTED = auto()
    STOPPED = auto()
    DEFERRED = auto()
    CANCELLED = auto()
    EXPIRED = auto()


FAILURES = (Outcome.FAILED, Outcome.INTERRUPTED, Outcome.TIMEOUT)


class ItemState(StrEnum):
    STARTED = auto()
    DONE = auto()
    FAILED = auto()
    IN_DOUBT = "in doubt"


class ProblemKind(StrEnum):
    FAILED = auto()
    INTERRUPTED = auto()
    STUCK = auto()
    OVERDUE = auto()
    EXPIRED = auto()
    IN_DOUBT = auto()
    STRANDED = auto()
