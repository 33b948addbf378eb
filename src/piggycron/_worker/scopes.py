"""The step or item that code is inside, and stops. An async task can be in several at once."""

from __future__ import annotations

from typing import Any

from .._model.states import Outcome, Wait


class Stop(BaseException):
    """Ends a run at a checkpoint. Not an Exception, so that a task's handlers let it pass."""

    def __init__(
        self,
        outcome: Outcome,
        reason: str,
        *,
        wait: Wait = Wait.RESUME,
        delay: float = 0.0,
        until: float | None = None,
        cancels_after: float | None = None,
        is_final: bool = False,
    ) -> None:
        super().__init__(reason)
        self.outcome = outcome
        self.wait, self.delay, self.until = wait, delay, until
        self.cancels_after = cancels_after
        """Seconds until it also cancels an async task that is between checkpoints."""
        self.is_final = is_final

    @property
    def is_pause(self) -> bool:
        """Whether the job simply goes on later."""
        return self.outcome in (Outcome.STOPPED, Outcome.DEFERRED) and not self.is_final


class Scope:
    def __init__(self, name: str = "", outer: Scope | None = None, *, skip: bool = False) -> None:
        self.name, self.outer = name, outer
        self.is_unrepeatable: bool = skip or (outer is not None and outer.is_unrepeatable)
        """Whether it is, or is a part of, a "skip" item."""
        self.cut_by: Stop | None = None
        """The stop that was raised in it, which left its work undone."""
        self.calls: dict[str, int] = {}
        self.branch: Any = None
        """The asyncio task that entered it."""
        self.callers: dict[str, Any] = {}
        """The asyncio task that made each of its calls."""

    def cut(self, stop: Stop) -> None:
        self.cut_by = self.cut_by or stop
        if self.outer is not None:
            self.outer.cut(stop)
