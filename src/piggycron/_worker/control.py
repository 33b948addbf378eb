"""Whether a run must stop, and its writes, which count only while the store knows it as running."""

from __future__ import annotations

import _thread
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from .._model.durations import describe_duration
from .._model.spec import TaskSpec
from .._model.states import Outcome
from .._store import Busy, Full, Lock, Room, Store, StoreError, Tables
from .claims import Claim
from .scopes import Scope, Stop
from .terms import RunLost, Terms

_FOLDER_POLL, _SERVER_POLL = 0.02, 0.25
_SHUTDOWN_GRACE = 2.0
"""A short async task had better finish than be cancelled part way."""


class Control:
    def __init__(
        self, store: Store, spec: TaskSpec, claim: Claim, terms: Terms, locks: Sequence[Lock]
    ) -> None:
        self.store, self.spec, self.terms = store, spec, terms
        self.job, self.run = claim.job, claim.run
        self.began = time.monotonic()
        self.stopped: Stop | None = None
        """Once raised, a stop stands even if the task catches it, since work was left undone."""
        self.may_roll_back = False
        """Whether a context may be holding the run's work in a transaction."""
        self.has_checkpoints = False
        self.plain_scope = Scope()
        """The innermost that was entered outside a coroutine."""
        self.awaiting: Any = None
        """The `Awaiter` that is running a coroutine of this run, if one is."""
        self._locks = locks
        self._owner = (os.getpid(), _thread.get_ident())
        self._polled = (-1, 0.0)
        self._cancelled = self._paused = False
        self._trouble: StoreError | None = None

    def is_owner(self) -> bool:
        return self._owner == (os.getpid(), _thread.get_ident())

    def is_forked(self) -> bool:
        return self._owner[0] != os.getpid()

    @property
    def scope(self) -> Scope:
        scope: Scope = self.awaiting.branches.scope if self.awaiting else self.plain_scope
        return scope

    def poll(self) -> None:
        """Learn of a pause or a cancel. Those of this process are seen at once."""
        orders, polled = self._polled
        period = _FOLDER_POLL if self.store.folder else _SERVER_POLL
        if orders == self.store.orders and time.monotonic() - polled < period:
            return
        try:
            with self.store.read(background=True, patience=0.1) as db:
                self._read_orders(db)
        except Busy:
            self._polled = (orders, time.monotonic())
        except StoreError as error:
            self._polled, self._trouble = (orders, time.monotonic()), error

    def _read_orders(self, db: Tables) -> None:
        self._polled = (self.store.orders, time.monotonic())
        orders = db.orders(self.job.id)
        if orders is None or orders[0] != self.run.number:
            raise self.store.connection.failure("this run has lost its lock", RunLost)
        _, self._cancelled, self._paused = orders
        self._trouble = None

    def write(self, change: Callable[[Tables], Any], room: Room = Room.PLENTY) -> Any:
        """Raises Full if there is no room, and stops the run on any other lasting trouble."""

        def attempt() -> Any:
            with self.store.write(background=True, room=room) as db:
                self._read_orders(db)
                return change(db)

        try:
            return self.terms.persist(attempt, unless=Full)
        except Full:
            raise
        except StoreError as error:
            raise self.stop(Stop(Outcome.STOPPED, str(error))) from None

    def standing_stop(self) -> Stop | None:
        """A "skip" item is not ended by a stop that was raised beside it."""
        scope = self.scope
        return scope.cut_by if scope.is_unrepeatable else self.stopped

    def reason_to_stop(self, *, budget: bool) -> Stop | None:
        timeout = self.spec.timeout
        if timeout is not None and time.monotonic() - self.began > timeout:
            reason = f"ran past its timeout of {describe_duration(timeout)}"
            return Stop(Outcome.TIMEOUT, reason, cancels_after=0)
        if stop := self.standing_stop():
            return stop
        if self.scope.is_unrepeatable:  # yielding here would leave the item in doubt
            return None
        if self._cancelled:
            return Stop(Outcome.CANCELLED, "its job was cancelled", cancels_after=0)
        if isinstance(self._trouble, RunLost) or any(lock.lost for lock in self._locks):
            return Stop(Outcome.STOPPED, "it lost its lock", cancels_after=0)
        if self.terms.stop.is_set():
            reason = "its process is shutting down; it goes on in another"
            return Stop(Outcome.STOPPED, reason, cancels_after=_SHUTDOWN_GRACE)
        if self._trouble is not None:  # others may be able to reach the store, and take over
            return Stop(Outcome.STOPPED, str(self._trouble))
        if self._paused:
            return Stop(Outcome.STOPPED, "paused; it goes on when resumed")
        if budget and self.terms.is_spent():
            return Stop(Outcome.STOPPED, "the time budget is spent; it goes on at a later request")
        return None

    def obey(self, *, budget: bool) -> None:
        if reason := self.reason_to_stop(budget=budget):
            raise self.stop(reason)

    def stop(self, reason: Stop) -> Stop:
        self.scope.cut(reason)
        self.stopped = self.stopped or reason
        return self.stopped
