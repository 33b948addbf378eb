"""The run in progress, as its task sees it."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from .._model.durations import Duration, describe_duration, parse_delay, parse_rate
from .._model.spec import check_function
from .._model.states import Outcome, Wait
from .._model.zones import moment
from .._store import Full
from .control import Control
from .errors import as_text
from .runlog import StoredLog
from .scopes import Stop
from .terms import RunLog

if TYPE_CHECKING:
    from .progress import Progress

Item = TypeVar("Item")


class RunParts:
    """What a run has needed so far. Most runs need none of it."""

    def __init__(self, control: Control) -> None:
        open_log = control.terms.open_log
        self.log: RunLog | None = open_log(control.run) if open_log else None
        self.progress: Progress | None = None
        self.unawaited: set[Coroutine[Any, Any, Any]] = set()
        self.has_ended = False


class Run:
    task: str
    """The task's name."""
    due_at: datetime
    """The slot that this run is for."""
    attempt: int
    """1, plus one for each retry."""
    key: str | None
    """The key of its job or stored schedule."""
    last_success: datetime | None
    """When the last successful job of the task, or of its stored schedule, began."""

    def __init__(self, control: Control, parts: RunParts, last_success: float | None) -> None:
        self.task = control.run.task
        self.due_at = moment(control.run.slot)
        self.attempt = control.run.attempt
        self.key = control.run.key
        self.last_success = moment(last_success)
        self.control = control
        """For our own adapters. Not a part of the documented interface."""
        self._parts = parts

    def checkpoint(self) -> None:
        """End the run here if it must yield: to shutdown, pause, cancel, timeout or the budget."""
        self.control.has_checkpoints = True
        if self.control.is_owner():
            self.control.poll()
        self.control.obey(budget=True)

    def defer(self, duration: Duration) -> NoReturn:
        """End the run here, and have its job go on after so long, without using a retry."""
        delay = parse_delay("duration", duration)
        reason = f"deferred for {describe_duration(delay)}"
        raise self.control.stop(Stop(Outcome.DEFERRED, reason, wait=Wait.DEFERRAL, delay=delay))

    def log(self, text: object) -> None:
        """Add a line to this run's log."""
        parts, control = self._parts, self.control
        if not parts.has_ended:
            parts.log = parts.log or StoredLog(control.store, self.task, control.run.number)
            parts.log.write(as_text(text).removesuffix("\n") + "\n")

    def step(self, name: str, func: Callable[..., Any], *args: object) -> Any:
        """Call `func(*args)` and store its result, or return the stored one on resuming.

        In an async task, await this.
        """
        check_function(f"step {name!r}", func, may_be_async=True)
        progress = self._progress()
        return self._drive(progress.step(progress.name_call(f"step {name}"), name, func, *args))

    def each(
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        action: Callable[[Item], object],
        *,
        in_doubt: Literal["skip", "repeat"],
        key: Callable[[Item], object] = str,
        rate: str | None = None,
    ) -> Any:
        """Call `action(item)` for each item that this job has not done yet.

        `in_doubt` says what becomes of an item that was under way when the process was killed.
        If any item fails, the rest are still done, and then this raises. In an async task, await
        this.
        """
        if in_doubt not in ("skip", "repeat"):
            raise ValueError(f"in_doubt={in_doubt!r} must be 'skip' or 'repeat'")
        if isinstance(items, str | bytes):
            raise TypeError("each() needs a collection of items, not one string")
        check_function("the action", action, may_be_async=True)
        limit = None if rate is None else parse_rate(rate)
        progress, skip = self._progress(), in_doubt == "skip"
        scope = progress.name_call("each")
        return self._drive(progress.each(scope, items, action, skip=skip, key=key, rate=limit))

    def recall(self, name: str) -> str | None:
        """What a built-in had its task remember. Not a part of the documented interface."""
        with self.control.store.read(background=True) as db:
            return db.memo(self.task, name)

    def remember(self, name: str, text: str | None) -> bool:
        """Keep text for the task's later jobs, or forget it. False if the disk is too full."""
        with suppress(Full):
            self.control.write(lambda db: db.save_memo(self.task, name, text))
            return True
        return False

    def _progress(self) -> Progress:
        from .progress import Progress

        control, parts = self.control, self._parts
        is_home = control.awaiting.is_on_loop() if control.awaiting else control.is_owner()
        if not is_home or control.is_forked() or parts.has_ended:
            raise RuntimeError("step() and each() work only in the task's own thread and process")
        parts.progress = parts.progress or Progress(control)
        return parts.progress

    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        from .progress import run_through

        if (awaiter := self.control.awaiting) is None:
            return run_through(coroutine)

        async def awaited() -> Any:
            self._parts.unawaited -= {coroutine, wrapper}
            return await awaiter.branches.drive(coroutine)

        self._parts.unawaited |= {coroutine, wrapper := awaited()}
        return wrapper
