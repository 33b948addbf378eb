"""Run a task's coroutine on the app's event loop, or on a fresh one, while its thread waits.

That thread does the run's store work meanwhile, so that the app's loop is never blocked by it.
"""

from __future__ import annotations

import _thread
import asyncio
import math
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any

from ..._model.states import Outcome
from ..._system import threads
from ..control import Control
from ..errors import is_clean_exit
from ..scopes import Stop
from ..site import take_to_loop
from . import calls
from .backlog import Backlog
from .branches import Branches
from .children import Children
from .factory import making_children
from .waiters import origin

_POLL_SECONDS = 0.05
_LOOP_ENDED = "its event loop has ended; it goes on in another"


class Awaiter:
    def __init__(self, control: Control) -> None:
        self.branches = Branches(control.scope)
        self._backlog: Backlog | None = None
        self._children = Children(control, self.branches)
        self.is_own = self._children.is_own
        self._control = control
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.loop: Any = None
        self._loop_thread: int | None = None
        self._outcome: Future[Any] = Future()
        self._has_begun = False

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        control, loop = self._control, self._control.terms.loop
        outer, control.awaiting = control.awaiting, self
        take = take_to_loop.get()
        supervising = self._supervise(take(awaitable) if take else awaitable)
        try:
            if loop is not None and loop.is_running():
                asyncio.run_coroutine_threadsafe(supervising, loop)
                self._run_errands(loop.is_running)
            elif threads.running_loop():  # which we are holding up
                threads.start_thread(partial(copy_context().run, asyncio.run, supervising))
                self._run_errands(lambda: True)
            else:
                asyncio.run(supervising)
        finally:
            control.awaiting = outer
        calls.wait_for_threads(self._children.abandoned)
        if not self._outcome.done():
            raise self._stop_part_way(Stop(Outcome.STOPPED, _LOOP_ENDED))
        result, error = self._outcome.result()
        if error is not None:
            raise error
        return result

    def is_on_loop(self) -> bool:
        return self._loop_thread == _thread.get_ident()

    def hold_back(self, caller: object, line: str, log: Callable[[str], None]) -> None:
        """Log it if, or when, the run awaits its caller. Call it on the loop."""
        if not self._outcome.done():
            self._backlog = self._backlog or Backlog(self.is_own, log)
            self._backlog.add(caller, line)

    async def off_loop(self, work: Callable[[], Any]) -> Any:
        if self._control.is_owner():  # the loop is this run's alone
            return work()
        errand: Future[Any] = Future()
        errand.set_running_or_notify_cancel()  # it is done even if its caller is cancelled
        self._errands.put(partial(copy_context().run, _fulfil, errand, work))
        return await asyncio.wrap_future(errand)

    def _run_errands(self, loop_is_alive: Callable[[], bool]) -> None:
        while not (self._outcome.done() and self._errands.empty()):
            try:
                self._errands.get(timeout=_POLL_SECONDS)()
            except Empty:
                if not loop_is_alive():
                    return

    async def _supervise(self, awaitable: Awaitable[Any]) -> None:
        self.loop, self._loop_thread = asyncio.get_running_loop(), _thread.get_ident()
        branches = self.branches
        task = asyncio.create_task(self._contain(awaitable, asyncio.current_task()))
        cancel_at, cancelled = math.inf, False
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                await self.off_loop(self._control.poll)
                reason = self._control.reason_to_stop(budget=False)
                if cancelled or task.done() or reason is None or reason.cancels_after is None:
                    continue
                cancel_at = min(cancel_at, time.monotonic() + reason.cancels_after)
                if time.monotonic() >= cancel_at and (
                    reason.outcome == Outcome.TIMEOUT or not branches.has_unrepeatable
                ):
                    self._children.note_owners()
                    self._cut(reason, calls.futures_awaited_by(branches.includes))
                    cancelled = branches.has_returned or task.cancel()
        except asyncio.CancelledError:
            if not self._outcome.done():
                self._note_end_of_loop()
            if not branches.has_returned:
                task.cancel()
            raise

    def _note_end_of_loop(self) -> None:
        """It has cancelled all of its tasks at once, so nothing shows which threads were ours."""
        in_threads = calls.futures_in_threads_of(asyncio.get_running_loop())
        self._cut(Stop(Outcome.STOPPED, _LOOP_ENDED), in_threads)

    def _cut(self, reason: Stop, abandoned: list[Any]) -> None:
        self._children.abandoned += abandoned
        self.branches.cut(self._stop_part_way(reason))

    def _stop_part_way(self, reason: Stop) -> Stop:
        """As after a kill, only a job that is made for it starts again by itself."""
        control = self._control
        may_repeat = control.job.resumable or control.has_checkpoints or control.spec.retries
        if reason.outcome == Outcome.STOPPED and self._has_begun and not may_repeat:
            cause = str(reason).partition(";")[0]
            detail = f"{cause}; it was cut off part way, and starting again could repeat its work"
            reason = Stop(Outcome.STOPPED, detail, is_final=True)
        control.stop(reason)
        return reason

    async def _contain(self, awaitable: Awaitable[Any], supervisor: Any) -> None:
        """A task's SystemExit would otherwise end the app's loop."""
        outcome: tuple[Any, BaseException | None]
        self._has_begun, self.branches.base.branch = True, asyncio.current_task()
        origin.set(self._control)
        factory = ExitStack()
        try:
            factory.enter_context(making_children(self.loop))
            outcome = await awaitable, None
        except BaseException as error:
            outcome = None, error
            if supervisor.cancelling():  # it may get its turn only after the run has ended
                self._note_end_of_loop()
        try:
            with factory:  # steps that are under way may still start tasks
                await self._end(outcome[1], is_loop_ending=supervisor.cancelling())
        finally:
            self._outcome.set_result(outcome)
            self._errands.put(lambda: None)  # wakes the waiting thread

    async def _end(self, error: BaseException | None, *, is_loop_ending: bool) -> None:
        has_failed = error is not None and not is_clean_exit(error)
        is_cut_short = (has_failed or self._control.stopped) and not is_loop_ending
        try:
            if is_cut_short:
                self._children.note_owners()
            await self.branches.end()
            if is_cut_short:
                await self._children.end()
        finally:
            if self._backlog is not None:
                self._backlog.close()


def _fulfil(errand: Future[Any], work: Callable[[], Any]) -> None:
    try:
        errand.set_result(work())
    except BaseException as error:
        errand.set_exception(error)
